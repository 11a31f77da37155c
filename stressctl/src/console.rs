//! Statistics on stdout; progress and notes on stderr.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use stress_controller::{
    Observer,
    findings::Severity,
    print::{self, Printer},
    report::{Fleet, Interval, READY, Summary},
};
use stress_report::{hosts, json};

use crate::{
    flags::Format,
    terminal::Stdout,
    watch::{Plan, Screen},
};

/// The first finding that fails the run, on one line.
pub fn first_failure(summary: &Summary) -> Option<String> {
    let finding = summary.findings.iter().find(|finding| finding.severity == Severity::Failure)?;
    let worker = finding.worker.as_ref().map(|worker| format!(" on {worker}")).unwrap_or_default();
    let gpu = finding.gpu.map(|gpu| format!(" GPU {gpu}")).unwrap_or_default();
    Some(format!("{}{worker}{gpu}: {}", finding.kind, finding.message))
}

/// A run's last words: `report`, the hosts that need attention, and whether the cards were real.
pub fn closing(report: impl std::fmt::Display, summary: &Summary) -> String {
    let lines =
        hosts::lines(summary).into_iter().chain(summary.simulation_notice().map(Into::into));
    lines.fold(format!("{report}\n"), |text, line| text + &line + "\n")
}

/// A bar for `length` steps, or a spinner. It shows only when stderr is a terminal.
pub fn progress_bar(length: Option<u64>) -> ProgressBar {
    let steps = if length.is_some() { " [{bar:30}]" } else { "" };
    let template = format!("{{spinner}} {{msg}}{steps} {{elapsed_precise}}");
    let style =
        ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

/// Shows on a progress bar how far the workers have come.
#[derive(Default)]
pub struct Starting(BTreeMap<String, String>);

impl Starting {
    pub fn show(&mut self, bar: &ProgressBar, worker: &str, state: &str) {
        match state {
            READY => self.0.remove(worker),
            _ => self.0.insert(worker.into(), state.into()),
        };
        if let Some((worker, state)) = self.0.first_key_value() {
            let line = format!("waiting for {} worker(s); {worker}: {state}", self.0.len());
            bar.set_message(print::printable(&line, 100));
        }
    }
}

pub struct Console {
    format: Format,
    /// `None` for JSON lines and the live view.
    printer: Option<Printer<Stdout>>,
    settings: Value,
    duration: Option<Duration>,
    is_check: bool,
    progress: ProgressBar,
    starting: Starting,
    screen: Option<Screen>,
}

impl Console {
    pub fn new(format: Format, plan: &Plan, settings: Value, screen: Option<Screen>) -> Self {
        let (duration, is_check) = (plan.duration, plan.check.is_some());
        let printer = match format {
            Format::Table => Some(Printer::new(print::Format::Table, Stdout)),
            Format::Clockwork => Some(Printer::new(print::Format::Clockwork, Stdout)),
            Format::Jsonl | Format::Live => None,
        };
        let progress = match format {
            Format::Live => ProgressBar::hidden(),
            _ => progress_bar(duration.map(|duration| duration.as_millis() as u64)),
        };
        let progress = progress.with_message("connecting");
        Self {
            format,
            printer,
            settings,
            duration,
            is_check,
            progress,
            starting: Starting::default(),
            screen,
        }
    }

    fn tell(&self, line: impl std::fmt::Display) {
        let _ = self.progress.suspend(|| writeln!(io::stderr(), "{line}"));
    }
}

impl Observer for Console {
    fn starting(&mut self, worker: &str, state: &str) {
        self.starting.show(&self.progress, worker, state);
    }

    fn started(&mut self, fleet: &Fleet) {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let workers = fleet.workers.iter().filter(|worker| !worker.gpus.is_empty());
        let gpus = counted(workers.clone().map(|worker| worker.gpus.len()).sum(), "GPU");
        self.tell(format!("{gpus} ready on {}", counted(workers.count(), "worker")));
        self.progress.set_message("running");
        if self.format == Format::Jsonl {
            let _ = self.progress.suspend(|| json::write_header(Stdout, &self.settings, fleet));
        }
    }

    fn note(&mut self, text: &str) {
        self.tell(format!("note: {text}"));
    }

    fn interval(&mut self, interval: &Interval) {
        self.progress.set_position(interval.end_ns / 1_000_000);
        if self.duration.is_some_and(|duration| duration <= Duration::from_nanos(interval.end_ns)) {
            self.progress.set_message("draining");
        }
        self.progress.suspend(|| match &mut self.printer {
            Some(printer) => printer.interval(interval),
            None if self.format == Format::Jsonl => drop(json::write_interval(Stdout, interval)),
            None => {}
        });
    }

    fn missed(&mut self, intervals: u64, _: u64) {
        self.tell(format!("note: stdout fell behind, and {intervals} intervals were not printed"));
    }

    fn finished(&mut self, summary: &Summary) {
        self.progress.finish_and_clear();
        self.screen.iter().for_each(Screen::close);
        let text = match self.is_check {
            true => closing(format_args!("\n{}", summary.health_report()), summary),
            false => closing(format_args!("\n{summary}"), summary),
        };
        // The other formats are for programs, so stdout holds nothing else.
        let _ = match self.format {
            Format::Table | Format::Live => Stdout.write_all(text.as_bytes()),
            _ => io::stderr().write_all(text.as_bytes()),
        };
    }

    fn is_expendable(&self) -> bool {
        true
    }
}
