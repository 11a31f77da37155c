//! The controller's own time.

use std::time::Duration;

use crate::types::Time;

/// How an engine spent the present window.
#[derive(Clone, Copy, Default)]
pub(crate) struct ControllerTime {
    pub(in crate::detectors) from: Time,
    busy: Duration,
    /// What its thread used, in its turns or between them, where a link measures that.
    pub cpu: Duration,
    timers: u32,
    timer_lateness: Duration,
}

impl ControllerTime {
    pub fn begin(&mut self, now: Time) {
        *self = Self { from: now, ..Default::default() };
    }

    /// The driver worked from `from` until `until`.
    #[inline]
    pub fn worked(&mut self, from: Time, until: Time) {
        self.busy += until - from.max(self.from);
    }

    pub fn timer_fired(&mut self, late_by: Duration) {
        self.timers = self.timers.saturating_add(1);
        self.timer_lateness += late_by;
    }

    /// Keeps the worst of two engines, since one that is behind starves its GPUs whatever the others do.
    pub fn merge(&mut self, other: &Self) {
        (self.busy, self.cpu) = (self.busy.max(other.busy), self.cpu.max(other.cpu));
        if other.mean_lateness() > self.mean_lateness() {
            (self.timers, self.timer_lateness) = (other.timers, other.timer_lateness);
        }
    }

    /// The share of the window so far for which it was working.
    pub fn busy_share(&self, now: Time) -> f64 {
        self.busy.max(self.cpu).div_duration_f64(now - self.from)
    }

    pub fn mean_lateness(&self) -> Option<Duration> {
        self.timer_lateness.checked_div(self.timers)
    }
}
