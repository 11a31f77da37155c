//! `slow-gpu` by the rates of the burn-in tests, against the best like GPUs.

use std::collections::BTreeMap;

use super::{
    checker::{Checker, Conclusion},
    peers::highest,
    records::{GpuRecord, Records, Stage},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Test,
};

/// At their power cap sound cards settle at different clocks, so they may differ by more.
const LEEWAY: f64 = 1.5;

#[derive(Default)]
pub(super) struct SlowBurn(BTreeMap<(usize, Test), f64>);

/// Links are left to their floors, since like cards sit in unlike slots.
fn rates(gpu: &GpuRecord) -> impl Iterator<Item = (Test, f64)> {
    let own = gpu.tests().filter(|(test, _)| !test.is_link());
    own.filter_map(|(test, record)| Some((test, record.own_rate()?)))
}

impl Checker for SlowBurn {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn judges_tests(&self) -> bool {
        true
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let all = run.gpus.iter().flat_map(|gpu| rates(gpu).map(|it| ((gpu.make, it.0), it.1)));
        self.0 = highest(all);
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let compared = rates(gpu)
            .filter_map(|(test, rate)| Some((test, rate, *self.0.get(&(gpu.make, test))?)));
        let worst = compared.max_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
        let Some((test, rate, best)) = worst else {
            return match gpu.has_only_burned() {
                true => Conclusion::NotTested("no like GPU ran the same burn-in tests".into()),
                false => Conclusion::NotApplicable,
            };
        };
        let (ratio, unit) = (best / rate, test.unit().0);
        if ratio <= 1.0 + LEEWAY * run.settings.thresholds.slow || run.stage == Stage::Interval {
            return Conclusion::Passed;
        }
        let message =
            format!("{} reached {rate:.1} {unit}, against {best:.1} on like GPUs", test.name());
        let finding = (run.finding(Kind::SlowGpu, Some(gpu.place), message))
            .model(test.model())
            .text("action", "infer")
            .text("reference", "peers")
            .number("value", rate)
            .number("ratio", ratio);
        Conclusion::Found(vec![finding])
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }
}
