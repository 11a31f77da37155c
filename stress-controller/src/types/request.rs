use std::time::Duration;

use super::{completion::Completion, fleet::ModelId, time::Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Met,
    Late,
    Shed,
    Dropped,
    Abandoned,
}

/// The end of a request of a policy's own, for [`Context::record`](crate::Context::record).
///
/// `due` is when the request was meant to arrive. Latency runs from then until it is recorded, and
/// it counts if it was due in the measured period.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request {
    pub(crate) due: Time,
    pub(crate) fate: Fate,
    pub(crate) cold_start: bool,
    pub(crate) lag: Option<Duration>,
    /// The model, if it gave a short answer.
    pub(crate) cut_by: Option<ModelId>,
    pub(crate) is_in_closed_loop: bool,
}

impl Request {
    fn new(due: Time, fate: Fate) -> Self {
        Self { due, fate, cold_start: false, lag: None, cut_by: None, is_in_closed_loop: false }
    }

    /// It was served in time.
    pub fn met(due: Time) -> Self {
        Self::new(due, Fate::Met)
    }

    /// It was served too late: missed, with a latency.
    pub fn late(due: Time) -> Self {
        Self::new(due, Fate::Late)
    }

    /// It was given up or it failed: missed, with no latency.
    pub fn shed(due: Time) -> Self {
        Self::new(due, Fate::Shed)
    }

    /// There was no room for it in the backlog.
    pub fn dropped(due: Time) -> Self {
        Self::new(due, Fate::Dropped)
    }

    /// Its sender left on purpose, so it is counted neither way.
    pub fn abandoned(due: Time) -> Self {
        Self::new(due, Fate::Abandoned)
    }

    /// Whether it had to wait for its model to be loaded.
    pub fn cold_start(mut self, was_cold: bool) -> Self {
        self.cold_start = was_cold;
        self
    }

    /// The Infer that served it. A [short](Completion::is_short) answer is then not met, if the
    /// model turns out to keep to the lengths that it is asked for.
    #[inline]
    pub fn served_by(mut self, done: &Completion) -> Self {
        let is_cut = done.tokens.as_ref().is_some_and(|answer| answer.is_short && answer.is_held);
        self.cut_by = is_cut.then_some(done.model);
        self
    }

    /// It was sent because another ended, so its GPU is still judged as one that is kept busy.
    pub fn in_closed_loop(mut self) -> Self {
        self.is_in_closed_loop = true;
        self
    }

    /// How long after `due` the policy got round to it.
    pub fn lag(mut self, lag: Duration) -> Self {
        self.lag = Some(lag);
        self
    }
}
