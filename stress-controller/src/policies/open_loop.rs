//! The open loop: requests arrive on a schedule, however the fleet copes.

pub(super) mod builder;
mod fleet;
mod place;
mod serve;
mod shared;
pub(super) mod traffic;

use std::time::Duration;

use self::{
    builder::{OpenLoopBuilder, Options},
    fleet::Placement,
    shared::SharedSchedule,
    traffic::{Arrival, Source},
};
use crate::{
    engine::{Context, Policy},
    types::{ActionKind, Completion, GpuId, ModelId, Refused, Time},
};

/// So that results are still read while the schedule is being caught up with.
const ARRIVALS_PER_TURN: usize = 1024;
/// So that a run whose controller fell far behind still ends.
const ARRIVALS_AT_THE_END: usize = 1 << 22;
/// While requests wait, this is how often they are checked for age and for want of a load.
const REVIEW_EVERY: Duration = Duration::from_millis(2);
const ARRIVAL: u64 = 0;
const REVIEW: u64 = 1;

pub(super) type Cx<'a, 'b> = &'a mut Context<'b, OpenLoop>;
pub(super) type View<'a, 'b> = &'a Context<'b, OpenLoop>;

/// Offers requests at a rate or from a trace, and serves them as a model server would.
///
/// A request goes to the least loaded GPU that holds its model, in a batch with others that wait.
/// A model is loaded when no GPU holds it, or when those that do cannot keep up, in place of the
/// least recently used idle ones. Latency runs from when a request was due. The outcome is in
/// [`Summary::requests`](crate::report::Summary::requests).
///
/// On several threads the same requests are dealt out in proportion to the threads' GPUs, and each
/// thread places models and requests among its own.
#[derive(Debug)]
pub struct OpenLoop {
    traffic: SharedSchedule,
    fleet: Placement,
    /// While models are being preloaded: the warm-up that is to follow.
    held_warmup: Option<Duration>,
    has_preloaded: bool,
    is_review_set: bool,
}

impl OpenLoop {
    /// Offers this many requests a second over the fleet, from 0.001 to 10 million.
    pub fn at_rate(per_second: f64) -> OpenLoopBuilder {
        OpenLoopBuilder::new(Source::rate(per_second))
    }

    /// Offers these requests, which must be in order of time, from the start of the warm-up. A run
    /// with no duration ends after the last. The iterator runs in a hook, so it must not block.
    pub fn replaying(arrivals: impl Iterator<Item = Arrival> + Send + 'static) -> OpenLoopBuilder {
        OpenLoopBuilder::new(Source::Replay(Box::new(arrivals.fuse())))
    }

    fn new(traffic: SharedSchedule, options: Options) -> Self {
        let fleet = Placement::new(options);
        Self { traffic, fleet, held_warmup: None, has_preloaded: false, is_review_set: false }
    }

    /// Takes in up to `most` requests that are due. Returns when the next is, if there is one.
    fn admit(&mut self, cx: Cx, most: usize) -> Result<Option<Time>, Refused> {
        for _ in 0..most {
            match self.traffic.peek() {
                Some((due, model, content)) if due <= cx.now() && due < cx.measured_until() => {
                    self.traffic.advance();
                    self.fleet.arrive(cx, due, model, content)?;
                }
                _ => break,
            }
        }
        Ok(self.traffic.peek().map(|(due, ..)| due))
    }

    fn pace(&mut self, cx: Cx) -> Result<(), Refused> {
        match self.admit(cx, ARRIVALS_PER_TURN)? {
            Some(due) if due < cx.measured_until() => cx.set_timer(due, ARRIVAL)?,
            None if cx.measured_until() == Time::MAX => cx.finish(),
            _ => {}
        }
        Ok(())
    }

    /// Ends every hook.
    fn carry_on(&mut self, cx: Cx) -> Result<(), Refused> {
        if let Some(warmup) = self.held_warmup {
            self.end_preloading(cx, warmup)?;
        }
        let waits_for_others = self.has_preloaded && self.held_warmup.is_some();
        if !self.is_review_set && (self.fleet.has_backlog() || waits_for_others) {
            self.is_review_set = true;
            cx.set_timer(cx.now() + REVIEW_EVERY, REVIEW)?;
        }
        Ok(())
    }

    /// The schedule begins once every thread's GPUs have loaded what they will.
    fn end_preloading(&mut self, cx: Cx, warmup: Duration) -> Result<(), Refused> {
        if !self.has_preloaded && !self.fleet.is_loading() {
            self.has_preloaded = true;
            // The others learn of it at their next review.
            let notice = if cx.share() == (0.0..1.0) { Duration::ZERO } else { 2 * REVIEW_EVERY };
            cx.set_measured_from(cx.now() + notice + warmup);
        }
        if self.has_preloaded && cx.measured_from() != Time::MAX {
            self.held_warmup = None;
            self.traffic.begin(cx, cx.measured_from() - warmup);
            self.pace(cx)?;
        }
        Ok(())
    }
}

impl Policy for OpenLoop {
    fn fork(&mut self) -> Option<Self> {
        Some(Self::new(self.traffic.fork(), self.fleet.options.clone()))
    }

    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        cx.submit_while_draining();
        if cx.share() != (0.0..1.0) {
            cx.note("each thread places models and requests among its own GPUs; --threads 1 places them over the whole fleet");
        }
        self.fleet.begin(cx);
        if self.fleet.options.preloads {
            self.held_warmup = Some(cx.measured_from() - cx.now());
            cx.set_measured_from(Time::MAX);
        } else {
            self.traffic.begin(cx, cx.now());
        }
        // By a timer, so that every GPU is known before the first request.
        cx.set_timer(cx.now(), ARRIVAL)
    }

    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.fleet.add(cx, gpu, self.held_warmup.is_some());
        self.fleet.put_to_work(cx, gpu)
    }

    fn gpu_lost(&mut self, _: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.fleet.remove(gpu);
        Ok(())
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        if done.kind() == ActionKind::Infer {
            self.fleet.infer_ended(cx, &done);
        } else {
            self.fleet.move_ended(cx, &done);
        }
        self.fleet.put_to_work(cx, done.gpu())?;
        self.carry_on(cx)
    }

    fn residency_changed(
        &mut self,
        cx: &mut Context<'_, Self>,
        gpu: GpuId,
        model: ModelId,
    ) -> Result<(), Refused> {
        self.fleet.refile(cx, gpu, model);
        self.fleet.put_to_work(cx, gpu)
    }

    fn timer(&mut self, cx: &mut Context<'_, Self>, token: u64) -> Result<(), Refused> {
        if token == REVIEW {
            self.is_review_set = false;
            self.fleet.review(cx)?;
        } else if self.held_warmup.is_none() {
            self.pace(cx)?;
        }
        self.carry_on(cx)
    }

    fn stopping(&mut self, cx: &mut Context<'_, Self>) {
        self.held_warmup = None;
        self.fleet.stop_preloading();
        if let Ok(Some(due)) = self.admit(cx, ARRIVALS_AT_THE_END)
            && due < cx.measured_until()
        {
            cx.note(format!(
                "the controller was too far behind to offer the last {:.1?} of the schedule",
                cx.measured_until() - due
            ));
        }
    }

    fn finished(&mut self, cx: &mut Context<'_, Self>) {
        self.fleet.shed_older_than(cx, Time::MAX);
    }
}
