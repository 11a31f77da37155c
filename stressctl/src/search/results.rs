//! A search's outcome, as `search.json` holds it and as the terminal shows it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::Nanos,
    report::Verdict,
};

use super::{
    flags::Plan,
    probe::{Outcome, Probe, table_line},
};
use crate::{
    exit::Status,
    output::FORMAT,
    report::{
        findings::describe,
        page::{rate, text},
    },
};

pub const SEARCH: &str = "search.json";
pub const CHART: &str = "search.svg";

/// What kept the rate from being higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Fleet,
    Controller,
    MaxRate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    format: u32,
    pub verdict: Verdict,
    /// The highest that passed.
    pub rate: Option<f64>,
    /// `None` until the search has ended.
    limit: Option<Limit>,
    pub slo_ns: u64,
    pub percentile: f64,
    pub settings: Value,
    pub probes: Vec<Probe>,
}

impl Results {
    pub fn new(settings: Value, plan: &Plan) -> Self {
        Self {
            format: FORMAT,
            verdict: Verdict::Incomplete,
            rate: None,
            limit: None,
            slo_ns: plan.slo.as_nanos().try_into().unwrap_or(u64::MAX),
            percentile: plan.percentile,
            settings,
            probes: Vec::new(),
        }
    }

    pub fn add(&mut self, probe: Probe) {
        if probe.outcome == Outcome::Pass {
            self.rate = Some(probe.rate);
        }
        self.probes.push(probe);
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

    pub fn status(&self) -> Status {
        if self.verdict == Verdict::Pass { Status::Passed } else { Status::Failed }
    }

    fn lowest_not_passed(&self) -> Option<&Probe> {
        let not_passed = self.probes.iter().filter(|probe| probe.outcome != Outcome::Pass);
        not_passed.min_by(|a, b| a.rate.total_cmp(&b.rate))
    }

    /// The first finding of each kind in each place, less those that too high a rate causes.
    pub fn faults(&self) -> Vec<&Finding> {
        let mut first = BTreeMap::new();
        for probe in &self.probes {
            for finding in &probe.findings {
                let is_of_the_rate = match finding.kind {
                    Kind::ControllerBound | Kind::Requirement => true,
                    Kind::NoProgress => finding.worker.is_none(),
                    _ => false,
                };
                if !is_of_the_rate {
                    let key = (
                        finding.severity == Severity::Warning,
                        finding.kind,
                        &finding.worker,
                        finding.gpu,
                    );
                    first.entry(key).or_insert(finding);
                }
            }
        }
        first.into_values().collect()
    }

    fn goal(&self) -> String {
        format!("{}% of requests within {}", self.percentile, Nanos(self.slo_ns as f64))
    }

    pub fn table_header(&self) -> String {
        format!(
            "looking for the highest rate with {}\n{}",
            self.goal(),
            table_line(Probe::COLUMNS, "outcome")
        )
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

impl fmt::Display for Results {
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
