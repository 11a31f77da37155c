//! A run's results, borrowed: a copy of a large fleet's summary takes tens of megabytes.

use serde_json::Value;
use stress_controller::{
    findings::Finding,
    report::{Fleet, Summary, Verdict},
};

use super::timeline::{Period, Timeline};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub settings: &'a Value,
    pub fleet: &'a Fleet,
    pub summary: Option<&'a Summary>,
    pub timeline: &'a Timeline,
}

impl<'a> View<'a> {
    pub fn verdict(self) -> Verdict {
        self.summary.map_or(Verdict::Incomplete, |summary| summary.verdict)
    }

    pub fn is_check(self) -> bool {
        self.settings["level"].is_string()
    }

    /// Whether two GPUs may have been given different work.
    pub fn has_mixed_work(self) -> bool {
        (self.totals().requests.is_some() && self.settings["batch"].as_u64() > Some(1))
            || self.settings["model"].as_array().is_some_and(|all| all.len() > 1)
    }

    /// The summary's figures, or else the intervals'.
    pub fn totals(self) -> Period {
        let mut totals = self.timeline.whole.clone();
        if let Some(summary) = self.summary {
            (totals.length_ns, totals.requests) = (summary.measured_ns, summary.requests.clone());
            (totals.load, totals.infer) = (summary.load.clone(), summary.infer.clone());
            totals.tokens.clone_from(&summary.tokens);
        }
        totals
    }

    pub fn findings(self) -> impl Iterator<Item = &'a Finding> {
        self.summary.into_iter().flat_map(|summary| &summary.findings).chain(self.later_findings())
    }

    /// Those that came after a killed run's last summary. A final summary has the last word, since
    /// it can explain earlier findings away.
    pub fn later_findings(self) -> impl Iterator<Item = &'a Finding> {
        let saved_ns = self.summary.map_or(0, |summary| summary.measured_ns);
        let all =
            self.timeline.findings.iter().filter(move |_| self.verdict() == Verdict::Incomplete);
        all.filter(move |(end_ns, _)| *end_ns > saved_ns).map(|(_, finding)| finding)
    }
}
