//! The search for the highest rate at which a fleet meets an SLO.

pub(crate) mod binomial;
pub mod page;
mod plan;
mod probe;
mod probe_result;
mod rates;
pub(crate) mod results;

use std::{
    fmt,
    path::Path,
    time::{Duration, Instant},
};

use stress_controller::report::{Summary, Verdict};

use self::{binomial::Decision, plan::Plan, results::SearchResults};
pub use self::{plan::SearchSettings, probe::Probe};
use crate::{Error, files, json, report::REPORT};

pub const JSON: &str = "search.json";
const CHART: &str = "search.svg";

/// Finds the highest rate at which enough requests meet an SLO, and prints as what it found.
///
/// It picks each rate and judges each run. The caller does the running, in real or virtual time,
/// with any policy that records its requests.
///
#[doc = concat!("```\n", include_str!("../examples/search.rs"), "```")]
#[derive(Debug)]
pub struct Search {
    plan: Plan,
    results: SearchResults,
    began: Instant,
}

impl Search {
    /// Checks the settings. An `slo` of zero stands for none, where they give one on tokens.
    pub fn new(slo: Duration, settings: &SearchSettings) -> Result<Self, Error> {
        let plan = Plan::new(slo, settings)?;
        Ok(Self { results: SearchResults::new(&plan), plan, began: Instant::now() })
    }

    /// The run to make next, or `None` once the search has ended.
    pub fn next_probe(&self) -> Option<Probe> {
        let rate = self.next_rate().filter(|_| !self.results.has_ended())?;
        let is_climbing = self.results.lowest_not_passed().is_none() && rate < self.plan.rates.max;
        Some(Probe::new(self.plan, rate, is_climbing && self.plan.is_slow(rate), self.time_left()))
    }

    /// Brief probes count only on the way up.
    fn next_rate(&self) -> Option<f64> {
        let (rates, probes) = (self.plan.rates, self.results.probes.iter());
        match self.results.lowest_not_passed() {
            Some(too_high) => rates.next(self.results.rate, Some(too_high.rate)),
            None => rates.next(probes.map(|probe| probe.rate).reduce(f64::max), None),
        }
    }

    /// In virtual time it is the probes that say how much has passed.
    fn time_left(&self) -> Duration {
        let measured = self.results.probes.iter().map(|it| Duration::from_nanos(it.measured_ns));
        let spent = self.began.elapsed().max(measured.sum());
        self.plan.time_limit.map_or(Duration::MAX, |limit| limit.saturating_sub(spent))
    }

    /// Judges a probe by the summary of its run.
    pub fn record(&mut self, probe: Probe, summary: &Summary) {
        let result = probe.judge(summary);
        if result.outcome == Decision::Pass {
            self.results.rate = Some(result.rate);
            self.results.speed = self.plan.trace.map(|(_, own_rate)| result.rate / own_rate);
        }
        let is_brief = result.brief;
        self.results.probes.push(result);
        let is_unfinished = is_brief || self.next_rate().is_some();
        if !is_unfinished || self.time_left().is_zero() {
            self.results.conclude(is_unfinished);
        }
    }

    /// The highest that has passed, in requests a second.
    pub fn rate(&self) -> Option<f64> {
        self.results.rate
    }

    /// Incomplete until the search has ended. Then a pass, if a rate passed and no probe found a
    /// fault in the fleet. It stays incomplete if the time limit came before any passed.
    pub fn verdict(&self) -> Verdict {
        self.results.verdict
    }
}

impl Search {
    /// The files that [`save`](Self::save) writes.
    pub const FILES: [&str; 3] = [JSON, CHART, REPORT];

    /// The last probe's row of the table, or before the first its heading.
    pub fn table_lines(&self) -> String {
        self.results.table_lines()
    }

    /// Stores the probes so far, with a chart and a report.
    pub fn save(&mut self, folder: &Path, settings: &serde_json::Value) -> Result<(), Error> {
        self.results.settings = settings.clone();
        json::write(&folder.join(JSON), &self.results)?;
        files::replace(&folder.join(CHART), page::latency_chart(&self.results))?;
        files::replace(&folder.join(REPORT), page::render(&self.results))
    }
}

impl fmt::Display for Search {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.results.fmt(f)
    }
}
