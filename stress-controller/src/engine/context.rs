use std::{ops::Range, time::Duration};

use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Engine, Sink, gpu::Gpu, session::Callbacks, timers::TimerId};
use crate::types::{Action, Completion, GpuId, ModelId, Refused, Request, Time, printable};

/// What a [`Policy`](crate::Policy) can see and do during a hook.
pub struct Context<'a, P> {
    pub(crate) engine: &'a mut Engine,
    pub(crate) callbacks: &'a mut Callbacks<P>,
}

impl<P> Context<'_, P> {
    /// Sends an action. It completes exactly once, in [`Policy::completed`](crate::Policy::completed).
    #[inline(always)]
    pub fn submit(&mut self, gpu: GpuId, action: Action) -> Result<(), Refused> {
        self.engine.submit(gpu, action, Sink::Policy)
    }

    /// Sends an action. It completes exactly once, in `then`, and never before this hook returns.
    pub fn submit_then(
        &mut self,
        gpu: GpuId,
        action: Action,
        then: impl FnOnce(&mut P, &mut Context<'_, P>, Completion) -> Result<(), Refused>
        + Send
        + 'static,
    ) -> Result<(), Refused> {
        self.engine.submit(
            gpu,
            action,
            Sink::Callback(self.callbacks.actions.vacant_key() as u32),
        )?;
        self.callbacks.actions.insert(Box::new(then));
        Ok(())
    }

    /// Has [`Policy::timer`](crate::Policy::timer) called with `token` at that time. Timers that are
    /// left when the run ends never fire.
    pub fn set_timer(&mut self, at: Time, token: u64) -> Result<(), Refused> {
        self.engine.timers.set(at.max(self.now()), Some(token)).map(drop)
    }

    /// Has `then` called like a hook at that time, unless the timer is cancelled or the run ends.
    pub fn set_timer_then(
        &mut self,
        at: Time,
        then: impl FnOnce(&mut P, &mut Context<'_, P>) -> Result<(), Refused> + Send + 'static,
    ) -> Result<TimerId, Refused> {
        let id = self.engine.timers.set(at.max(self.now()), None)?;
        self.callbacks.timers.insert(id, Box::new(then));
        Ok(id)
    }

    /// Returns whether the timer had yet to fire.
    pub fn cancel_timer(&mut self, timer: TimerId) -> bool {
        self.engine.timers.cancel(timer);
        self.callbacks.timers.remove(&timer).is_some()
    }

    /// Has [`Policy::flushed`](crate::Policy::flushed) called once, when nothing waits to be written.
    pub fn notify_when_flushed(&mut self) {
        self.engine.out.wants_flushed = true;
    }

    /// Ends the run as planned: outstanding actions drain, and it is not `incomplete`. On several
    /// threads that is once each one's policy has called this, and until then this one's goes on.
    pub fn finish(&mut self) {
        self.engine.finish();
    }

    /// Gives the run an `incomplete` finding, since it is ending before the policy's work is done.
    pub fn mark_incomplete(&mut self, reason: impl AsRef<str>) {
        self.engine.cut_short(printable(reason.as_ref(), 1000));
    }

    /// Has actions accepted during the closing drain too, so that a backlog can be served. The
    /// drain still ends when nothing is outstanding, or at its time limit.
    pub fn submit_while_draining(&mut self) {
        self.engine.schedule.submits_while_draining = true;
    }

    /// Moves the end of the warm-up, and the end of the run with it. [`Time::MAX`] holds the
    /// warm-up open. It does nothing once any time has been measured. On several threads the latest
    /// time that any policy asks for holds for all.
    pub fn set_measured_from(&mut self, at: Time) {
        self.engine.set_measured_from(at);
    }

    /// Says that a request has arrived, which will be [recorded](Self::record) when it ends. It is
    /// optional, and lets intervals show the offered rate and the backlog while requests wait.
    pub fn announce_request(&mut self, due: Time) {
        let Engine { schedule, journal: super::journal::Journal { accumulator, .. }, .. } =
            self.engine;
        accumulator.requests.get_or_insert_default().announce(schedule.is_measured(due));
    }

    /// Counts a request of the policy's own in the reports' `requests`. Record each one once.
    pub fn record(&mut self, request: Request) {
        let Engine { now, schedule, journal: super::journal::Journal { accumulator, .. }, .. } =
            self.engine;
        let [was_due_within, ends_within] = [request.due, *now].map(|at| schedule.is_measured(at));
        let requests = accumulator.requests.get_or_insert_default();
        requests.record(request, *now, was_due_within, ends_within);
    }

    /// Sets a figure of the policy's own. Its last value is in the summary's `figures`, where a
    /// [`Requirement`](crate::findings::Requirement) can name it as `figures.NAME`. A name is
    /// letters, digits, `_` and `-`, and a value that is not finite takes the figure out.
    pub fn set_figure(&mut self, name: &str, value: f64) {
        self.engine.journal.set_figure(name, value);
    }

    /// Tells the user something, such as that a setting cannot take effect. Repeats are dropped.
    pub fn note(&mut self, text: impl AsRef<str>) {
        self.engine.journal.note(text.as_ref());
    }

    /// The time of the event that this hook is for. It stands still during the hook.
    #[inline]
    pub fn now(&self) -> Time {
        self.engine.now
    }

    /// When the warm-up ends and the measured period begins.
    pub fn measured_from(&self) -> Time {
        self.engine.schedule.measured_from
    }

    /// When the measured period is to end; [`Time::MAX`] if the run has no duration.
    pub fn measured_until(&self) -> Time {
        self.engine.schedule.measured_until
    }

    /// How long the controller waits for a result.
    pub fn timeout(&self) -> Duration {
        self.engine.settings.timeout
    }

    /// Every GPU that has been ready at some time.
    pub fn gpus(&self) -> impl ExactSizeIterator<Item = GpuId> + use<P> {
        (0..self.engine.gpus.len() as u32).map(GpuId)
    }

    /// This policy's part of the fleet as the run began, by GPUs. It is `0.0..1.0` unless the policy
    /// was [forked](crate::Policy::fork), and then the parts lie end to end.
    pub fn share(&self) -> Range<f64> {
        let (own, all) = &self.engine.membership.share;
        let [start, end] = [own.start, own.end].map(|gpus| gpus as f64 / (*all).max(1) as f64);
        start..end
    }

    pub(crate) fn churn_groups(&self) -> usize {
        self.engine
            .settings
            .churn_groups(self.engine.membership.gpus_in_run(self.engine.gpus.len()))
    }

    /// A seed that is the same on every thread, and is the first of `random_u64` on the first.
    pub(crate) fn common_seed(&self) -> u64 {
        Xoshiro256PlusPlus::seed_from_u64(self.engine.settings.seed).next_u64()
    }

    /// What is known of one GPU. Panics if the id is another controller's.
    #[inline]
    pub fn gpu(&self, gpu: GpuId) -> Gpu<'_> {
        self.engine.gpu(gpu)
    }

    /// Every copy of every model.
    pub fn models(&self) -> impl ExactSizeIterator<Item = ModelId> + use<P> {
        (0..self.engine.workload.models.len() as u32).map(ModelId)
    }

    /// The path of the model of which this is a copy. Panics if the id is another controller's.
    pub fn model_path(&self, model: ModelId) -> &str {
        &self.engine.settings.models[self.engine.workload.models[model.index()] as usize].path
    }

    /// 64 random bits that follow from the controller's seed. They can seed another generator.
    pub fn random_u64(&mut self) -> u64 {
        self.engine.workload.random.next_u64()
    }

    /// A random number from 0 up to but not including 1, which follows from the controller's seed.
    pub fn random_f64(&mut self) -> f64 {
        self.engine.workload.random.random()
    }
}
