//! One GPU's two queues of models, and what to send it next.

use std::{collections::VecDeque, time::Duration};

use clockwork_io::prefetch;

use super::{
    Options, Stress,
    plan::{Plan, Spread, USUAL_MAX_RESIDENT},
};
use crate::{
    engine::Context,
    types::{Action, ActionKind, Completion, GpuId, ModelId, Outcome, Refused, Residency, Time},
};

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
    #[inline(always)]
    pub fn after(&mut self, cx: Cx, done: &Completion) -> Result<(), Refused> {
        match done.outcome() {
            // An evict's success says nothing of whether loads work.
            Outcome::Succeeded if done.kind() != ActionKind::EvictWeights => {
                self.wait = Duration::ZERO
            }
            Outcome::Failed(_) | Outcome::Invalid if cx.now() >= self.until => {
                self.double(cx, done.gpu())?
            }
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn double(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        self.wait = (2 * self.wait).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.until = cx.now() + self.wait;
        cx.set_timer(self.until, gpu.index() as u64)
    }
}

/// A model whose load or evict is outstanding, or whose residency is in doubt, is in neither queue.
#[derive(Debug)]
pub(super) struct Rotation {
    gpu: GpuId,
    /// Oldest first.
    resident: VecDeque<Stay>,
    absent: VecDeque<ModelId>,
    plan: Plan,
    next_infer: usize,
    load_backoff: Backoff,
    infer_backoff: Backoff,
}

impl Rotation {
    pub fn new(cx: Cx, gpu: GpuId, options: &Options) -> Self {
        let (plan, notes) = Plan::new(cx, gpu, options);
        notes.into_iter().for_each(|note| cx.note(note));
        let mut rotation = Self {
            gpu,
            resident: VecDeque::new(),
            absent: VecDeque::with_capacity(cx.models().len()),
            plan,
            next_infer: 0,
            load_backoff: Backoff::default(),
            infer_backoff: Backoff::default(),
        };
        cx.models().for_each(|model| rotation.file(cx, model));
        rotation
    }

    #[inline(always)]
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

    #[inline(always)]
    pub fn completed(&mut self, cx: Cx, done: &Completion) -> Result<(), Refused> {
        let is_infer = done.kind() == ActionKind::Infer;
        if !is_infer {
            self.file(cx, done.model());
        }
        let backoff = if is_infer { &mut self.infer_backoff } else { &mut self.load_backoff };
        backoff.after(cx, done)
    }

    pub fn prefetch(&self) {
        let ((older, newer), most) = (self.resident.as_slices(), 2 * USUAL_MAX_RESIDENT as usize);
        prefetch(&older[..older.len().min(most)]);
        prefetch(&newer[..newer.len().min(most)]);
        self.absent.front().into_iter().chain(self.absent.back()).for_each(prefetch);
    }

    /// Evicts come first, so that a model that has just fallen idle gets no further Infer.
    ///
    /// A result mostly leads to one action. So only the tests of what is due are inlined, and each
    /// action is a call that says whether there was one to send.
    #[inline(always)]
    pub fn pump(&mut self, cx: Cx, options: &Options, is_paused: bool) -> Result<(), Refused> {
        let (gpu, now) = (cx.gpu(self.gpu), cx.now());
        if !gpu.is_ready() {
            return Ok(());
        }
        let is_paused = is_paused || (options.churns && gpu.wants_loads_paused());
        let (mut loads, mut infers) = (gpu.loads_outstanding(), gpu.infers_outstanding());
        if gpu.cache_pages() != self.plan.cache_pages {
            self.plan_again(cx, options);
        }
        let is_churning = options.churns && !is_paused;
        // With none kept resident, each model runs one window of Infers before it goes.
        let turn = if self.plan.max_resident == 0 && is_churning && options.infers {
            self.plan.max_infers
        } else {
            0
        };
        if now >= self.load_backoff.until {
            while self.resident.len() > self.plan.max_resident
                && is_churning
                && self.evict(cx, turn)?
            {}
            while loads < self.plan.max_loads
                && (!is_paused || self.resident.is_empty())
                && self.load(cx, options)?
            {
                loads += 1;
            }
        }
        while infers < self.plan.max_infers
            && options.infers
            && now >= self.infer_backoff.until
            && self.infer(cx, options, turn)?
        {
            infers += 1;
        }
        Ok(())
    }

    #[cold]
    fn plan_again(&mut self, cx: Cx, options: &Options) {
        (self.plan, _) = Plan::new(cx, self.gpu, options);
        cx.note("a cache was full too early, so fewer models are kept resident there");
    }

    /// Takes the oldest, or passes over it while it has Infers outstanding so that loads go on.
    #[inline(never)]
    fn evict(&mut self, cx: Cx, turn: u32) -> Result<bool, Refused> {
        let gpu = cx.gpu(self.gpu);
        let all_but_the_newest = self.resident.len() - self.plan.max_resident.min(1);
        let is_done =
            |stay: &Stay| stay.infers_sent >= turn && gpu.infers_outstanding_of(stay.model) == 0;
        let stay = match (0..all_but_the_newest).find(|&index| is_done(&self.resident[index])) {
            Some(0) => self.resident.pop_front(),
            index => index.and_then(|index| self.resident.remove(index)),
        };
        let Some(stay) = stay else { return Ok(false) };
        cx.submit(self.gpu, Action::evict(stay.model)).map(|()| true)
    }

    #[inline(never)]
    fn load(&mut self, cx: Cx, options: &Options) -> Result<bool, Refused> {
        let most =
            self.plan.max_resident + if options.churns { self.plan.max_loads as usize } else { 0 };
        let gpu = cx.gpu(self.gpu);
        let held = self.resident.len() + gpu.loads_outstanding() as usize;
        // An empty cache is always tried, since it may have more room than it last did.
        let fits = |model| {
            held == 0
                || gpu.free_pages().is_none_or(|free| gpu.profile(model).pages() <= Some(free))
        };
        let Some(model) = self.absent.pop_front_if(|&mut model| held < most && fits(model)) else {
            return Ok(false);
        };
        cx.submit(self.gpu, Action::load(model)).map(|()| true)
    }

    #[inline(never)]
    fn infer(&mut self, cx: Cx, options: &Options, turn: u32) -> Result<bool, Refused> {
        let Some(index) = self.next_to_run(options.churns, turn) else { return Ok(false) };
        let stay = &mut self.resident[index];
        stay.infers_sent = stay.infers_sent.saturating_add(1);
        cx.submit(self.gpu, Action::infer(stay.model).batch(options.batch)).map(|()| true)
    }

    /// The index in `resident` of the next Infer's model.
    #[inline]
    fn next_to_run(&mut self, churns: bool, turn: u32) -> Option<usize> {
        if turn > 0 {
            return self.resident.iter().position(|stay| stay.infers_sent < turn);
        }
        let newest = self.resident.len().checked_sub(1)?;
        let first_staying = |leaving: usize| {
            (newest + 1 + leaving).saturating_sub(self.plan.max_resident).min(newest)
        };
        let first = match self.plan.spread {
            _ if !churns => 0,
            Spread::InTurn { leaving } => first_staying(leaving),
            Spread::InRuns { length } => {
                let is_mid_run =
                    |&index: &usize| !self.resident[index].infers_sent.is_multiple_of(length);
                let is_fresh = |&index: &usize| self.resident[index].infers_sent == 0;
                let staying = || (first_staying(0)..=newest).rev();
                return staying()
                    .find(is_mid_run)
                    .or_else(|| staying().find(is_fresh))
                    .or(Some(newest));
            }
        };
        self.next_infer =
            if self.next_infer >= newest { first } else { first.max(self.next_infer + 1) };
        Some(self.next_infer)
    }
}
