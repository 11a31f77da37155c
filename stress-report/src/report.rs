//! `report.html`: one page that needs no network and runs no script.

pub(crate) mod card_pages;
pub mod charts;
pub mod findings;
mod fleet;
pub(crate) mod health;
mod heat_map;
mod memory;
pub mod page;
mod sensors;
mod tables;
mod tokens;
mod trial;

use std::path::{Path, PathBuf};

use maud::{Markup, html};
use stress_controller::{
    print::{Nanos, printable},
    report::Verdict,
};

use self::page::{counted, text};
use crate::{
    Curve, Error, StoredRun, curve, files,
    folder::{Contents, StoredTrial},
    hosts, json, search,
    stored::{self, View, timeline::Period},
};

pub const REPORT: &str = "report.html";
const HOSTS_CHARS: usize = 20_000;

/// Writes the report of a stored run or search again, or those of a trial, and says where.
pub fn rewrite_report(path: &Path) -> Result<PathBuf, Error> {
    let folder = stored::folder_of(path);
    rewrite(folder).map(|_| folder.join(REPORT))
}

/// Gives the verdict.
fn rewrite(folder: &Path) -> Result<String, Error> {
    let (html, verdict) = match Contents::of(folder) {
        Contents::Trial => {
            let trial = StoredTrial::read(folder)?;
            let verdicts = trial.cases.iter().map(|case| rewrite(&case.folder));
            let verdicts: Vec<_> = verdicts.collect::<Result<_, _>>()?;
            (trial::render(&trial, &verdicts), String::new())
        }
        Contents::Search => {
            let results = json::read(&folder.join(search::JSON))?;
            (search::page::render(&results), results.banner())
        }
        Contents::Curve => {
            let curve = Curve::read(folder)?;
            (curve::page::render(&curve), curve::page::banner(&curve).into())
        }
        Contents::Run | Contents::Other => {
            let run = StoredRun::read(folder)?;
            card_pages::write(folder, run.view())?;
            (run.report_html(), run.view().headline())
        }
    };
    files::replace(&folder.join(REPORT), html).map(|()| verdict)
}

impl StoredRun {
    /// Its report: one page that needs no network and runs no script.
    pub fn report_html(&self) -> String {
        self.view().report_html()
    }
}

impl View<'_> {
    pub fn report_html(self) -> String {
        let (summary, totals, gpus) = (self.summary, self.totals(), heat_map::cells(self));
        let findings: Vec<_> = self.findings().collect();
        let details = html! {
            (Nanos(totals.length_ns as f64)) " measured on " (counted(gpus.len(), "GPU"))
            @if let Some(date) = summary.and_then(|it| it.started_at.as_ref()) { ", from " (text(date)) }
            @if let Some(version) = summary.and_then(|it| it.version.as_ref()) { ", by version " (text(version)) }
            @if let Some(notice) = summary.and_then(|it| it.simulation_notice()) { br; b { (notice) } }
        };
        let is_check = self.is_check();
        let body = html! {
            @if self.verdict() == Verdict::Incomplete { (self.caveat()) }
            @for line in summary.iter().flat_map(|it| hosts::lines(it)).rev() { p { code { (printable(&line, HOSTS_CHARS)) } } }
            @if let Some(summary) = summary.filter(|_| is_check) { (fleet::map(summary)) }
            (findings::list_with_cards(&findings, summary))
            @if let Some(summary) = summary {
                @for note in summary.notes.iter().take(100) { p.aside { "Note: " (text(note)) } }
                (findings::checks(summary))
            }
            // A check's tests take turns, so its actions' times say only how long each had.
            @if !is_check { (self.performance(&totals, heat_map::section(self, &totals, &gpus))) }
            @if let Some(summary) = summary {
                @if summary.tokens.is_some() { (tokens::servers(summary)) } @else { (fleet::spreads(summary)) (health::section(summary)) }
            }
            (page::settings(self.settings))
        };
        page::document(if is_check { "check" } else { "run" }, &self.headline(), details, body)
    }

    fn headline(&self) -> String {
        let ended = self.summary.filter(|summary| summary.verdict != Verdict::Incomplete);
        ended.map_or("INCOMPLETE".into(), |summary| summary.headline())
    }

    fn performance(&self, totals: &Period, heat_map: Markup) -> Markup {
        let summary = self.summary;
        html! {
            (tables::key_figures(totals))
            @if let Some(summary) = summary { (memory::section(&summary.memory)) }
            @if let Some(all) = totals.tokens.as_ref().filter(|it| !it.turns.is_empty()) { (tokens::turns(&all.turns)) }
            h2 { "Over time" }
            (charts::over_time(self.timeline, self.slo_ns()))
            // An LLM server gives neither a profile nor its own times.
            @if totals.tokens.is_none() {
                div.pair {
                    section { h2 { "Profiled, measured and end to end" } (tables::promised_and_delivered(totals)) }
                    section { h2 { "Where the time goes" } (tables::where_time_goes(summary)) }
                }
            }
            h2 { "The latency tail" }
            div.pair { (charts::tail(totals, self.slo_ns())) (tables::percentiles(totals)) }
            @if totals.tokens.is_none() { h2 { "GPUs" } (heat_map) }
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
