//! `report.html`: one page that needs no network and runs no script.

pub mod charts;
pub mod findings;
mod heat_map;
mod memory;
pub mod page;
mod tables;

use std::{
    collections::HashMap,
    io::{self, Write},
    path::PathBuf,
};

use clap::Args;
use maud::{Markup, html};
use serde_json::Value;
use stress_controller::{
    findings::{Finding, Severity},
    print::{Count, Nanos},
    report::{Fleet, GpuStatus, Requests, Stats, Summary, Verdict},
};

use self::{heat_map::GpuCell, page::text};
use crate::{
    exit::{Failure, Status},
    flags::values::Span,
    output::{claim::write_atomically, run_dir::INTERVALS},
    search::{self, results::SEARCH},
    stored::{self, timeline::Timeline},
};

pub const REPORT: &str = "report.html";

#[derive(Args)]
pub struct ReportFlags {
    /// A folder that --out wrote
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(flags: ReportFlags) -> Result<Status, Failure> {
    let folder = stored::folder_of(&flags.folder);
    let html = match stored::read_document(&folder.join(SEARCH))? {
        Some(results) if !folder.join(INTERVALS).exists() => search::page::render(&results),
        _ => {
            let mut timeline = Timeline::default();
            let run = stored::read_run(&folder, |interval| timeline.add_in_detail(interval))?;
            render(&run.settings, &run.fleet, run.summary.as_ref(), &timeline)
        }
    };
    let path = folder.join(REPORT);
    write_atomically(&path, |file| file.write_all(html.as_bytes()))
        .map_err(|error| Failure::bad_input(format!("cannot write {path:?}: {error}")))?;
    let _ = writeln!(io::stdout(), "wrote {path:?}");
    Ok(Status::Passed)
}

/// What is known of a run: its summary as far as that goes, and otherwise its intervals.
struct Run<'a> {
    settings: &'a Value,
    summary: Option<&'a Summary>,
    timeline: &'a Timeline,
    measured_ns: u64,
    load: &'a Stats,
    infer: &'a Stats,
    requests: Option<&'a Requests>,
    findings: Vec<&'a Finding>,
    gpus: Vec<GpuCell<'a>>,
}

impl<'a> Run<'a> {
    fn new(
        settings: &'a Value,
        fleet: &'a Fleet,
        summary: Option<&'a Summary>,
        timeline: &'a Timeline,
    ) -> Self {
        let whole = &timeline.whole;
        let mut run = Self {
            settings,
            summary,
            timeline,
            measured_ns: summary.map_or(whole.length_ns, |summary| summary.measured_ns),
            load: summary.map_or(&whole.load, |summary| &summary.load),
            infer: summary.map_or(&whole.infer, |summary| &summary.infer),
            requests: summary.map_or(&whole.requests, |summary| &summary.requests).as_ref(),
            findings: summary.iter().flat_map(|summary| &summary.findings).collect(),
            gpus: match summary {
                Some(summary) => summary.gpus.iter().map(GpuCell::from).collect(),
                None => GpuCell::from_intervals(fleet, timeline),
            },
        };
        if run.verdict() == Verdict::Incomplete {
            run.add_later_findings();
        }
        run
    }

    fn add_later_findings(&mut self) {
        let saved_ns = self.summary.map_or(0, |summary| summary.measured_ns);
        let later = self.timeline.findings.iter().filter(|(end_ns, _)| *end_ns > saved_ns);
        self.findings.extend(later.map(|(_, finding)| finding));
        self.findings.sort_by_key(|finding| (std::cmp::Reverse(finding.severity), finding.kind));
        // Warnings first, so that a failure in the same place replaces them.
        let places = self.findings.iter().rev();
        let worst: HashMap<_, _> = places
            .map(|finding| ((finding.worker.as_deref(), finding.gpu), finding.severity))
            .collect();
        for gpu in &mut self.gpus {
            let found =
                [Some(gpu.number), None].map(|number| worst.get(&(Some(gpu.worker), number)));
            gpu.status = match found.into_iter().flatten().max() {
                Some(Severity::Failure) => GpuStatus::Fail,
                Some(_) => GpuStatus::Warning,
                None => gpu.status,
            };
        }
    }

    fn verdict(&self) -> Verdict {
        self.summary.map_or(Verdict::Incomplete, |summary| summary.verdict)
    }

    fn slo_ns(&self) -> Option<f64> {
        Some(self.settings["slo"].as_str()?.parse::<Span>().ok()?.0.as_nanos() as f64)
    }

    fn headline(&self) -> String {
        let count = |severity| self.findings.iter().filter(|f| f.severity == severity).count();
        format!(
            "{} measured on {}: {}, {}",
            Nanos(self.measured_ns as f64),
            counted(self.gpus.len(), "GPU"),
            counted(count(Severity::Failure), "failure"),
            counted(count(Severity::Warning), "warning"),
        )
    }

    fn caveat(&self) -> Markup {
        let recorded = Nanos(self.timeline.whole.end_ns as f64);
        html! {
            @if self.verdict() == Verdict::Incomplete {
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
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", Count(count as u64), if count == 1 { "" } else { "s" })
}

pub fn render(
    settings: &Value,
    fleet: &Fleet,
    summary: Option<&Summary>,
    timeline: &Timeline,
) -> String {
    let run = Run::new(settings, fleet, summary, timeline);
    let body = html! {
        (run.caveat())
        (findings::list(&run.findings))
        @if let Some(summary) = summary {
            @for note in summary.notes.iter().take(100) { p.aside { "Note: " (text(note)) } }
            (findings::checks(&summary.checks))
        }
        (tables::key_figures(&run))
        @if let Some(summary) = summary { (memory::section(&summary.memory)) }
        h2 { "Over time" }
        (charts::over_time(&run))
        div.pair {
            section { h2 { "Profiled, measured and end to end" } (tables::promised_and_delivered(&run)) }
            section { h2 { "Where the time goes" } (tables::where_time_goes(&run)) }
        }
        h2 { "The latency tail" }
        div.pair { (charts::tail(&run)) (tables::percentiles(&run)) }
        h2 { "GPUs" }
        (heat_map::section(&run))
        (tables::models(&run))
        (page::settings(settings))
    };
    page::document("run", run.verdict(), &run.headline(), body)
}
