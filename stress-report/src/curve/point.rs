//! What one concurrency showed.

use serde::{Deserialize, Serialize};
use stress_controller::{
    findings::Severity,
    report::{Distribution, Summary, Verdict},
};

use crate::{report::findings::describe, stored::timeline::mean};

#[derive(Debug, Serialize, Deserialize)]
pub struct Point {
    pub concurrency: u32,
    pub verdict: Verdict,
    /// The first finding that failed its run.
    pub failure: Option<String>,
    pub requests_per_second: Option<f64>,
    pub input_per_second: Option<f64>,
    pub output_per_second: Option<f64>,
    /// One over the mean TPOT, so the wait for the first token is not in it.
    pub output_per_second_per_user: Option<f64>,
    pub goodput_per_second: Option<f64>,
    /// The share of its requests that met the SLO.
    pub met: Option<f64>,
    pub within_slo: Option<bool>,
    pub latency_ns: Option<Distribution>,
    pub ttft_ns: Option<Distribution>,
    pub tpot_ns: Option<Distribution>,
    pub errors: u64,
    pub short: Option<u64>,
    pub unmeasured: Option<u64>,
}

impl Point {
    pub fn new(concurrency: u32, summary: &Summary, percentile: Option<f64>) -> Self {
        let (tokens, requests) =
            (summary.tokens.clone().unwrap_or_default(), summary.requests.as_ref());
        let met = requests.filter(|it| it.offered > 0).map(|it| it.met as f64 / it.offered as f64);
        let has_passed = summary.verdict == Verdict::Pass;
        let failure = summary.findings.iter().find(|it| it.severity == Severity::Failure);
        Self {
            concurrency,
            verdict: summary.verdict,
            failure: failure.map(|it| format!("{}: {}", it.kind, describe(it))),
            requests_per_second: summary.infer.per_second,
            input_per_second: tokens.input_per_second,
            output_per_second: tokens
                .output_per_second
                .filter(|_| tokens.is_streamed() || tokens.unmeasured > Some(0)),
            output_per_second_per_user: mean(&tokens.tpot_ns)
                .filter(|&ns| ns > 0.0)
                .map(|ns| 1e9 / ns),
            goodput_per_second: requests.and_then(|it| it.goodput_per_second),
            met,
            within_slo: percentile.map(|percent| has_passed && met >= Some(percent / 100.0)),
            latency_ns: summary.infer.e2e_ns.clone(),
            ttft_ns: tokens.ttft_ns,
            tpot_ns: tokens.tpot_ns,
            errors: summary.infer.errors,
            short: tokens.short,
            unmeasured: tokens.unmeasured,
        }
    }

    pub fn throughput(&self, in_tokens: bool) -> Option<f64> {
        if in_tokens { self.output_per_second } else { self.requests_per_second }
    }
}
