//! `missing-gpu`: a worker lists fewer GPUs than it did, than was expected, or than its peers, or
//! says that one has dropped out.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    incidents::{Incident, Place},
    lost_card::Cards,
    records::{GpuRecord, Records},
    share::Host,
};
use crate::report::{
    Summary,
    finding::{Finding, Severity},
    kind::Kind,
};

/// More than any machine has, and few enough to name one by one.
const MAX_NAMED: usize = 4096;

#[derive(Default)]
pub(super) struct MissingGpu {
    /// By worker: the longest list of GPUs that it has given, in order.
    listed: Vec<Vec<u32>>,
    /// By worker: whether its peers show that it has all its GPUs.
    is_vouched_for: Vec<bool>,
    cards: Cards,
}

/// The first `count` numbers that are not listed.
fn absent(listed: &[u32], count: usize) -> impl Iterator<Item = u32> {
    (0..).filter(|number| listed.binary_search(number).is_err()).take(count.min(MAX_NAMED))
}

impl Checker for MissingGpu {
    fn kind(&self) -> Kind {
        Kind::MissingGpu
    }

    fn needs_work(&self) -> bool {
        false
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        if let News::Facts(gpu, facts) = news {
            self.cards.read(*gpu, Facts(facts), run);
        }
        let &News::Listed { worker, gpus } = news else { return };
        let known = slot(&mut self.listed, worker as usize);
        let expected = run.settings.expected_gpus(worker).unwrap_or(0) as usize;
        let mut report = |number, sample: &dyn Fn() -> String| {
            run.incident(Place { worker, gpu: Some(number) }, Incident::MissingGpu, run.now, sample)
        };
        for &number in known.iter().filter(|number| gpus.binary_search(number).is_err()) {
            report(number, &|| "the worker listed this GPU earlier, and no longer does".into());
        }
        for number in absent(gpus, expected.saturating_sub(gpus.len())) {
            report(number, &|| {
                format!("the worker lists {} of the {expected} GPUs expected", gpus.len())
            });
        }
        if gpus.len() >= known.len() {
            *known = gpus.into();
        }
    }

    /// Fleets mix machines of 8, 4 and 2, so a count is odd only if few share it or none is built so.
    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let mut findings = run.incidents.findings(Kind::MissingGpu, run);
        self.cards.name(&mut findings, run, summary);
        let makes: BTreeMap<_, _> =
            run.gpus.iter().map(|gpu| (gpu.place.worker, gpu.make)).collect();
        let mut workers_with = BTreeMap::<usize, BTreeMap<usize, usize>>::new();
        for (&worker, &make) in &makes {
            let count = self.listed[worker as usize].len();
            *workers_with.entry(make).or_default().entry(count).or_default() += 1;
        }
        self.is_vouched_for = vec![false; run.workers.len()];
        for (&worker, make) in makes.iter().filter(|_| run.capabilities.has_lanes) {
            let (listed, counts) = (&self.listed[worker as usize], &workers_with[make]);
            let (count, larger) = (listed.len(), counts.range(listed.len() + 1..));
            let usual = larger.max_by_key(|&(&gpus, workers)| (workers, Reverse(gpus)));
            let is_odd = |(_, workers): &(_, &usize)| {
                **workers >= counts[&count] || !count.is_power_of_two()
            };
            let odd = usual.filter(is_odd).filter(|_| run.settings.expected_gpus(worker).is_none());
            self.is_vouched_for[worker as usize] =
                odd.is_some() || (usual.is_none() && counts.values().sum::<usize>() > 1);
            let Some((&usual, _)) = odd else { continue };
            findings.extend(absent(listed, usual - count).map(|number| {
                let message =
                    format!("the worker lists {count} GPUs, and others like it have {usual}");
                let place = Some(Place { worker, gpu: Some(number) });
                let mut finding =
                    run.finding(Kind::MissingGpu, place, message).text("cause", "peers");
                finding.severity = run.settings.severity_or(Kind::MissingGpu, Severity::Warning);
                finding.remedy +=
                    " If it is meant to have fewer, give the counts with --expect-gpus.";
                finding
            }));
        }
        findings
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let is_expected = run.settings.expected_gpus(gpu.place.worker).is_some();
        if !run.capabilities.has_lanes && !is_expected {
            return Conclusion::NotApplicable;
        }
        let is_known = is_expected || self.is_vouched_for[gpu.place.worker as usize];
        Conclusion::of(
            None,
            is_known,
            "nothing says how many GPUs there should be: add --expect-gpus",
        )
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn settled(&self, run: &Records) -> Vec<Finding> {
        let mut findings = run.incidents.findings(Kind::MissingGpu, run);
        self.cards.name(&mut findings, run, None);
        findings
    }

    fn save_worker(&self, worker: u32, host: &mut Host) {
        host.listed_gpus = self.listed.get(worker as usize).cloned().unwrap_or_default();
    }

    fn restore_worker(&mut self, worker: u32, host: &Host) {
        slot(&mut self.listed, worker as usize).clone_from(&host.listed_gpus);
    }
}
