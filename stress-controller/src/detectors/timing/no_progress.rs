//! `no-progress`: however short the run, a lane that was tried must have succeeded once. Stalls and
//! long runs of failures are incidents.

use gpu_health::{Conclusion, Finding, Kind, Stage};

use crate::{
    detectors::{
        checker::Checker,
        records::{GpuRecord, Records},
    },
    types::{LANES, counting, lane_name},
};

pub(super) struct NoProgress;

impl Checker for NoProgress {
    fn kind(&self) -> Kind {
        Kind::NoProgress
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let dead = LANES.into_iter().filter(|&lane| run.card(gpu).lanes[lane].successes == 0);
        let findings = dead.filter(|_| run.stage == Stage::End).filter_map(|lane| {
            let &(_, count) = gpu.failing.get(&lane)?;
            let tried = counting(count, lane_name(lane));
            let message = format!("it completed none of its {tried} after the warm-up");
            Some(Finding::new(message).count("count", count))
        });
        Conclusion::found_or(findings, Conclusion::Passed)
    }
}
