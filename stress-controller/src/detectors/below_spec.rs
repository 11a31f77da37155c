//! `below-spec`: a burn-in test's rate is under the floor for that kind of card.

use std::collections::BTreeMap;

use super::{
    burn::TestRecord,
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records, Stage},
    share::Card,
    slow_pairs::{Blame, Pairs},
};
use crate::{
    report::{Rate, Summary, finding::Finding, kind::Kind, next_action::NextAction},
    settings::{Settings, Test},
    types::Capabilities,
};

#[derive(Default)]
pub(super) struct BelowSpec {
    pairs: Pairs,
    blame: Blame,
    /// By make and test: how many cards were judged, and how many fell short.
    counts: BTreeMap<(usize, Test), (u32, u32)>,
}

/// Its rate and its floor, if the first is under the second.
fn shortfall(record: &TestRecord) -> Option<(f64, f64)> {
    record.own_rate().zip(record.floor).filter(|(rate, floor)| rate < floor)
}

fn why_not_judged(test: Test, record: &TestRecord) -> Option<String> {
    let why = match (&record.skipped, record.own_rate(), record.floor) {
        (Some(why), ..) => &format!("was skipped: {why}"),
        (_, None, _) if test.is_link() && record.has_run() => {
            "ran too little while the links were otherwise idle"
        }
        (_, None, _) => "ran too little to give a rate",
        (.., None) => "has no floor for this card",
        _ => return None,
    };
    Some(format!("{} {why}", test.name()))
}

fn rate(test: Test, record: &TestRecord) -> (String, Rate) {
    let round = |figure: f64| (figure * 1e3).round() / 1e3;
    let is_shared = record.own_rate().is_none() && record.has_run();
    let rate = Rate {
        value: record.any_rate().map(round),
        unit: test.unit().0.into(),
        floor: record.floor.filter(|_| !is_shared).map(round),
        skipped: record.skipped.clone(),
    };
    (test.name().into(), rate)
}

impl BelowSpec {
    fn finding(
        &self,
        test: Test,
        record: &TestRecord,
        gpu: &GpuRecord,
        run: &Records,
    ) -> Option<Finding> {
        let (name, unit, floor) = (test.name(), test.unit().0, record.floor?);
        let (rate, whither) = match self.blame.get(&gpu.index).filter(|_| test == Test::Nvlink) {
            Some(by_pairs) => by_pairs.clone()?,
            None => (shortfall(record)?.0, String::new()),
        };
        let message =
            format!("{name} reached {rate:.1} {unit}, under its floor of {floor:.1}{whither}");
        let mut finding = (run.finding(Kind::BelowSpec, Some(gpu.place), message))
            .model(test.model())
            .text("cause", name)
            .text("unit", unit)
            .number("value", rate)
            .number("floor", floor);
        match self.counts.get(&(gpu.make, test)) {
            Some(&(judged @ 2.., short)) if short == judged => {
                finding.message +=
                    &format!("; so did all {judged} like cards, so the floor may not suit them");
                let remedy = "Look for a cause that they share, such as a power limit. If they are sound, give your own floor with --floors.";
                Some(finding.remedy(remedy).action(NextAction::Retest))
            }
            _ => Some(finding),
        }
    }
}

impl Checker for BelowSpec {
    fn kind(&self) -> Kind {
        Kind::BelowSpec
    }

    fn obstacle(&self, settings: &Settings, _: &Capabilities) -> Option<&'static str> {
        (!settings.has_tests()).then_some("it needs a burn-in test, such as --model burn/bf16")
    }

    fn hear(&mut self, news: &News<'_>, _: &mut Records) {
        if let News::Facts(gpu, facts) = news {
            self.pairs.read(gpu.index(), Facts(facts));
        }
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        if !run.has_tests {
            return Vec::new();
        }
        self.blame = self.pairs.blame(run);
        self.counts.clear();
        for gpu in &run.gpus {
            let is_judged = |(_, it): &(_, &TestRecord)| it.own_rate().and(it.floor).is_some();
            for (test, record) in gpu.tests().filter(is_judged) {
                let is_short = match self.blame.get(&gpu.index).filter(|_| test == Test::Nvlink) {
                    Some(by_pairs) => by_pairs.is_some(),
                    None => shortfall(record).is_some(),
                };
                let (judged, short) = self.counts.entry((gpu.make, test)).or_default();
                (*judged, *short) = (*judged + 1, *short + u32::from(is_short));
            }
        }
        for (row, gpu) in run.rows(summary) {
            row.rates = gpu.tests().map(|(test, record)| rate(test, record)).collect();
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if !run.has_tests {
            return Conclusion::NotApplicable;
        }
        // A test that has only just begun gives a poor mean.
        let tests = gpu.tests().filter(|_| run.stage > Stage::Interval);
        let findings: Vec<_> =
            tests.filter_map(|(test, record)| self.finding(test, record, gpu, run)).collect();
        let gaps: Vec<_> = gpu.tests().filter_map(|(test, it)| why_not_judged(test, it)).collect();
        match (findings.is_empty(), gaps.is_empty()) {
            (false, _) => Conclusion::Found(findings),
            (_, false) => Conclusion::NotTested(gaps.join(", ").into()),
            _ => Conclusion::Passed,
        }
    }

    /// A floor is doubted only if all like cards fall short of it.
    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        card.peer_gb_s = self.pairs.0.get(gpu.index).cloned().unwrap_or_default();
    }

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {
        slot(&mut self.pairs.0, gpu.index).clone_from(&card.peer_gb_s);
    }
}
