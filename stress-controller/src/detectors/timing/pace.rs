//! Holds the work that each lane gets done in a window to its profile and to its peers', for
//! `slow-gpu` and `no-progress`.

use gpu_health::{
    Kind, Standard,
    evidence::{Mean, SUSTAINED_WINDOWS, Work},
    peers::highest,
};

use crate::{
    detectors::{
        checker::Checker,
        records::{LaneTime, Records},
        streak::Streak,
    },
    types::{ByLane, LANES},
};

const LONG_WAIT_NS: f64 = 1.2e9;

fn add(work: &mut Work, window: &LaneTime, standard: &Standard) {
    let wanted_ns = window.wanted.as_nanos() as u64;
    let done_ns = if standard.workers.is_server() { window.count } else { window.work_ns };
    // In an open loop one lost result keeps an idle lane wanted.
    let outstanding_ns = if standard.is_open_loop { wanted_ns } else { window.outstanding_ns };
    work.count += window.count as f64;
    work.done_ns += done_ns as f64;
    work.wanted_ns += wanted_ns as f64;
    work.outstanding_ns += outstanding_ns as f64;
    work.in_worker_ns += window.in_worker_ns as f64;
}

pub(super) struct Pace {
    kind: Kind,
    /// By GPU: the work since the last window that had enough.
    open: Vec<ByLane<(Work, Streak)>>,
}

impl Pace {
    pub fn new(kind: Kind) -> Self {
        Self { kind, open: Vec::new() }
    }
}

impl Checker for Pace {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn window_closed(&mut self, run: &mut Records) {
        let Records { gpus, fleet, standard, .. } = run;
        self.open.resize_with(gpus.len(), Default::default);
        for ((gpu, card), open) in gpus.iter().zip(&mut fleet.cards).zip(&mut self.open) {
            for lane in LANES.into_iter().filter(|&lane| !gpu.window[lane].wanted.is_zero()) {
                add(&mut open[lane].0, &gpu.window[lane], standard);
                // Both kinds are judged by the one sum over the run.
                if self.kind == Kind::SlowGpu {
                    add(&mut card.lanes[lane].work, &gpu.window[lane], standard);
                }
            }
        }
        if standard.workers.is_server() {
            return;
        }
        let peers = highest(gpus.iter().zip(&self.open).flat_map(|(gpu, open)| {
            LANES
                .into_iter()
                .filter_map(|lane| Some(((gpu.like_group, lane), open[lane].0.pace()?)))
        }));
        for ((gpu, card), open) in gpus.iter().zip(&mut fleet.cards).zip(&mut self.open) {
            for lane in LANES {
                let ((work, streak), evidence) = (&mut open[lane], &mut card.lanes[lane]);
                let peers_pace = peers.get(&(gpu.like_group, lane)).copied();
                let short = work.shortfall(self.kind, evidence.longest_ns, peers_pace, standard);
                if work.count < Mean::LEAST_COUNT as f64 && (work.count == 0.0 || short.is_none()) {
                    continue;
                }
                // One long wait may be chance, and two in a row are not.
                let is_long = std::mem::take(work).held_ns() > LONG_WAIT_NS;
                let episode = if self.kind == Kind::SlowGpu {
                    &mut evidence.slow
                } else {
                    &mut evidence.stalled
                };
                for _ in 0..if is_long { SUSTAINED_WINDOWS / 2 } else { 1 } {
                    run.has_changed |=
                        streak.add(short.map(|it| (-it.share, it)), run.now, episode);
                }
            }
        }
    }
}
