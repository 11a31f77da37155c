//! A run GPU by GPU: each card with its findings, and the cards and workers that never came.

use std::collections::{BTreeMap, BTreeSet};

use gpu_health::facts::key;
use stress_controller::{
    findings::{Finding, Kind, NextAction, Severity},
    print::printable,
    report::{GpuStatus, GpuSummary, Summary, Verdict},
};

use crate::hosts;

const NAME_CHARS: usize = 100;

/// One GPU of a run, or one that should have been there.
pub struct Card<'a> {
    /// Its worker's address.
    pub worker: &'a str,
    /// `None` for a worker that listed no GPU.
    pub number: Option<u32>,
    /// What the run shows of it.
    pub status: GpuStatus,
    /// Its own, and then its worker's.
    pub findings: Vec<&'a Finding>,
    /// `None` if it never came, and so has nothing but its findings.
    pub gpu: Option<&'a GpuSummary>,
}

impl<'a> Card<'a> {
    /// In the summary's order, and then those that never came.
    pub fn all(summary: &'a Summary) -> Vec<Self> {
        Self::from_parts(&summary.gpus, &summary.findings)
    }

    /// The findings may be later than the GPUs' statuses, as those of a run that was killed are.
    pub fn from_parts(
        gpus: &'a [GpuSummary],
        findings: impl IntoIterator<Item = &'a Finding>,
    ) -> Vec<Self> {
        let mut by_place = BTreeMap::<_, Vec<&Finding>>::new();
        for finding in findings {
            if let Some(worker) = &finding.worker {
                by_place.entry((worker.as_str(), finding.gpu)).or_default().push(finding);
            }
        }
        let (mut cards, mut listed) = (Vec::new(), BTreeSet::new());
        for gpu in gpus {
            let places @ [(worker, number), _] =
                [(&*gpu.worker, Some(gpu.gpu)), (&*gpu.worker, None)];
            let findings = places.iter().filter_map(|place| by_place.get(place)).flatten();
            let findings = findings.copied().collect();
            cards.push(Self { worker, number, status: gpu.status, findings, gpu: Some(gpu) });
            listed.extend(places);
        }
        let absent = by_place.into_iter().filter(|(place, _)| !listed.contains(place));
        cards.extend(absent.map(|((worker, number), findings)| Self {
            worker,
            number,
            status: GpuStatus::Untested,
            findings,
            gpu: None,
        }));
        for card in &mut cards {
            card.status = card.failures().map(Finding::status).fold(card.status, GpuStatus::max);
        }
        cards
    }

    /// Those of its findings that fail the run.
    pub fn failures(&self) -> impl Iterator<Item = &'a Finding> {
        self.findings.iter().copied().filter(|finding| finding.severity == Severity::Failure)
    }

    /// It failed, or is not there.
    pub fn is_bad(&self) -> bool {
        let is_missing = |it: &&Finding| matches!(it.kind, Kind::MissingGpu | Kind::MissingWorker);
        self.status == GpuStatus::Fail || self.findings.iter().any(is_missing)
    }

    /// All that was found is about its node or a port, so the card itself may be sound.
    pub fn is_only_in_bad_node(&self) -> bool {
        !self.findings.is_empty() && self.findings.iter().all(|finding| finding.is_of_node())
    }

    /// Such as `gpu17 port mlx5_3`, for the findings of such a card.
    pub(crate) fn node_name(&self) -> String {
        let ports = BTreeSet::from_iter(self.findings.iter().filter_map(|it| it.port.as_deref()));
        let ports = ports.into_iter().map(|port| format!(" port {}", printable(port, NAME_CHARS)));
        printable(self.worker, NAME_CHARS) + &String::from_iter(ports)
    }

    /// One of its facts, as text.
    pub fn fact(&self, key: &str) -> Option<&'a str> {
        Some(self.gpu?.facts.get(key)?)
    }

    /// The gravest of its findings' actions.
    pub fn action(&self) -> Option<NextAction> {
        self.findings.iter().filter_map(|finding| finding.action).max()
    }

    /// When the run that last tested it began.
    pub fn tested_at(&self, summary: &'a Summary) -> Option<&'a str> {
        self.gpu.and_then(|gpu| gpu.tested_at.as_deref()).or(summary.started_at.as_deref())
    }

    /// Sorts the gravest first.
    pub(crate) fn gravity(&self) -> impl Ord + use<> {
        std::cmp::Reverse((self.is_bad(), self.action(), self.status))
    }

    /// The name of its machine.
    pub fn host(&self) -> &'a str {
        hosts::name(self.worker, self.fact(key::HOST))
    }

    /// Such as `gpu03:12345 GPU 1`.
    pub fn place(&self) -> String {
        let gpu = self.number.map(|number| format!(" GPU {number}")).unwrap_or_default();
        printable(self.worker, NAME_CHARS) + &gpu
    }

    /// Its place, serial and bus address.
    pub fn name(&self) -> String {
        self.place() + &self.gpu.map(GpuSummary::card_label).unwrap_or_default()
    }
}

/// Whether the run ended early, so that a GPU with no finding has not passed.
pub fn is_cut_short(summary: &Summary) -> bool {
    summary.verdict == Verdict::Incomplete || summary.findings.iter().any(says_cut_short)
}

/// The other `incomplete` findings are about a check that could not be made.
pub(crate) fn says_cut_short(finding: &Finding) -> bool {
    finding.kind == Kind::Incomplete && !finding.evidence.contains_key("check")
}

/// Each kind once.
pub(crate) fn kinds<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> String {
    let kinds = BTreeSet::from_iter(findings.into_iter().map(|finding| finding.kind));
    Vec::from_iter(kinds.iter().map(Kind::to_string)).join(", ")
}
