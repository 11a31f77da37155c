//! A search's outcome, as `search.json` holds it and as the terminal shows it.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::{Count, Nanos},
    report::Verdict,
};

use super::{binomial::Decision, plan::Plan, probe_result::ProbeResult, rates::rounded};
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
    Time,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SearchResults {
    pub verdict: Verdict,
    /// The highest that passed.
    pub rate: Option<f64>,
    /// That rate over a trace's own.
    pub speed: Option<f64>,
    /// `None` until the search has ended.
    limit: Option<Limit>,
    pub slo_ns: Option<u64>,
    pub slo_ttft_ns: Option<u64>,
    pub slo_tpot_ns: Option<u64>,
    pub percentile: f64,
    pub requests_to_pass: Option<u64>,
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
            speed: None,
            limit: None,
            slo_ns,
            slo_ttft_ns,
            slo_tpot_ns,
            percentile: plan.percentile,
            requests_to_pass: Some(plan.fewest_to_pass()),
            settings: Value::Null,
            probes: Vec::new(),
        }
    }

    pub fn conclude(&mut self, is_out_of_time: bool) {
        self.limit = Some(match self.lowest_not_passed() {
            _ if is_out_of_time => Limit::Time,
            None => Limit::MaxRate,
            Some(probe) if probe.controller_bound.is_some() => Limit::Controller,
            Some(_) => Limit::Fleet,
        });
        let has_failure = self.faults().iter().any(|finding| finding.severity == Severity::Failure);
        self.verdict = match self.rate {
            _ if has_failure => Verdict::Fail,
            Some(_) => Verdict::Pass,
            None if is_out_of_time => Verdict::Incomplete,
            None => Verdict::Fail,
        };
    }

    pub fn has_ended(&self) -> bool {
        self.limit.is_some()
    }

    pub fn lowest_not_passed(&self) -> Option<&ProbeResult> {
        let not_passed = self.probes.iter().filter(|it| it.outcome != Decision::Pass && !it.brief);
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
        let found =
            self.probes.iter().flat_map(|it| it.findings.iter().map(move |found| (it, found)));
        for (probe, finding) in found {
            // A queue that grows makes each first token later than the last.
            let is_queueing = probe.tokens.is_some() && probe.outcome != Decision::Pass;
            let is_of_the_rate = matches!(finding.kind, Kind::ControllerBound | Kind::Requirement)
                || (finding.kind == Kind::NoProgress && finding.worker.is_none())
                || (finding.kind == Kind::Drift && is_queueing)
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
        let speed = self.speed.map(|speed| format!(" (--speed {})", rounded(speed)));
        let (goal, found) = (self.goal(), rate(self.rate) + &speed.unwrap_or_default());
        let lowest = rate(self.lowest_not_passed().map(|probe| probe.rate));
        match (self.rate, self.limit) {
            (None, None) => "the search was cut short before any rate passed".into(),
            (Some(_), None) => {
                format!("the search was cut short; so far {found} passed, with {goal}")
            }
            (None, Some(Limit::Time)) => {
                format!(
                    "the time limit came before any rate was shown to keep {goal}{}",
                    self.bounds()
                )
            }
            (Some(_), Some(Limit::Time)) => {
                format!("{found} keeps {goal}, and then the time limit came{}", self.bounds())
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

    /// What else is known of a search that ran out of time, and what would finish it.
    fn bounds(&self) -> String {
        let too_high = self.lowest_not_passed().map(|probe| probe.rate);
        let is_promising = |it: &&ProbeResult| {
            (1..=it.requests.met).contains(&it.requests.offered)
                && Some(it.rate) > self.rate
                && too_high.is_none_or(|rate| it.rate < rate)
        };
        let promising =
            self.probes.iter().filter(is_promising).max_by(|a, b| a.rate.total_cmp(&b.rate));
        let promising = promising.map(|it| {
            let requests = counted(it.requests.offered as usize, "request");
            format!("; {} had no miss in {requests}", rate(Some(it.rate)))
        });
        let too_high = too_high.map(|it| format!("; {} did not pass", rate(Some(it))));
        let advice = self.requests_to_pass.map(|count| {
            format!(
                ". A pass takes {} requests: raise --time-limit, or lower --percentile",
                Count(count)
            )
        });
        [promising, too_high, advice].into_iter().flatten().collect()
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
