//! The `controller-bound` finding: the controller was busy or stalled, or kept the workers waiting.

use std::time::Duration;

use clockwork_proto::ActionKind;

use super::{
    Finding, Kind, Names,
    judge::{SUSTAINED_WINDOWS, WINDOW},
};
use crate::{Time, print::Nanos, stats::Sample};

/// Busier than this, the controller has no slack for bursts.
const BUSIEST_SHARE: f64 = 0.9;
/// A policy's timers that are this late on average no longer keep its pace.
const LATEST_TIMERS: Duration = Duration::from_millis(2);
/// A lane that has this many actions outstanding on average is meant to be kept busy.
const ALWAYS_OUTSTANDING: f64 = 0.9;
/// Of two outstanding actions, one covers for the other only while each is away under half the time.
const MOSTLY_AWAY: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
enum Symptom {
    Busy { share: f64 },
    Starved { lane: ActionKind, idle_share: f64 },
    LateTimers { by: Duration },
    Stalled { by: Duration },
}

/// Sums over a lane's successes that carry the worker's timestamps.
#[derive(Clone, Copy, Default)]
struct LaneTime {
    outstanding_ns: f64,
    in_worker_ns: f64,
    device_ns: f64,
}

impl LaneTime {
    /// The share of `lane_ns` for which the lanes were idle because their actions were elsewhere.
    fn starved_share(self, lane_ns: f64) -> f64 {
        // The lesser of the two, so that GPUs that are gone do not count as idle.
        let lane_ns = lane_ns.min(self.outstanding_ns);
        let held_nothing = 1.0 - self.in_worker_ns / lane_ns;
        // Actions that travel in bursts queue behind each other, which hides the gaps from that.
        let away = 1.0 - self.in_worker_ns / self.outstanding_ns;
        let is_bursty = self.device_ns > 0.0 && away > MOSTLY_AWAY;
        if is_bursty {
            held_nothing.max(away.min(1.0 - self.device_ns / lane_ns))
        } else {
            held_nothing
        }
    }
}

#[derive(Default)]
struct Window {
    busy: Duration,
    cpu: Duration,
    /// LoadWeights, then Infer.
    lanes: [LaneTime; 2],
    timers: u32,
    timer_lateness: Duration,
}

#[derive(Default)]
pub(crate) struct Bottleneck {
    /// An open loop offers what it offers, so idle lanes are no sign of anything.
    pub is_open_loop: bool,
    window: Window,
    window_from: Time,
    windows: u32,
    bound_windows: u32,
    streak: u32,
    latest: Option<Symptom>,
    found: Option<(Symptom, Time)>,
}

impl Bottleneck {
    pub(super) fn begin(&mut self, now: Time) {
        (self.window, self.window_from) = (Window::default(), now);
    }

    /// The driver worked from `from` until `until`.
    #[inline]
    pub fn worked(&mut self, from: Time, until: Time) {
        self.window.busy += until - from.max(self.window_from);
    }

    /// The driver's thread used this much CPU, in its turns or between them.
    #[cfg(feature = "http")]
    pub fn spent_cpu(&mut self, time: Duration) {
        self.window.cpu += time;
    }

    pub fn timer_fired(&mut self, late_by: Duration) {
        self.window.timers = self.window.timers.saturating_add(1);
        self.window.timer_lateness += late_by;
    }

    #[inline]
    pub(super) fn add(&mut self, sample: &Sample) {
        if let Some(in_worker_ns) = sample.measured.in_worker_ns {
            let lane = &mut self.window.lanes[usize::from(sample.kind == ActionKind::Infer)];
            lane.outstanding_ns += sample.measured.e2e_ns as f64;
            lane.device_ns += sample.measured.device_ns.unwrap_or(0) as f64;
            lane.in_worker_ns += in_worker_ns.max(sample.measured.device_ns.unwrap_or(0)) as f64;
        }
    }

    pub(super) fn woke_late(&mut self, by: Duration, now: Time) -> bool {
        by >= WINDOW && self.find(Symptom::Stalled { by }, now)
    }

    /// Returns whether this is the first sign.
    fn find(&mut self, symptom: Symptom, now: Time) -> bool {
        self.found.is_none() && self.found.replace((symptom, now)).is_none()
    }

    pub(super) fn close_window(&mut self, gpus: usize, idle_threshold: f64, now: Time) -> bool {
        let window = std::mem::take(&mut self.window);
        let length = now - std::mem::replace(&mut self.window_from, now);
        let lane_ns = length.as_nanos() as f64 * gpus as f64;

        let share = window.busy.max(window.cpu).div_duration_f64(length);
        let busy = (share > BUSIEST_SHARE).then_some(Symptom::Busy { share: share.min(1.0) });
        let late = window
            .timer_lateness
            .checked_div(window.timers)
            .filter(|&by| self.is_open_loop && by > LATEST_TIMERS);
        let starved = [ActionKind::LoadWeights, ActionKind::Infer]
            .into_iter()
            .zip(window.lanes)
            .rev()
            .find_map(|(lane, time)| {
                let idle_share = time.starved_share(lane_ns);
                let is_kept_busy =
                    !self.is_open_loop && time.outstanding_ns >= ALWAYS_OUTSTANDING * lane_ns;
                (is_kept_busy && idle_share > idle_threshold)
                    .then_some(Symptom::Starved { lane, idle_share })
            });

        self.windows += 1;
        let Some(symptom) = busy.or(late.map(|by| Symptom::LateTimers { by })).or(starved) else {
            self.streak = 0;
            return false;
        };
        (self.streak, self.bound_windows, self.latest) =
            (self.streak + 1, self.bound_windows + 1, Some(symptom));
        self.streak >= SUSTAINED_WINDOWS && self.find(symptom, now)
    }

    pub(super) fn is_tested(&self) -> bool {
        self.windows > 0
    }

    /// With `whole_run`, being bound for most of the run counts too, however short it was.
    pub(super) fn finding(&self, names: &Names<'_>, whole_run: bool) -> Option<Finding> {
        let mostly = self.latest.filter(|_| whole_run && 2 * self.bound_windows > self.windows);
        let (symptom, at) = self.found.or(mostly.map(|symptom| (symptom, self.window_from)))?;
        let finding = |message| {
            names.finding(Kind::ControllerBound, None, message).count("first_at_ns", at.0)
        };
        let nanos = |time: Duration| Nanos(time.as_nanos() as f64);
        Some(match symptom {
            Symptom::Busy { share } => {
                finding(format!("the controller was busy {:.0}% of the time", 100.0 * share))
                    .text("cause", "busy")
                    .number("busy_share", share)
            }
            Symptom::Starved { lane, idle_share } => {
                let message = format!(
                    "the GPUs waited for their next {} about {:.0}% of the time, while actions were in the controller or the network",
                    lane.name(),
                    100.0 * idle_share
                );
                finding(message).text("cause", "round-trip").number("idle_share", idle_share)
            }
            Symptom::LateTimers { by } => {
                finding(format!("the controller fell {} behind its schedule", nanos(by)))
                    .text("cause", "behind-schedule")
                    .count("late_ns", by.as_nanos())
            }
            Symptom::Stalled { by } => {
                finding(format!("the controller stood still for at least {}", nanos(by)))
                    .text("cause", "stalled")
                    .count("late_ns", by.as_nanos())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_away_from_the_worker_counts_as_starving_it() {
        let starved = |in_worker_ns, device_ns| {
            LaneTime { outstanding_ns: 200.0, in_worker_ns, device_ns }.starved_share(100.0)
        };
        assert_eq!(starved(100.0, 34.0), 0.5, "bursts from a controller that lags");
        assert!(starved(100.0, 100.0) <= 0.0, "a long way that the window covers");
        assert!(starved(190.0, 34.0) <= 0.0, "a worker that is slow between its actions");
    }

    #[test]
    #[cfg(feature = "http")]
    fn cpu_between_turns_counts_as_busy_but_a_turn_is_not_counted_twice() {
        for (cpu_share, is_bound) in [(0.6, false), (0.95, true)] {
            let (mut bottleneck, mut now) = (Bottleneck::default(), Time::ZERO);
            for _ in 0..SUSTAINED_WINDOWS {
                bottleneck.worked(now, now + WINDOW / 2);
                bottleneck.spent_cpu(WINDOW.mul_f64(cpu_share));
                now = now + WINDOW;
                bottleneck.close_window(1, 0.2, now);
            }
            assert_eq!(bottleneck.found.is_some(), is_bound);
        }
    }
}
