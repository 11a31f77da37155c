//! One GPU's two queues of models, and what to send it next.

use std::{collections::VecDeque, time::Duration};

use super::{Options, Stress};
use crate::{
    Action, ActionKind, Completion, Context, GpuId, ModelId, Outcome, Refused, Residency, Time,
};

pub(super) const USUAL_MAX_RESIDENT: u32 = 20;
const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

type Cx<'a, 'b> = &'a mut Context<'b, Stress>;

#[derive(Clone, Copy, Debug)]
struct Stay {
    model: ModelId,
    infers_sent: u32,
}

/// Doubles with each round of errors on a lane, and ends with its next success.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    wait: Duration,
    pub until: Time,
}

impl Backoff {
    #[inline]
    pub fn after(&mut self, cx: Cx, done: &Completion) -> Result<(), Refused> {
        match done.outcome() {
            // An evict's success says nothing of whether loads work.
            Outcome::Succeeded if done.kind() != ActionKind::EvictWeights => {
                self.wait = Duration::ZERO
            }
            Outcome::Failed(_) | Outcome::Invalid if cx.now() >= self.until => {
                self.wait = (2 * self.wait).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
                self.until = cx.now() + self.wait;
                cx.set_timer(self.until, done.gpu().index() as u64)?;
            }
            _ => {}
        }
        Ok(())
    }
}

/// A model whose load or evict is outstanding, or whose residency is in doubt, is in neither queue.
#[derive(Debug)]
pub(super) struct Rotation {
    gpu: GpuId,
    /// Oldest first.
    resident: VecDeque<Stay>,
    absent: VecDeque<ModelId>,
    /// The cache size for which `limit` was worked out.
    cache_pages: Option<u32>,
    limit: usize,
    /// How many of the oldest models would be evicted before an Infer sent now has ended.
    leaving: usize,
    next_infer: usize,
    load_backoff: Backoff,
    infer_backoff: Backoff,
}

impl Rotation {
    pub fn new(cx: Cx, gpu: GpuId, options: &Options) -> Self {
        let mut rotation = Self {
            gpu,
            resident: VecDeque::new(),
            absent: VecDeque::with_capacity(cx.models().len()),
            cache_pages: None,
            limit: 0,
            leaving: 0,
            next_infer: 0,
            load_backoff: Backoff::default(),
            infer_backoff: Backoff::default(),
        };
        cx.models().for_each(|model| rotation.file(cx, model));
        rotation.plan(cx, options);
        rotation
    }

    /// Works out how many models to keep resident, and says where the settings cannot hold.
    fn plan(&mut self, cx: Cx, options: &Options) {
        let (gpu, models, loads) = (cx.gpu(self.gpu), cx.models().len() as u32, options.max_loads);
        let profiles = || cx.models().map(|model| gpu.profile(model));
        self.cache_pages = gpu.cache_pages();
        let all_pages: u64 = profiles().filter_map(|profile| profile.pages()).map(u64::from).sum();
        let largest = profiles().filter_map(|profile| profile.pages()).max().unwrap_or(1);
        let fit = self
            .cache_pages
            .filter(|&pages| u64::from(pages) < all_pages)
            .map(|pages| pages / largest);

        let slowest_infer = profiles().filter_map(|profile| profile.exec_time(options.batch)).max();
        let fastest_load = profiles().filter_map(|profile| profile.load_time()).min();
        let loads_per_infer = slowest_infer
            .zip(fastest_load)
            .map_or(0.0, |(infer, load)| infer.div_duration_f64(load));

        if !options.churns {
            self.limit = options.max_resident.unwrap_or(models) as usize;
            if let Some(fit) = fit.filter(|&fit| (fit as usize) < self.limit) {
                cx.note(format!(
                    "the cache fits about {fit} of the {models} models, and the others are not used"
                ));
            }
            return;
        }
        let wanted = options.max_resident.unwrap_or(USUAL_MAX_RESIDENT);
        let mut limit = wanted.min(models - 1);
        if options.max_resident > Some(limit) {
            cx.note(format!("max-resident is lowered from {wanted} to {limit}, one fewer than the models, so that one is left to load"));
        }
        // Room for the loads comes first, but not at the price of having nothing to run.
        if let Some((fit, room)) = fit
            .map(|fit| (fit, fit.saturating_sub(loads).max(u32::from(fit > 1))))
            .filter(|&(_, room)| room < limit)
        {
            cx.note(format!("max-resident is lowered from {limit} to {room}: the cache fits {fit} of the models, loads included"));
            limit = room;
        }
        let most_loads = (fit.unwrap_or(models) - limit).max(1);
        if most_loads < loads {
            cx.note(format!("max-loads is {loads}, but beside {limit} resident models only {most_loads} can be loading at a time"));
        }
        self.limit = limit as usize;
        self.leaving = ((loads_per_infer * f64::from(options.max_infers)).ceil() as usize)
            .max(1)
            .min(self.limit / 2);
    }

    #[inline]
    fn file(&mut self, cx: Cx, model: ModelId) {
        match cx.gpu(self.gpu).residency(model) {
            Residency::Resident => self.resident.push_back(Stay { model, infers_sent: 0 }),
            Residency::Absent => self.absent.push_back(model),
            _ => {}
        }
    }

    pub fn refile(&mut self, cx: Cx, model: ModelId) {
        self.resident.retain(|stay| stay.model != model);
        self.absent.retain(|&absent| absent != model);
        self.file(cx, model);
    }

    #[inline]
    pub fn completed(&mut self, cx: Cx, done: &Completion) -> Result<(), Refused> {
        let is_infer = done.kind() == ActionKind::Infer;
        if !is_infer {
            self.file(cx, done.model());
        }
        let backoff = if is_infer { &mut self.infer_backoff } else { &mut self.load_backoff };
        backoff.after(cx, done)
    }

    /// Evicts come first, so that a model that has just fallen idle gets no further Infer.
    #[inline]
    pub fn pump(&mut self, cx: Cx, options: &Options, is_paused: bool) -> Result<(), Refused> {
        if !cx.gpu(self.gpu).is_ready() {
            return Ok(());
        }
        if cx.gpu(self.gpu).cache_pages() != self.cache_pages {
            self.plan(cx, options);
        }
        let is_churning = options.churns && !is_paused;
        // With none kept resident, each model runs one window of Infers before it goes.
        let turn =
            if is_churning && options.infers && self.limit == 0 { options.max_infers } else { 0 };
        let may_move = cx.now() >= self.load_backoff.until;
        if may_move && is_churning {
            self.evict(cx, turn)?;
        }
        if may_move && (!is_paused || self.resident.is_empty()) {
            self.load(cx, options)?;
        }
        if options.infers && cx.now() >= self.infer_backoff.until {
            while cx.gpu(self.gpu).infers_outstanding() < options.max_infers
                && let Some(stay) =
                    self.next_to_run(is_churning, turn).map(|index| &mut self.resident[index])
            {
                stay.infers_sent = stay.infers_sent.saturating_add(1);
                cx.submit(self.gpu, Action::infer(stay.model).batch(options.batch))?;
            }
        }
        Ok(())
    }

    /// Takes the oldest, or passes over it while it has Infers outstanding so that loads go on.
    #[inline]
    fn evict(&mut self, cx: Cx, turn: u32) -> Result<(), Refused> {
        while self.resident.len() > self.limit {
            let gpu = cx.gpu(self.gpu);
            let all_but_the_newest = self.resident.len() - self.limit.min(1);
            let is_done = |stay: &Stay| {
                stay.infers_sent >= turn && gpu.infers_outstanding_of(stay.model) == 0
            };
            let index = self.resident.iter().take(all_but_the_newest).position(is_done);
            let Some(stay) = index.and_then(|index| self.resident.remove(index)) else { break };
            cx.submit(self.gpu, Action::evict(stay.model))?;
        }
        Ok(())
    }

    #[inline]
    fn load(&mut self, cx: Cx, options: &Options) -> Result<(), Refused> {
        let most = self.limit + if options.churns { options.max_loads as usize } else { 0 };
        while let Some(&model) = self.absent.front() {
            let gpu = cx.gpu(self.gpu);
            let (loading, held) =
                (gpu.loads_outstanding(), self.resident.len() + gpu.loads_outstanding() as usize);
            // An empty cache is always tried, since it may have more room than it last did.
            let fits = held == 0
                || gpu.free_pages().is_none_or(|free| gpu.profile(model).pages() <= Some(free));
            if loading >= options.max_loads || held >= most || !fits {
                break;
            }
            self.absent.pop_front();
            cx.submit(self.gpu, Action::load(model))?;
        }
        Ok(())
    }

    /// The index in `resident` of the next Infer's model: each in turn, but for those about to go.
    #[inline]
    fn next_to_run(&mut self, is_churning: bool, turn: u32) -> Option<usize> {
        if turn > 0 {
            return self.resident.iter().position(|stay| stay.infers_sent < turn);
        }
        let newest = self.resident.len().checked_sub(1)?;
        let first = if is_churning {
            (self.resident.len() + self.leaving).saturating_sub(self.limit).min(newest)
        } else {
            0
        };
        self.next_infer =
            if self.next_infer >= newest { first } else { first.max(self.next_infer + 1) };
        Some(self.next_infer)
    }
}
