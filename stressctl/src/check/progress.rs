//! A check's steps and new findings on stderr, and its results on stdout.

use std::{
    io::{self, Write},
    time::Duration,
};

use indicatif::ProgressBar;
use serde_json::Value;
use stress_controller::{
    Builder, Observer,
    policies::{HealthCheck, Level},
    print::printable,
    report::{Fleet, Interval, Summary},
};
use stress_launch::Failure;

use crate::{
    console::{Starting, closing, progress_bar},
    flags::WatchFlags,
    terminal::Stdout,
    watch::{Plan, Watch},
};

/// The close lists them all, in full.
const MOST_LIVE_FINDINGS: usize = 20;

/// Adds the observers that `flags` ask for. Keep the [`Watch`] until the check is over.
pub fn attach(
    builder: Builder,
    flags: &WatchFlags,
    check: &HealthCheck,
    level: Level,
    settings: Value,
) -> Result<(Builder, Watch), Failure> {
    let (warmup, duration) = (Duration::ZERO, Some(check.duration()));
    let plan = Plan { warmup, duration, check: Some((check.clone(), level)) };
    flags
        .attach(builder, plan, settings, |builder, _| builder.observer(Progress::new(check, level)))
}

struct Progress {
    check: HealthCheck,
    level: Level,
    bar: ProgressBar,
    starting: Starting,
    step: &'static str,
    findings_told: usize,
}

impl Progress {
    fn new(check: &HealthCheck, level: Level) -> Self {
        let bar =
            progress_bar(Some(check.duration().as_millis() as u64)).with_message("connecting");
        Self {
            check: check.clone(),
            level,
            bar,
            starting: Starting::default(),
            step: "",
            findings_told: 0,
        }
    }

    fn tell(&self, line: impl std::fmt::Display) {
        let _ = self.bar.suspend(|| writeln!(io::stderr(), "{line}"));
    }

    /// Where there is no bar, as in a log, each step gets a line.
    fn reach(&mut self, elapsed: Duration) {
        self.bar.set_position(elapsed.as_millis() as u64);
        let step = self.check.step_at(elapsed);
        if std::mem::replace(&mut self.step, step) != step {
            self.bar.set_message(step);
            if self.bar.is_hidden() {
                self.tell(format_args!("{:>5}s  {step}", elapsed.as_secs()));
            }
        }
    }
}

impl Observer for Progress {
    fn starting(&mut self, worker: &str, state: &str) {
        self.starting.show(&self.bar, worker, state);
    }

    fn started(&mut self, fleet: &Fleet) {
        let count: usize = fleet.workers.iter().map(|worker| worker.gpus.len()).sum();
        let (level, gpus) = (self.level, if count == 1 { "GPU" } else { "GPUs" });
        if level != Level::Passive {
            let length = humantime::format_duration(self.check.duration());
            self.tell(format_args!("a {level} check of {count} {gpus}, which takes {length}"));
            self.reach(Duration::ZERO);
        }
    }

    fn interval(&mut self, interval: &Interval) {
        if self.level == Level::Passive {
            return;
        }
        for finding in interval.findings.iter().take(MOST_LIVE_FINDINGS - self.findings_told) {
            let worker = finding.worker.as_ref().map(|it| format!(" on {it}")).unwrap_or_default();
            let gpu = finding.gpu.map(|gpu| format!(" GPU {gpu}")).unwrap_or_default();
            let line = format!("found {}{worker}{gpu}: {}", finding.kind, finding.message);
            self.tell(::console::truncate_str(&printable(&line, 600), 100, "..."));
            self.findings_told += 1;
        }
        self.reach(Duration::from_nanos(interval.end_ns));
    }

    fn finished(&mut self, summary: &Summary) {
        self.bar.finish_and_clear();
        let gap = if self.level == Level::Passive { "" } else { "\n" };
        let _ = Stdout
            .write_all(format!("{gap}{}", closing(summary.health_report(), summary)).as_bytes());
    }

    fn is_expendable(&self) -> bool {
        true
    }
}
