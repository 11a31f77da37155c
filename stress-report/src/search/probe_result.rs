//! What one rate showed.

use serde::{Deserialize, Serialize};
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::{Count, Nanos},
    report::{Distribution, Requests, Summary, Tokens},
};

use super::{
    binomial::Decision::{self, Fail, Pass, Undecided},
    plan::Plan,
};
use crate::report::page::{rate, share, text, time};

/// Shedding more than this share, on GPUs that could not have served it, hides a growing backlog.
const OVERLOAD_SHARE: f64 = 0.02;
const KEPT_FINDINGS: usize = 100;

/// What a probe's intervals showed.
pub struct Course {
    pub backlog_grows: bool,
    /// The most misses that came together.
    pub worst_burst: u64,
    pub ended_early: Option<&'static str>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeResult {
    pub rate: f64,
    pub outcome: Decision,
    pub reason: String,
    /// It was ended before it could be decided, so it is no bound either way.
    #[serde(default)]
    pub brief: bool,
    /// Why this probe may say more of the controller than of the fleet.
    pub controller_bound: Option<String>,
    pub measured_ns: u64,
    pub cap_ns: u64,
    pub requests: Requests,
    pub tokens: Option<Tokens>,
    /// Actions that a server turned away under load, the warm-up's included.
    #[serde(default)]
    pub shed: u64,
    pub findings: Vec<Finding>,
}

impl ProbeResult {
    pub fn judge(rate: f64, plan: &Plan, summary: &Summary, course: Course) -> Self {
        let requests = summary.requests.clone().unwrap_or_default();
        let unmet = summary.findings.iter().find(|finding| {
            finding.kind == Kind::Requirement && finding.severity == Severity::Failure
        });
        let (cap, needed) = (plan.cap(rate), plan.fewest_to_pass());
        let misses = requests.offered - requests.met;
        let is_one_burst = plan.lone_request.is_some()
            && plan.decide(requests.offered, misses.saturating_sub(course.worst_burst)) != Fail;
        let (outcome, reason) = match plan.decide(requests.offered, misses) {
            _ if course.backlog_grows => (Fail, "the backlog grew".into()),
            Fail if is_one_burst => (Undecided, "most of its misses came in one burst".into()),
            Fail if summary.actions.shed > 0 => (
                Fail,
                format!("too many missed, and the server shed {}", Count(summary.actions.shed)),
            ),
            Fail => (Fail, "too many missed".into()),
            _ if requests.dropped > 0 => (Fail, "the backlog overflowed".into()),
            _ if is_overloaded(summary, &requests) => {
                (Fail, "only shedding kept the backlog from growing".into())
            }
            _ if let Some(finding) = unmet => (Fail, finding.message.clone()),
            Pass => (Pass, String::new()),
            Undecided if requests.offered < needed => {
                (Undecided, format!("a pass takes {} requests", Count(needed)))
            }
            Undecided => (Undecided, format!("too close to call (cap {cap:?})")),
        };
        let ended_early = course.ended_early.filter(|_| outcome == Undecided);
        Self {
            rate,
            outcome,
            reason: ended_early.map_or(reason, Into::into),
            brief: ended_early.is_some(),
            controller_bound: controller_bound(plan, summary, &requests),
            measured_ns: summary.measured_ns,
            cap_ns: cap.as_nanos().try_into().unwrap_or(u64::MAX),
            requests,
            tokens: summary.tokens.clone(),
            shed: summary.actions.shed,
            findings: summary.findings.iter().take(KEPT_FINDINGS).cloned().collect(),
        }
    }

    pub const COLUMNS: [&str; 7] = ["rate", "for", "requests", "met", "not served", "p50", "p99"];

    pub fn cells(&self) -> [String; 7] {
        let Requests { offered, met, served, .. } = self.requests;
        let latency = self.requests.latency_ns.as_ref();
        [
            rate(Some(self.rate)),
            time(Some(self.measured_ns as f64)),
            Count(offered).to_string(),
            share(met, offered),
            Count(offered.saturating_sub(served)).to_string(),
            time(latency.and_then(|times| times.p50).map(|ns| ns as f64)),
            time(latency.and_then(|times| times.p99).map(|ns| ns as f64)),
        ]
    }

    pub fn describe(&self) -> String {
        let outcome = match self.outcome {
            Pass => "pass".into(),
            Fail => format!("fail: {}", text(&self.reason)),
            Undecided => format!("undecided: {}", text(&self.reason)),
        };
        let p99 = |times: &Option<Distribution>| time(crate::stored::timeline::p99(times));
        match self.tokens.as_ref().filter(|tokens| tokens.is_streamed()) {
            Some(it) => {
                format!("{outcome} (p99 of TTFT {}, TPOT {})", p99(&it.ttft_ns), p99(&it.tpot_ns))
            }
            None => outcome,
        }
    }
}

fn is_overloaded(summary: &Summary, requests: &Requests) -> bool {
    let served_share = requests.served as f64 / requests.offered as f64;
    served_share < 1.0 - OVERLOAD_SHARE && summary.infer.efficiency > Some(served_share)
}

fn controller_bound(plan: &Plan, summary: &Summary, requests: &Requests) -> Option<String> {
    let finding = summary.findings.iter().find(|finding| finding.kind == Kind::ControllerBound);
    let lateness = || {
        let lag = requests.lag_ns.as_ref()?;
        let tail = [(99.9, lag.p999), (99.0, lag.p99), (90.0, lag.p90), (50.0, lag.p50)];
        let (percentile, ns) = tail.into_iter().find(|&(at, _)| at <= plan.percentile)?;
        let ns = ns.filter(|&ns| u128::from(ns) > plan.slo.as_nanos() / 2)?;
        Some(format!("it took requests up {} late at p{percentile}", Nanos(ns as f64)))
    };
    let round_trip = || {
        let outside_share =
            summary.breakdown.infer.as_ref()?.network_ns? / summary.infer.e2e_ns.as_ref()?.mean;
        (outside_share > 0.5).then(|| {
            format!(
                "Infers spent {:.0}% of their time in it or the network, which a higher --max-infers may hide",
                100.0 * outside_share
            )
        })
    };
    let cause =
        finding.map(|finding| finding.message.clone()).or_else(lateness).or_else(round_trip);
    // A server that turns load away has reached its own limit.
    cause.filter(|_| summary.actions.shed == 0)
}
