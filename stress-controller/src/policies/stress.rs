//! The closed loop that keeps both lanes of every GPU busy.

mod cycles;
mod plan;
mod rotation;
mod rounds;

use std::time::Duration;

use self::{cycles::Cycles, rotation::Rotation, rounds::Rounds};
use super::slos::Slos;
use crate::{
    engine::{Context, Policy},
    types::{ActionKind, Completion, ConfigError, GpuId, MAX_OUTSTANDING, ModelId, Refused, Time},
};

const MAX_WINDOW: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub(super) struct Options {
    max_resident: Option<u32>,
    max_loads: u32,
    max_infers: u32,
    batch: u32,
    infers: bool,
    churns: bool,
    cycles: Option<u32>,
    slos: Slos,
}

/// Keeps every GPU loading, evicting and running models, as Clockwork's stress controller does.
///
/// Each GPU loads its non-resident models in turn, evicts its oldest while it holds too many, and
/// spreads Infers over the rest. It never evicts a model that has an Infer outstanding, and backs
/// off after errors. Loads pause for the middle third of the warm-up, so that Infers can be timed
/// with and without one, and briefly whenever [`Gpu::wants_loads_paused`](crate::Gpu::wants_loads_paused).
///
/// An inference server goes in rounds instead: it loads, serves for a while, and then unloads. Every
/// model there serves Infers before it is unloaded.
#[derive(Debug)]
pub struct Stress {
    options: Options,
    pause: std::ops::Range<Time>,
    gpus: Vec<Churn>,
    cycles: Option<Cycles>,
}

/// How one GPU is kept busy. A timer's token is its index.
#[derive(Debug)]
enum Churn {
    Gone,
    InLanes(Rotation),
    InRounds(Box<Rounds>),
}

/// Builds a [`Stress`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StressBuilder(Options);

impl Default for Stress {
    fn default() -> Self {
        Self::new(Self::builder().0)
    }
}

impl Stress {
    /// Starts from two loads and two Infers outstanding on each GPU, at batch size 1.
    pub fn builder() -> StressBuilder {
        StressBuilder(Options {
            max_resident: None,
            max_loads: 2,
            max_infers: 2,
            batch: 1,
            infers: true,
            churns: true,
            cycles: None,
            slos: Slos::default(),
        })
    }

    fn new(options: Options) -> Self {
        let cycles = options.cycles.map(Cycles::new);
        Self { options, pause: Time::ZERO..Time::ZERO, gpus: Vec::new(), cycles }
    }

    fn prefetch(&self, gpus: &[GpuId]) {
        let churns = || gpus.iter().filter_map(|gpu| self.gpus.get(gpu.index()));
        churns().for_each(clockwork_io::prefetch);
        for churn in churns() {
            if let Churn::InLanes(rotation) = churn {
                rotation.prefetch();
            }
        }
    }

    #[inline(never)]
    fn record(&self, cx: &mut Context<'_, Self>, done: &Completion) {
        let request = self.options.slos.judge(done.submitted_at(), done).in_closed_loop();
        (0..done.batch()).for_each(|_| cx.record(request));
    }

    #[cold]
    fn drop_given_up(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) {
        if let (Some(cycles), Some(Churn::InRounds(rounds))) =
            (&self.cycles, self.gpus.get_mut(gpu.index()))
        {
            cycles.given_up(gpu).iter().for_each(|&model| rounds.give_up(cx, model));
        }
    }

    /// Sends whatever is due on a GPU.
    #[inline(never)]
    fn pump(&mut self, cx: &mut Context<'_, Self>, index: usize) -> Result<(), Refused> {
        match self.gpus.get_mut(index) {
            Some(Churn::InLanes(rotation)) => {
                rotation.pump(cx, &self.options, self.pause.contains(&cx.now()))
            }
            Some(Churn::InRounds(rounds)) => rounds.pump(cx, &self.options),
            _ => Ok(()),
        }
    }
}

impl StressBuilder {
    /// Evict while a GPU holds more models than this. By default it is the least of 20, one fewer
    /// than the models, and what fits beside the loads; without churn, it is all that fit.
    pub fn max_resident(mut self, count: u32) -> Self {
        self.0.max_resident = Some(count);
        self
    }

    /// Outstanding loads on each GPU, from 1 to 65,536.
    pub fn max_loads(mut self, count: u32) -> Self {
        self.0.max_loads = count;
        self
    }

    /// Outstanding Infers on each GPU, from 1 to 65,536.
    pub fn max_infers(mut self, count: u32) -> Self {
        self.0.max_infers = count;
        self
    }

    /// Each Infer's batch size.
    pub fn batch(mut self, size: u32) -> Self {
        self.0.batch = size;
        self
    }

    /// With `false`, only loads and evicts.
    pub fn infers(mut self, sends: bool) -> Self {
        self.0.infers = sends;
        self
    }

    /// With `false`, loads what fits and then only runs Infers.
    pub fn churn(mut self, churns: bool) -> Self {
        self.0.churns = churns;
        self
    }

    /// Ends the run once every model has been loaded and evicted this often on every GPU, after
    /// the warm-up. A run that ends sooner is `incomplete`. A server's model is given up once a
    /// load or an unload of it times out.
    pub fn cycles(mut self, count: u32) -> Self {
        self.0.cycles = Some(count);
        self
    }

    /// Counts each input of an Infer as a request, which is met if it is served this soon after it
    /// was sent. The outcome is in [`Summary::requests`](crate::report::Summary::requests).
    pub fn slo(mut self, latency: Duration) -> Self {
        self.0.slos.whole = Some(latency);
        self
    }

    /// The same for an LLM's first token.
    pub fn slo_ttft(mut self, time: Duration) -> Self {
        self.0.slos.ttft = Some(time);
        self
    }

    /// The same for the mean time of its later tokens.
    pub fn slo_tpot(mut self, time: Duration) -> Self {
        self.0.slos.tpot = Some(time);
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Stress, ConfigError> {
        let options = self.0;
        options.slos.check()?;
        for (setting, count) in [
            ("max-loads", options.max_loads),
            ("max-infers", options.max_infers),
            ("batch", options.batch),
        ] {
            if !(1..=MAX_WINDOW).contains(&count) {
                return Err(ConfigError::new(
                    setting,
                    format!("{setting} must be from 1 to {MAX_WINDOW}, not {count}"),
                ));
            }
        }
        if !options.churns && (!options.infers || options.max_resident == Some(0)) {
            return Err(ConfigError::new(
                "no-churn",
                "with no churn, and no Infers or no resident model, there is nothing to do",
            ));
        }
        if options.cycles.is_some_and(|count| count == 0 || !options.churns) {
            return Err(ConfigError::new("cycles", "cycles must be at least 1, and need churn"));
        }
        Ok(Stress::new(options))
    }
}

impl Policy for Stress {
    fn largest_batch(&self) -> u32 {
        self.options.batch
    }

    fn fork(&mut self) -> Option<Self> {
        Some(Self::new(self.options.clone()))
    }

    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        cx.prefetch_with(Self::prefetch);
        // Half is left for evicts, and for workers that join late.
        let fleet = (cx.gpus().len() as f64 / (cx.share().end - cx.share().start)).round() as usize;
        let share = (MAX_OUTSTANDING / 4 / fleet.max(1)).max(1) as u32;
        for (setting, window) in [
            ("max-loads", &mut self.options.max_loads),
            ("max-infers", &mut self.options.max_infers),
        ] {
            if *window > share {
                cx.note(format!("{setting} is lowered from {window} to {share}, to keep the fleet within {MAX_OUTSTANDING} outstanding actions"));
                *window = share;
            }
        }
        let third = (cx.measured_from() - cx.now()) / 3;
        if self.options.churns && self.options.infers && !third.is_zero() {
            self.pause = cx.now() + third..cx.now() + 2 * third;
            cx.set_timer_then(self.pause.end, |stress, cx| {
                (0..stress.gpus.len()).try_for_each(|index| stress.pump(cx, index))
            })?;
        }
        Ok(())
    }

    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.cycles.iter_mut().try_for_each(|cycles| cycles.gpu_ready(cx, gpu))?;
        self.gpus.resize_with(cx.gpus().len(), || Churn::Gone);
        self.gpus[gpu.index()] = match cx.gpu(gpu).is_server() {
            true => Churn::InRounds(Box::new(Rounds::new(cx, gpu, &self.options)?)),
            false => Churn::InLanes(Rotation::new(cx, gpu, &self.options)),
        };
        self.drop_given_up(cx, gpu);
        self.pump(cx, gpu.index())
    }

    fn gpu_lost(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.gpus.get_mut(gpu.index()).into_iter().for_each(|churn| *churn = Churn::Gone);
        self.cycles.iter_mut().try_for_each(|cycles| cycles.gpu_lost(cx, gpu))
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        if let Some(cycles) = self.cycles.as_mut().filter(|_| done.kind() != ActionKind::Infer) {
            cycles.moved(cx, &done);
            self.drop_given_up(cx, done.gpu());
        }
        if self.options.slos.are_given() && done.kind() == ActionKind::Infer {
            self.record(cx, &done);
        }
        match self.gpus.get_mut(done.gpu().index()) {
            Some(Churn::InLanes(rotation)) => {
                rotation.completed(cx, &done)?;
                return rotation.pump(cx, &self.options, self.pause.contains(&cx.now()));
            }
            Some(Churn::InRounds(rounds)) => rounds.completed(cx, &done, &self.options)?,
            _ => {}
        }
        self.pump(cx, done.gpu().index())
    }

    fn residency_changed(
        &mut self,
        cx: &mut Context<'_, Self>,
        gpu: GpuId,
        model: ModelId,
    ) -> Result<(), Refused> {
        match self.gpus.get_mut(gpu.index()) {
            Some(Churn::InLanes(rotation)) => rotation.refile(cx, model),
            Some(Churn::InRounds(rounds)) => rounds.refile(cx, model),
            _ => {}
        }
        self.pump(cx, gpu.index())
    }

    fn timer(&mut self, cx: &mut Context<'_, Self>, token: u64) -> Result<(), Refused> {
        self.pump(cx, token as usize)
    }

    fn stopping(&mut self, cx: &mut Context<'_, Self>) {
        self.cycles.iter().for_each(|cycles| cycles.stopping(cx));
    }
}
