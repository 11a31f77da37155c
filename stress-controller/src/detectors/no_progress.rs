//! `no-progress`: a lane stood still while work waited, or its actions did nothing but fail.

use std::time::Duration;

use clockwork_proto::ActionKind;

use super::{
    checker::{Checker, Conclusion},
    incidents::Incident,
    records::{GpuRecord, Records, Stage},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    types::{GpuId, LANES, Time, counting, lane_name},
};

pub(super) const STALL_REMEDY: &str =
    "Check whether the worker, its host or the network froze at that time.";

#[derive(Clone, Copy, Debug)]
pub(super) struct Failing {
    since: Time,
    count: u64,
}

impl GpuRecord {
    /// The first success of that kind since a failure.
    pub fn recovered(&mut self, kind: ActionKind) {
        self.failing.remove(&kind);
    }
}

impl Records {
    /// An action that had waited `since` failed after the warm-up. One alone may be chance.
    pub fn failed(&mut self, gpu: GpuId, kind: ActionKind, since: Time, now: Time) {
        let gpu = &mut self.gpus[gpu.index()];
        let failing = gpu.failing.entry(kind).or_insert(Failing { since, count: 0 });
        failing.count += 1;
        let (place, lasted) = (gpu.place, now - failing.since);
        let patience =
            self.settings.thresholds.stall + Duration::from_nanos(gpu.lanes[kind].longest_ns);
        if failing.count >= 2 && lasted >= patience {
            let sample = || format!("no {} succeeded for {lasted:.1?}", kind.name());
            self.incident(place, Incident::Dead, now, sample);
        }
    }
}

pub(super) struct NoProgress;

impl Checker for NoProgress {
    fn kind(&self) -> Kind {
        Kind::NoProgress
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        run.incidents.findings(Kind::NoProgress, run)
    }

    /// However short the run, a lane that was tried must have succeeded once.
    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let dead = LANES.into_iter().filter(|&lane| gpu.lanes[lane].successes == 0);
        let findings = dead.filter(|_| run.stage == Stage::End).filter_map(|lane| {
            let count = gpu.failing.get(&lane)?.count;
            let tried = counting(count, lane_name(lane));
            let message = format!("it completed none of its {tried} after the warm-up");
            Some(run.finding(Kind::NoProgress, Some(gpu.place), message).count("count", count))
        });
        Conclusion::of(findings, true, "")
    }
}
