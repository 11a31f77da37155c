//! `ecc`: a card has counted uncorrected errors, in the run or before it.

use super::{
    checker::{Checker, Conclusion, News, slot},
    incidents::Incident,
    records::{GpuRecord, Records},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    types::{Capabilities, counting},
};

#[derive(Default)]
pub(super) struct Ecc(Vec<Counter>);

#[derive(Default)]
struct Counter {
    first: Option<u64>,
    /// Whether the latest facts had it, and came after both an earlier reading and some work.
    is_current: bool,
}

impl Checker for Ecc {
    fn kind(&self) -> Kind {
        Kind::Ecc
    }

    fn obstacle(&self, _: &Settings, capabilities: &Capabilities) -> Option<&'static str> {
        (!capabilities.has_lanes).then_some("an inference server does not report ECC errors")
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let counter = slot(&mut self.0, gpu.index());
        let count = facts.get("ecc_uncorrected").and_then(|count| count.trim().parse().ok());
        counter.is_current = count.and(counter.first).is_some() && run.now > run.measured_from;
        let Some(count) = count else { return };
        // The counter starts again when the driver does.
        let first = *counter.first.insert(counter.first.map_or(count, |first| first.min(count)));
        if count > 0 {
            run.incident(run.gpus[gpu.index()].place, Incident::Ecc, run.now, || {
                match count > first {
                    true => {
                        format!("its count of uncorrected ECC errors rose from {first} to {count}")
                    }
                    false => format!(
                        "it has had {} since its driver was loaded",
                        counting(count, "uncorrected ECC error")
                    ),
                }
            });
        }
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        run.incidents.findings(Kind::Ecc, run)
    }

    fn conclude(&self, gpu: &GpuRecord, _: &Records) -> Conclusion {
        let Counter { first, is_current } = self.0[gpu.index];
        let why_not = match first {
            None => "the card does not report its ECC errors",
            Some(_) => "its count of ECC errors could not be read again after its work",
        };
        Conclusion::of(None, is_current, why_not)
    }
}
