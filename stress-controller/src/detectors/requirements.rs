//! The findings about the run itself: `requirement`, and `incomplete` for one that was cut short.

use super::{
    checker::{Checker, Conclusion},
    records::{GpuRecord, Records, Stage},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    types::Nanos,
};

pub(super) struct Requirements;

impl Checker for Requirements {
    fn kind(&self) -> Kind {
        Kind::Requirement
    }

    fn needs_work(&self) -> bool {
        false
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let Some(summary) = summary.filter(|_| run.stage == Stage::End) else { return Vec::new() };
        let breaches = run.settings.requirements.iter().flat_map(|each| each.breaches(summary));
        breaches.map(|finding| run.complete(Kind::Requirement, None, finding)).collect()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.settings.requirements.is_empty() {
            return Conclusion::NotApplicable;
        }
        CutShort.conclude(gpu, run)
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }
}

pub(super) struct CutShort;

impl Checker for CutShort {
    fn kind(&self) -> Kind {
        Kind::Incomplete
    }

    fn needs_work(&self) -> bool {
        false
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let finding = |(reason, summary): (&String, &mut Summary)| {
            let measured = Nanos(summary.measured_ns as f64);
            let message = format!("the run ended after measuring for {measured}: {reason}");
            run.finding(Kind::Incomplete, None, message).count("measured_ns", summary.measured_ns)
        };
        let reason = run.cut_short.as_ref().filter(|_| run.stage == Stage::End);
        reason.zip(summary).map(finding).into_iter().collect()
    }

    fn conclude(&self, _: &GpuRecord, run: &Records) -> Conclusion {
        Conclusion::of(None, run.stage == Stage::End, "the run had not ended")
    }
}
