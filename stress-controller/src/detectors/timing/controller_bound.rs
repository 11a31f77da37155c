//! The `controller-bound` finding: the controller was busy or stalled, or kept the workers waiting.

use std::time::Duration;

use clockwork_proto::ActionKind;
use gpu_health::{
    Conclusion, Finding, Kind, Needs, Stage, Standard,
    evidence::{SUSTAINED_WINDOWS, WINDOW},
};

use crate::{
    detectors::{
        checker::{Checker, Event},
        records::{ControllerTime, GpuRecord, Records},
    },
    report::Summary,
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

fn own_symptom(time: &ControllerTime, is_open_loop: bool, now: Time) -> Option<Symptom> {
    let share = time.busy_share(now);
    let late = time.mean_lateness().filter(|&by| is_open_loop && by > LATEST_TIMERS);
    let busy = (share > BUSIEST_SHARE).then_some(Symptom::Busy { share: share.min(1.0) });
    busy.or(late.map(|by| Symptom::LateTimers { by }))
}

fn starved(run: &Records, lane: ActionKind) -> Option<Symptom> {
    let mut time = FleetLane::default();
    for window in run.gpus.iter().map(|gpu| &gpu.window[lane]) {
        time.outstanding_ns += window.outstanding_ns as f64;
        time.in_worker_ns += window.in_worker_ns as f64;
        time.device_ns += window.device_ns as f64;
    }
    let lane_ns = (run.now - run.controller.from).as_nanos() as f64 * run.gpus.len() as f64;
    let idle_share = time.starved_share(lane_ns);
    let is_kept_busy =
        !run.standard.is_open_loop && time.outstanding_ns >= ALWAYS_OUTSTANDING * lane_ns;
    (is_kept_busy && idle_share > run.settings.thresholds.idle)
        .then_some(Symptom::Starved { lane, idle_share })
}

/// Infers that wait to be sent are not yet answered, so their way there shows in no round trip.
fn backlogged(run: &Records) -> Option<Symptom> {
    let windows = run.gpus.iter().map(|gpu| &gpu.window.infer);
    let held_up = windows.filter(|window| window.is_backlogged);
    let lane_ns =
        (run.now - run.controller.from).as_nanos() as f64 * held_up.clone().count() as f64;
    let idle_share = 1.0 - held_up.map(|window| window.device_ns as f64).sum::<f64>() / lane_ns;
    (lane_ns > 0.0 && !run.standard.is_open_loop && idle_share > run.settings.thresholds.idle)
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

    fn obstacle(&self, standard: &Standard, _: &Capabilities) -> Option<&'static str> {
        standard.is_shorter_than(WINDOW).then_some("it takes a --duration of 500ms")
    }

    fn needs(&self) -> Needs {
        Needs::Nothing
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        if let (&Event::WokeLate(by), None) = (event, self.found) {
            (self.found, run.has_changed) = (Some((Symptom::Stalled { by }, run.now)), true);
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        self.windows += 1;
        let own = own_symptom(&run.controller, run.standard.is_open_loop, run.now);
        let starved = || LANES.into_iter().find_map(|lane| starved(run, lane));
        let Some(symptom) = own.or_else(|| backlogged(run)).or_else(starved) else {
            self.streak = 0;
            return;
        };
        (self.streak, self.bound_windows) = (self.streak + 1, self.bound_windows + 1);
        self.latest = Some((symptom, run.now));
        if self.streak >= SUSTAINED_WINDOWS && self.found.is_none() {
            (self.found, run.has_changed) = (self.latest, true);
        }
    }

    /// Being bound for most of the run counts too, however short it was.
    fn sum_up(&mut self, run: &mut Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let is_mostly = run.stage > Stage::Interval && 2 * self.bound_windows > self.windows;
        let found = self.found.or(self.latest.filter(|_| is_mostly));
        found.map(|(symptom, at)| symptom.finding(at)).into_iter().collect()
    }

    fn conclude(&self, _: &GpuRecord, _: &Records) -> Conclusion {
        Conclusion::of(None, self.windows > 0, "it takes half a second of measuring")
    }
}

impl Symptom {
    fn finding(self, at: Time) -> Finding {
        let finding = |message| Finding::new(message).count("first_at_ns", at.0);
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
            let mut time = ControllerTime::default();
            time.cpu = WINDOW.mul_f64(cpu_share);
            time.worked(Time::ZERO, Time::ZERO + WINDOW / 2);
            assert_eq!(own_symptom(&time, false, Time::ZERO + WINDOW).is_some(), is_bound);
        }
    }
}
