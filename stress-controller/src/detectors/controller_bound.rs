//! The `controller-bound` finding: the controller was busy or stalled, or kept the workers waiting.

use std::time::Duration;

use clockwork_proto::ActionKind;

use super::{
    checker::{Checker, Conclusion, News, SUSTAINED_WINDOWS, WINDOW},
    records::{GpuRecord, Records, Stage},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    types::{Capabilities, LANES, Nanos, Time},
};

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
    Backlogged { idle_share: f64 },
    LateTimers { by: Duration },
    Stalled { by: Duration },
}

/// A lane's time, summed over the fleet.
#[derive(Clone, Copy, Default)]
struct FleetLane {
    outstanding_ns: f64,
    in_worker_ns: f64,
    device_ns: f64,
}

impl FleetLane {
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

/// How an engine spent the present window.
#[derive(Clone, Copy, Default)]
pub(crate) struct ControllerTime {
    from: Time,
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

    fn mean_lateness(&self) -> Option<Duration> {
        self.timer_lateness.checked_div(self.timers)
    }

    fn symptom(&self, is_open_loop: bool, now: Time) -> Option<Symptom> {
        let share = self.busy.max(self.cpu).div_duration_f64(now - self.from);
        let late = self.mean_lateness().filter(|&by| is_open_loop && by > LATEST_TIMERS);
        let busy = (share > BUSIEST_SHARE).then_some(Symptom::Busy { share: share.min(1.0) });
        busy.or(late.map(|by| Symptom::LateTimers { by }))
    }
}

fn starved(run: &Records, lane: ActionKind) -> Option<Symptom> {
    let mut time = FleetLane::default();
    for window in run.gpus.iter().map(|gpu| &gpu.lanes[lane].window) {
        time.outstanding_ns += window.outstanding_ns as f64;
        time.in_worker_ns += window.in_worker_ns as f64;
        time.device_ns += window.device_ns as f64;
    }
    let lane_ns = (run.now - run.controller.from).as_nanos() as f64 * run.gpus.len() as f64;
    let idle_share = time.starved_share(lane_ns);
    let is_kept_busy = !run.is_open_loop && time.outstanding_ns >= ALWAYS_OUTSTANDING * lane_ns;
    (is_kept_busy && idle_share > run.settings.thresholds.idle)
        .then_some(Symptom::Starved { lane, idle_share })
}

/// Infers that wait to be sent are not yet answered, so their way there shows in no round trip.
fn backlogged(run: &Records) -> Option<Symptom> {
    let windows = run.gpus.iter().map(|gpu| &gpu.lanes.infer.window);
    let held_up = windows.filter(|window| window.is_backlogged);
    let lane_ns =
        (run.now - run.controller.from).as_nanos() as f64 * held_up.clone().count() as f64;
    let idle_share = 1.0 - held_up.map(|window| window.device_ns as f64).sum::<f64>() / lane_ns;
    (lane_ns > 0.0 && !run.is_open_loop && idle_share > run.settings.thresholds.idle)
        .then_some(Symptom::Backlogged { idle_share })
}

#[derive(Default)]
pub(super) struct ControllerBound {
    windows: u32,
    bound_windows: u32,
    streak: u32,
    latest: Option<(Symptom, Time)>,
    found: Option<(Symptom, Time)>,
}

impl Checker for ControllerBound {
    fn kind(&self) -> Kind {
        Kind::ControllerBound
    }

    fn obstacle(&self, settings: &Settings, _: &Capabilities) -> Option<&'static str> {
        settings.is_shorter_than(WINDOW).then_some("it takes a --duration of 500ms")
    }

    fn needs_work(&self) -> bool {
        false
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        if let (&News::WokeLate(by), None) = (news, self.found) {
            (self.found, run.has_news) = (Some((Symptom::Stalled { by }, run.now)), true);
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        self.windows += 1;
        let own = run.controller.symptom(run.is_open_loop, run.now);
        let starved = || LANES.into_iter().find_map(|lane| starved(run, lane));
        let Some(symptom) = own.or_else(|| backlogged(run)).or_else(starved) else {
            self.streak = 0;
            return;
        };
        (self.streak, self.bound_windows) = (self.streak + 1, self.bound_windows + 1);
        self.latest = Some((symptom, run.now));
        if self.streak >= SUSTAINED_WINDOWS && self.found.is_none() {
            (self.found, run.has_news) = (self.latest, true);
        }
    }

    /// Being bound for most of the run counts too, however short it was.
    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let is_mostly = run.stage > Stage::Interval && 2 * self.bound_windows > self.windows;
        let found = self.found.or(self.latest.filter(|_| is_mostly));
        found.map(|(symptom, at)| symptom.finding(at, run)).into_iter().collect()
    }

    fn conclude(&self, _: &GpuRecord, _: &Records) -> Conclusion {
        Conclusion::of(None, self.windows > 0, "it takes half a second of measuring")
    }
}

impl Symptom {
    fn finding(self, at: Time, run: &Records) -> Finding {
        let finding =
            |message| run.finding(Kind::ControllerBound, None, message).count("first_at_ns", at.0);
        let nanos = |time: Duration| Nanos(time.as_nanos() as f64);
        match self {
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
            Symptom::Backlogged { idle_share } => {
                let message = format!(
                    "GPUs stood idle {:.0}% of the time, while their inputs waited to be sent",
                    100.0 * idle_share
                );
                finding(message).text("cause", "backlog").number("idle_share", idle_share)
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
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_away_from_the_worker_counts_as_starving_it() {
        let starved = |in_worker_ns, device_ns| {
            FleetLane { outstanding_ns: 200.0, in_worker_ns, device_ns }.starved_share(100.0)
        };
        assert_eq!(starved(100.0, 34.0), 0.5, "bursts from a controller that lags");
        assert!(starved(100.0, 100.0) <= 0.0, "a long way that the window covers");
        assert!(starved(190.0, 34.0) <= 0.0, "a worker that is slow between its actions");
    }

    #[test]
    fn cpu_between_turns_counts_as_busy_but_a_turn_is_not_counted_twice() {
        for (cpu_share, is_bound) in [(0.6, false), (0.95, true)] {
            let mut time = ControllerTime { cpu: WINDOW.mul_f64(cpu_share), ..Default::default() };
            time.worked(Time::ZERO, Time::ZERO + WINDOW / 2);
            assert_eq!(time.symptom(false, Time::ZERO + WINDOW).is_some(), is_bound);
        }
    }
}
