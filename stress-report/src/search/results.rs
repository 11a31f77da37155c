//! A search's outcome, as `search.json` holds it and as the terminal shows it.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::Nanos,
    report::Verdict,
};

use super::{binomial::Decision, plan::Plan, probe_result::ProbeResult};
use crate::report::{
    findings::describe,
    page::{counted, rate, text},
};

/// What kept the rate from being higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Fleet,
    Controller,
    MaxRate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SearchResults {
    pub verdict: Verdict,
    /// The highest that passed.
    pub rate: Option<f64>,
    /// `None` until the search has ended.
    limit: Option<Limit>,
    pub slo_ns: Option<u64>,
    pub slo_ttft_ns: Option<u64>,
    pub slo_tpot_ns: Option<u64>,
    pub percentile: f64,
    pub settings: Value,
    pub probes: Vec<ProbeResult>,
}

impl SearchResults {
    pub fn new(plan: &Plan) -> Self {
        let [slo_ns, slo_ttft_ns, slo_tpot_ns] = [plan.whole, plan.ttft, plan.tpot]
            .map(|slo| Some(slo?.as_nanos().try_into().unwrap_or(u64::MAX)));
        Self {
            verdict: Verdict::Incomplete,
            rate: None,
            limit: None,
            slo_ns,
            slo_ttft_ns,
            slo_tpot_ns,
            percentile: plan.percentile,
            settings: Value::Null,
            probes: Vec::new(),
        }
    }

    pub fn conclude(&mut self) {
        self.limit = Some(match self.lowest_not_passed() {
            None => Limit::MaxRate,
            Some(probe) if probe.controller_bound.is_some() => Limit::Controller,
            Some(_) => Limit::Fleet,
        });
        let has_failure = self.faults().iter().any(|finding| finding.severity == Severity::Failure);
        self.verdict =
            if self.rate.is_none() || has_failure { Verdict::Fail } else { Verdict::Pass };
    }

    pub fn lowest_not_passed(&self) -> Option<&ProbeResult> {
        let not_passed = self.probes.iter().filter(|probe| probe.outcome != Decision::Pass);
        not_passed.min_by(|a, b| a.rate.total_cmp(&b.rate))
    }

    /// The first finding of each kind in each place, less those that a rate causes: one that is too
    /// high, or too low for a check that another probe could make.
    pub fn faults(&self) -> Vec<&Finding> {
        let is_made_elsewhere = |check| {
            let lacks_it = |finding: &Finding| finding.evidence.get("check") == Some(check);
            let mut served = self.probes.iter().filter(|probe| probe.requests.served > 0);
            served.any(|probe| !probe.findings.iter().any(lacks_it))
        };
        let mut first = BTreeMap::new();
        for finding in self.probes.iter().flat_map(|probe| &probe.findings) {
            let is_of_the_rate = matches!(finding.kind, Kind::ControllerBound | Kind::Requirement)
                || (finding.kind == Kind::NoProgress && finding.worker.is_none())
                || finding.evidence.get("check").is_some_and(is_made_elsewhere);
            if !is_of_the_rate {
                let key = (Reverse(finding.severity), finding.kind, &finding.worker, finding.gpu);
                first.entry(key).or_insert(finding);
            }
        }
        first.into_values().collect()
    }

    /// The verdict, and what qualifies a pass.
    pub fn banner(&self) -> String {
        match (self.verdict, self.faults().len()) {
            (Verdict::Pass, 0) => "PASS".into(),
            (Verdict::Pass, warnings) => format!("PASS, with {}", counted(warnings, "warning")),
            (Verdict::Fail, _) => "FAIL".into(),
            _ => "INCOMPLETE".into(),
        }
    }

    fn goal(&self) -> String {
        let slos =
            [("", self.slo_ns), ("a TTFT of ", self.slo_ttft_ns), ("a TPOT of ", self.slo_tpot_ns)];
        let words =
            slos.iter().filter_map(|(of, ns)| Some(format!("{of}{}", Nanos((*ns)? as f64))));
        format!("{}% of requests within {}", self.percentile, Vec::from_iter(words).join(" and "))
    }

    pub fn table_lines(&self) -> String {
        let padded = |cells: [String; 7]| cells.map(|cell| format!("{cell:>10} ")).concat();
        let Some(last) = self.probes.last() else {
            let columns = padded(ProbeResult::COLUMNS.map(String::from));
            return format!("looking for the highest rate with {}\n{columns} outcome", self.goal());
        };
        format!("{} {}", padded(last.cells()), last.describe())
    }

    pub fn headline(&self) -> String {
        let (goal, found) = (self.goal(), rate(self.rate));
        let lowest = rate(self.lowest_not_passed().map(|probe| probe.rate));
        match (self.rate, self.limit) {
            (None, None) => "the search was cut short before any rate passed".into(),
            (Some(_), None) => {
                format!("the search was cut short; so far {found} passed, with {goal}")
            }
            (None, Some(_)) => {
                format!("no rate passes: none down to {lowest} was shown to keep {goal}")
            }
            (Some(_), Some(Limit::MaxRate)) => {
                format!("{found} keeps {goal}, and no higher rate was tried (--max-rate)")
            }
            (Some(_), Some(_)) => {
                format!("{found} is the highest rate shown to keep {goal}; {lowest} did not pass")
            }
        }
    }

    pub fn caveat(&self) -> Option<String> {
        let probe = self.lowest_not_passed().filter(|_| self.limit == Some(Limit::Controller))?;
        Some(format!(
            "the controller was the limit, so the fleet may take more: at {}, {}",
            rate(Some(probe.rate)),
            text(probe.controller_bound.as_ref()?)
        ))
    }
}

impl fmt::Display for SearchResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for alike in self.faults().chunk_by(|a, b| a.kind == b.kind) {
            let severity =
                if alike[0].severity == Severity::Failure { "FAILURE" } else { "warning" };
            write!(f, "{severity} {}: {}", alike[0].kind, describe(alike[0]))?;
            match alike.len() - 1 {
                0 => writeln!(f)?,
                others => writeln!(f, " (and {others} more like it)")?,
            }
        }
        write!(f, "{}", self.headline())?;
        self.caveat().map_or(Ok(()), |caveat| write!(f, "\n{caveat}"))
    }
}
