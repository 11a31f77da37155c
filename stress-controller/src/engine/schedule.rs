//! A run's phases, and the times at which they change.

use crate::types::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Connecting,
    WarmingUp,
    Measuring,
    Draining,
    Over,
}

/// Times that have not been set, or no longer apply, are [`Time::MAX`].
pub(crate) struct Schedule {
    pub(super) phase: Phase,
    pub(super) has_finished: bool,
    /// By any engine, and by this one.
    pub(super) is_cut_short: bool,
    pub(super) has_given_reason: bool,
    /// The policy has moved the end of the warm-up.
    pub(super) is_warmup_set: bool,
    pub(super) submits_while_draining: bool,
    pub(super) has_had_last_probe: bool,
    /// Servers may have been asked much before the engine first runs.
    pub(super) connecting_from: Time,
    /// When the controller last woke far too late. Silence before that may have been its own.
    pub(super) stood_still_until: Time,
    pub(super) started: Time,
    pub(super) mid_warmup: Time,
    pub measured_from: Time,
    pub measured_until: Time,
    pub(super) interval_until: Time,
    pub(super) window_until: Time,
    pub(super) checkpoint: Time,
    pub(super) drain_until: Time,
    /// The earliest of those that the present phase waits for.
    pub(super) next_boundary: Time,
}

impl Schedule {
    pub(super) fn unstarted() -> Self {
        Self {
            phase: Phase::Connecting,
            has_finished: false,
            is_cut_short: false,
            has_given_reason: false,
            is_warmup_set: false,
            submits_while_draining: false,
            has_had_last_probe: false,
            connecting_from: Time::MAX,
            stood_still_until: Time::ZERO,
            started: Time::MAX,
            mid_warmup: Time::MAX,
            measured_from: Time::MAX,
            measured_until: Time::MAX,
            interval_until: Time::MAX,
            window_until: Time::MAX,
            checkpoint: Time::MAX,
            drain_until: Time::MAX,
            next_boundary: Time::MAX,
        }
    }

    pub fn has_started(&self) -> bool {
        self.started != Time::MAX
    }

    #[inline]
    pub(super) fn takes_actions(&self) -> bool {
        matches!(self.phase, Phase::WarmingUp | Phase::Measuring)
            || (self.phase == Phase::Draining && self.submits_while_draining)
    }

    pub(super) fn is_draining(&self) -> bool {
        self.phase >= Phase::Draining
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    /// The end itself counts, for a run that its policy ends on recording its last request.
    pub(super) fn is_measured(&self, time: Time) -> bool {
        (self.measured_from..=self.measured_until).contains(&time)
    }

    /// Whether a silence touches the measured period, and cannot have been the controller's own.
    pub(super) fn can_blame(&self, from: Time, until: Time) -> bool {
        until > self.measured_from && from < self.measured_until && from >= self.stood_still_until
    }
}
