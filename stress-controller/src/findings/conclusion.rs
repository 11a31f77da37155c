//! Gathers every detector's findings into a summary's `findings`, `checks` and GPU statuses.

use std::{cmp::Reverse, collections::HashMap};

use super::{Check, Finding, Judge, Kind, Place, Severity, clocks, timings};
use crate::{
    builder::Settings,
    print::{Count, Nanos},
    report::{GpuStatus, Summary},
};

/// What it takes to word a finding.
pub(crate) struct Names<'a> {
    pub workers: Vec<&'a str>,
    pub settings: &'a Settings,
}

impl Names<'_> {
    pub(super) fn finding(&self, kind: Kind, place: Option<Place>, message: String) -> Finding {
        Finding {
            kind,
            severity: self.settings.severity(kind),
            worker: place.map(|place| self.workers[place.worker as usize].into()),
            gpu: place.and_then(|place| place.gpu),
            model: None,
            evidence: Default::default(),
            message,
            remedy: kind.remedy().into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RunFacts<'a> {
    pub is_over: bool,
    pub cut_short: Option<&'a str>,
}

impl Judge {
    /// What can be said while the run goes on.
    pub fn live_findings(&self, names: &Names<'_>) -> Vec<Finding> {
        self.detect(names, false).findings
    }

    fn detect(&self, names: &Names<'_>, whole_run: bool) -> timings::Timings {
        let mut detected = timings::conclude(&self.gpus, &self.thresholds, names, whole_run);
        let findings = &mut detected.findings;
        findings.extend(self.incidents.findings(names));
        findings.extend(self.gpus.iter().filter_map(|watch| clocks::finding(watch, names)));
        findings
            .extend(self.verifier.iter().flat_map(|verifier| verifier.findings(&self.gpus, names)));
        findings.extend(self.bottleneck.finding(names, whole_run));
        sort(findings);
        detected
    }

    pub fn conclude(&self, summary: &mut Summary, names: &Names<'_>, facts: RunFacts<'_>) {
        #[allow(unused_mut)]
        let mut detected = self.detect(names, true);
        #[cfg(feature = "http")]
        self.servers.conclude(&self.thresholds, names, summary, &mut detected);
        let timings::Timings { mut findings, mut tested, explained } = detected;
        let settings = names.settings;
        if facts.is_over {
            findings.extend(self.lack_of_progress(summary, names));
            findings.extend(
                settings
                    .requirements
                    .iter()
                    .flat_map(|requirement| requirement.findings(summary, names)),
            );
            // Whoever asks for outputs to be verified reads a pass as saying that they were.
            let has_no_checks = summary.gpus.iter().all(|gpu| gpu.outputs_checked == Some(0));
            if has_no_checks && summary.infer.count > 0 && facts.cut_short.is_none() {
                let message = "outputs were to be verified, and no two could be compared";
                let mut finding = names.finding(Kind::Incomplete, None, message.into());
                finding.remedy = "Measure for longer, or raise the budget for verifying.".into();
                findings.push(finding.text("cause", "nothing-verified"));
            }
            findings.extend(facts.cut_short.map(|reason| {
                let message = format!(
                    "the run ended after measuring for {}: {reason}",
                    Nanos(summary.measured_ns as f64)
                );
                names
                    .finding(Kind::Incomplete, None, message)
                    .count("measured_ns", summary.measured_ns)
            }));
        }
        sort(&mut findings);

        let has_worked = self.gpus.iter().any(|watch| watch.successes + watch.failures > 0);
        let conditions = [
            (Kind::MissingWorker, !self.gpus.is_empty()),
            (Kind::MissingGpu, !self.gpus.is_empty() && settings.expect_gpus.is_some()),
            (Kind::Disconnect, !self.gpus.is_empty()),
            (Kind::Protocol, has_worked),
            (Kind::ActionErrors, has_worked),
            (Kind::Timeout, has_worked),
            (Kind::NoProgress, facts.is_over),
            (Kind::Incomplete, facts.is_over),
            (Kind::Requirement, facts.is_over && !settings.requirements.is_empty()),
            (Kind::CorruptOutput, summary.gpus.iter().any(|gpu| gpu.outputs_checked > Some(0))),
            (Kind::Ecc, self.gpus.iter().any(|watch| watch.first_ecc_count.is_some())),
            (Kind::Throttled, self.gpus.iter().any(|watch| watch.clock.is_tested())),
            (
                Kind::CapacityShrink,
                summary.load.count > 0 && summary.evict.count > 0 && !settings.is_for_servers,
            ),
            (Kind::ControllerBound, self.bottleneck.is_tested()),
        ];
        tested.extend(
            conditions.into_iter().filter_map(|(kind, is_tested)| is_tested.then_some(kind)),
        );
        summary.checks = Kind::ALL.iter().map(|&kind| (kind, Check::NotTested)).collect();
        summary.checks.extend(tested.into_iter().map(|kind| (kind, Check::Passed)));
        summary.checks.extend(
            findings
                .iter()
                .map(|finding| finding.kind)
                .chain(explained)
                .map(|kind| (kind, Check::Found)),
        );

        mark_gpus(summary, &findings);
        summary.findings = findings;
    }

    fn lack_of_progress(&self, summary: &Summary, names: &Names<'_>) -> Vec<Finding> {
        let stuck = self.gpus.iter().filter(|watch| watch.successes == 0 && watch.failures > 0);
        let mut findings: Vec<_> = stuck
            .filter(|watch| {
                !self.incidents.lost_connection(watch.place.worker)
                    || names.settings.severity(Kind::Disconnect)
                        < names.settings.severity(Kind::NoProgress)
            })
            .map(|watch| {
                let message = format!(
                    "it completed none of its {} loads and Infers after the warm-up",
                    Count(watch.failures)
                );
                names
                    .finding(Kind::NoProgress, Some(watch.place), message)
                    .count("count", watch.failures)
            })
            .collect();
        // A run in which nothing succeeded never passes, whatever is allowed.
        let has_failure = findings.iter().any(|finding| finding.severity == Severity::Failure);
        if summary.load.count + summary.infer.count == 0 && !has_failure {
            let finding = names.finding(
                Kind::NoProgress,
                None,
                "no load or Infer succeeded in the measured period".into(),
            );
            findings.push(Finding { severity: Severity::Failure, ..finding });
        }
        findings
    }
}

fn sort(findings: &mut [Finding]) {
    findings.sort_by_key(|finding| (Reverse(finding.severity), finding.kind));
}

fn mark_gpus(summary: &mut Summary, findings: &[Finding]) {
    let mut worst = HashMap::new();
    for finding in findings {
        let status = if finding.severity == Severity::Failure {
            GpuStatus::Fail
        } else {
            GpuStatus::Warning
        };
        let entry = worst.entry((finding.worker.as_deref(), finding.gpu)).or_insert(status);
        *entry = status.max(*entry);
    }
    for gpu in &mut summary.gpus {
        let found = [Some(gpu.gpu), None]
            .map(|number| worst.get(&(Some(gpu.worker.as_str()), number)).copied());
        gpu.status = found.into_iter().flatten().fold(gpu.status, GpuStatus::max);
    }
}
