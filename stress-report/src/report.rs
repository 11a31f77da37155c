//! `report.html`: one page that needs no network and runs no script.

pub mod charts;
pub mod findings;
pub(crate) mod health;
mod heat_map;
mod memory;
pub mod page;
mod tables;

use std::path::{Path, PathBuf};

use maud::{Markup, html};
use stress_controller::{print::Nanos, report::Verdict};

use self::page::{counted, text};
use crate::{
    Error, StoredRun, files, json, search,
    stored::{self, INTERVALS, timeline::Period},
};

pub const REPORT: &str = "report.html";

/// Writes the report of a stored run or search again, and says where.
pub fn rewrite_report(path: &Path) -> Result<PathBuf, Error> {
    let folder = stored::folder_of(path);
    let search = folder.join(search::JSON);
    let html = match search.exists() && !folder.join(INTERVALS).exists() {
        true => search::page::render(&json::read(&search)?),
        false => StoredRun::read(folder)?.report_html(),
    };
    let report = folder.join(REPORT);
    files::replace(&report, html).map(|()| report)
}

impl StoredRun {
    /// Its report: one page that needs no network and runs no script.
    pub fn report_html(&self) -> String {
        let (summary, totals, gpus) = (self.summary(), self.totals(), heat_map::cells(self));
        let findings: Vec<_> = self.findings().collect();
        let details = html! {
            (Nanos(totals.length_ns as f64)) " measured on " (counted(gpus.len(), "GPU"))
            @if let Some(date) = summary.and_then(|it| it.started_at.as_ref()) { ", from " (text(date)) }
            @if let Some(version) = summary.and_then(|it| it.version.as_ref()) { ", by version " (text(version)) }
        };
        let verdict = match summary.filter(|it| it.verdict != Verdict::Incomplete) {
            Some(summary) => summary.headline(),
            None => "INCOMPLETE".into(),
        };
        let heat_map = heat_map::section(self, &totals, &gpus);
        let is_check = self.settings["level"].is_string();
        let body = html! {
            @if self.verdict() == Verdict::Incomplete { (self.caveat()) }
            (findings::list(&findings))
            @if let Some(summary) = summary {
                @for note in summary.notes.iter().take(100) { p.aside { "Note: " (text(note)) } }
                (findings::checks(summary))
            }
            @if let Some(summary) = summary.filter(|_| is_check) { (health::section(summary)) }
            @if !is_check {
                (self.performance(&totals, heat_map))
                @if let Some(summary) = summary { (health::section(summary)) }
            } @else if totals.load.count + totals.infer.count > 0 {
                h2 { "All actions, tests and churn together" }
                (self.performance(&totals, heat_map))
            }
            (page::settings(&self.settings))
        };
        page::document(if is_check { "check" } else { "run" }, &verdict, details, body)
    }

    fn performance(&self, totals: &Period, heat_map: Markup) -> Markup {
        let summary = self.summary();
        html! {
            (tables::key_figures(totals))
            @if let Some(summary) = summary { (memory::section(&summary.memory)) }
            h2 { "Over time" }
            (charts::over_time(&self.timeline, self.slo_ns()))
            div.pair {
                section { h2 { "Profiled, measured and end to end" } (tables::promised_and_delivered(totals)) }
                section { h2 { "Where the time goes" } (tables::where_time_goes(summary)) }
            }
            h2 { "The latency tail" }
            div.pair { (charts::tail(totals, self.slo_ns())) (tables::percentiles(totals)) }
            h2 { "GPUs" }
            (heat_map)
            @if let Some(summary) = summary.filter(|it| it.models.len() > 1) { (tables::models(&summary.models)) }
        }
    }

    fn slo_ns(&self) -> Option<f64> {
        Some(humantime::parse_duration(self.settings["slo"].as_str()?).ok()?.as_nanos() as f64)
    }

    fn caveat(&self) -> Markup {
        let recorded = Nanos(self.timeline.whole.end_ns as f64);
        html! {
            p.caveat {
                "This run was killed, or is still going, so the checks that are made at the end were not. "
                @if self.summary.is_some() {
                    "Findings and the charts over time cover its " (recorded) "; the other figures are from its last saved summary."
                } @else {
                    "It saved no summary, so the figures come from its intervals, and each percentile is the highest of any interval."
                }
            }
        }
    }
}
