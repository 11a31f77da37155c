//! `slow-gpu` and `no-progress` by work done, for a GPU that reports sound device times and yet
//! completes little.
//!
//! A lane's pace is the profiled time of what it completed, over the time for which its worker had
//! something for it to do. That suits any policy, and leaves out what the controller and the
//! network add.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;
use serde::{Deserialize, Serialize};

use super::{
    checker::{Checker, Conclusion, SUSTAINED_WINDOWS, slot},
    peers::{Spell, Sustained, highest},
    records::{GpuRecord, LaneTime, Records, Stage},
    series::MIN_SAMPLES,
    share::Card,
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    types::{ByLane, LANES, Nanos, counting, lane_name},
};

pub(super) const WORK_DONE: &str = "work-done";
/// Over less, one hiccup of the host would decide.
const LEAST_HELD_NS: f64 = 1e9;
const LONG_WAIT_NS: f64 = 1.2e9;
/// Workers spend time between actions, and servers differ in which models they hold, so against
/// the profile and among servers it takes at least a halving.
const COARSE_SHARE: f64 = 0.5;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Work {
    count: f64,
    done_ns: f64,
    wanted_ns: f64,
    /// Of those that carry the worker's timestamps.
    outstanding_ns: f64,
    in_worker_ns: f64,
}

impl Work {
    fn add(&mut self, window: &LaneTime, run: &Records) {
        let wanted_ns = window.wanted.as_nanos() as u64;
        let done_ns = if run.capabilities.has_lanes { window.work_ns } else { window.count };
        // In an open loop one lost result keeps an idle lane wanted.
        let outstanding_ns = if run.is_open_loop { wanted_ns } else { window.outstanding_ns };
        self.count += window.count as f64;
        self.done_ns += done_ns as f64;
        self.wanted_ns += wanted_ns as f64;
        self.outstanding_ns += outstanding_ns as f64;
        self.in_worker_ns += window.in_worker_ns as f64;
    }

    /// For how long the worker had something to do: less the time that actions spent on the way.
    fn held_ns(self) -> f64 {
        self.wanted_ns - (self.wanted_ns.min(self.outstanding_ns) - self.in_worker_ns).max(0.0)
    }

    /// At its least: the first action may have begun before the period.
    fn pace(self) -> Option<f64> {
        let done_ns = self.done_ns * (1.0 - 1.0 / self.count);
        (self.count >= MIN_SAMPLES as f64 && self.held_ns() > 0.0)
            .then(|| (done_ns / self.held_ns()).min(1.0))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Shortfall {
    work: Work,
    /// Of the work that it should have done.
    share: f64,
    is_against_peers: bool,
}

#[derive(Default)]
struct LanePace {
    /// Since the last window that had enough.
    open: Work,
    whole_run: Work,
    short: Sustained<Shortfall>,
}

/// Arrays are by [`LANES`].
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedPace {
    work: [Work; 2],
    spells: BTreeMap<Kind, [Option<Spell<Shortfall>>; 2]>,
}

type Paces = BTreeMap<(usize, ActionKind), f64>;

pub(super) struct WorkDone {
    kind: Kind,
    /// Each action must also have lost this long, so that a busy host is not taken for a bad card.
    allowance_ns: f64,
    gpus: Vec<ByLane<LanePace>>,
    over_the_run: Paces,
}

impl WorkDone {
    pub fn slow_gpu() -> Self {
        Self {
            kind: Kind::SlowGpu,
            allowance_ns: 1e6,
            gpus: Vec::new(),
            over_the_run: Paces::new(),
        }
    }

    pub fn no_progress() -> Self {
        Self { kind: Kind::NoProgress, allowance_ns: 5e6, ..Self::slow_gpu() }
    }

    fn best_peers(&self, run: &Records, work: fn(&LanePace) -> Work) -> Paces {
        highest(run.gpus.iter().zip(&self.gpus).flat_map(|(gpu, lanes)| {
            let pace = move |lane| Some(((gpu.make, lane), work(&lanes[lane]).pace()?));
            LANES.into_iter().filter_map(pace)
        }))
    }

    fn shortfall(
        &self,
        work: Work,
        (gpu, lane): (&GpuRecord, ActionKind),
        peers: &Paces,
        run: &Records,
    ) -> Option<Shortfall> {
        let has_lanes = run.capabilities.has_lanes;
        let least_share = match self.kind {
            Kind::NoProgress => 0.1,
            _ => 1.0 / (1.0 + 2.0 * run.settings.thresholds.slow),
        };
        // At its most: one more action may be all but done.
        let one_ns = match work.count {
            0.0 => gpu.lanes[lane].longest_ns as f64,
            count => work.done_ns / count,
        };
        let against = |pace: f64, least_share: f64, is_against_peers| {
            let most_ns = (work.done_ns + one_ns) / pace;
            let is_short = most_ns < least_share * work.held_ns()
                && work.held_ns() - most_ns > self.allowance_ns * work.count;
            let share = work.done_ns / pace / work.held_ns();
            (is_short && one_ns > 0.0).then_some(Shortfall { work, share, is_against_peers })
        };
        let coarse_share = least_share.min(COARSE_SHARE);
        let peers = peers.get(&(gpu.make, lane));
        (peers.and_then(|&pace| {
            against(pace, if has_lanes { least_share } else { coarse_share }, true)
        }))
        .or_else(|| {
            against(1.0, coarse_share, false)
                .filter(|_| work.in_worker_ns > 0.0 || work.count == 0.0)
        })
    }
}

impl Checker for WorkDone {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn window_closed(&mut self, run: &mut Records) {
        for gpu in &run.gpus {
            for lane in LANES.into_iter().filter(|&lane| !gpu.lanes[lane].window.wanted.is_zero()) {
                let (state, work) =
                    (&mut slot(&mut self.gpus, gpu.index)[lane], &gpu.lanes[lane].window);
                state.open.add(work, run);
                state.whole_run.add(work, run);
            }
        }
        if !run.capabilities.has_lanes {
            return;
        }
        let (peers, mut has_news) = (self.best_peers(run, |lane| lane.open), false);
        for gpu in run.gpus.iter().take(self.gpus.len()) {
            for lane in LANES {
                let work = self.gpus[gpu.index][lane].open;
                let short = self.shortfall(work, (gpu, lane), &peers, run);
                if work.count >= MIN_SAMPLES as f64 || (work.count > 0.0 && short.is_some()) {
                    let state = &mut self.gpus[gpu.index][lane];
                    state.open = Work::default();
                    // One long wait may be a hiccup, and two in a row are not.
                    for _ in
                        0..if work.held_ns() > LONG_WAIT_NS { SUSTAINED_WINDOWS / 2 } else { 1 }
                    {
                        has_news |=
                            state.short.add(short.map(|short| (-short.share, short)), run.now);
                    }
                }
            }
        }
        run.has_news |= has_news;
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        self.over_the_run = self.best_peers(run, |lane| lane.whole_run);
        Vec::new()
    }

    /// It clears no GPU: that is for the checks of device time and of stalls.
    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let is_judged = |&lane: &ActionKind| {
            run.capabilities.has_lanes
                || (lane == ActionKind::Infer && self.kind == Kind::SlowGpu && !run.is_open_loop)
        };
        let finding = |lane| {
            let LanePace { whole_run, short, .. } = &self.gpus.get(gpu.index)?[lane];
            let is_enough = run.stage > Stage::Interval && whole_run.held_ns() >= LEAST_HELD_NS;
            let overall = self.shortfall(*whole_run, (gpu, lane), &self.over_the_run, run);
            let Shortfall { work, share, is_against_peers } =
                short.worst().or(overall.filter(|_| is_enough))?;
            let (whose, reference) = match is_against_peers {
                true => ("like GPUs do", "peers"),
                false => ("its profile promises", "profile"),
            };
            let message = format!(
                "it completed {} in {} with work waiting, which is {:.1}% of what {whose}",
                counting(work.count as u64, lane_name(lane)),
                Nanos(work.held_ns()),
                100.0 * share
            );
            let finding = (run.finding(self.kind, Some(gpu.place), message))
                .remedy("Look for what holds the worker up between actions: a starved or swapping host, or a stuck lock.")
                .text("cause", WORK_DONE)
                .text("action", lane_name(lane).to_lowercase())
                .text("reference", reference)
                .count("count", work.count as i64)
                .number("share", share);
            Some(short.date(finding))
        };
        let findings: Vec<_> = LANES.into_iter().filter(is_judged).filter_map(finding).collect();
        if findings.is_empty() { Conclusion::NotApplicable } else { Conclusion::Found(findings) }
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        let Some(lanes) = self.gpus.get(gpu.index) else { return };
        card.pace.work = LANES.map(|lane| lanes[lane].whole_run);
        let spells = LANES.map(|lane| lanes[lane].short.save());
        if spells.iter().any(Option::is_some) {
            card.pace.spells.insert(self.kind, spells);
        }
    }

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {
        let spells = card.pace.spells.get(&self.kind).copied().unwrap_or_default();
        for ((lane, whole_run), spell) in LANES.into_iter().zip(card.pace.work).zip(spells) {
            slot(&mut self.gpus, gpu.index)[lane] =
                LanePace { open: Work::default(), whole_run, short: Sustained::restored(spell) };
        }
    }
}
