//! `stressctl sweep concurrency`: a closed loop for each concurrency, and the curve through them.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use clap::Args;
use serde::Serialize;
use stress_controller::{Builder, Endpoint, policies::Stress, report::Summary};
use stress_launch::{Failure, Status};
use stress_report::{Curve, RunWriter, WriteErrors, files::claim_folder, request_log::RequestLog};

use crate::{
    console,
    flags::{
        FleetFlags, LengthFlags, LoadFlags, VerdictFlags,
        search::percentage,
        slos::SloFlags,
        unusable_output,
        values::{RunLength, Span},
    },
    interrupt, lone_request, run, terminal,
};

const LEAST_WARMUP: Duration = Duration::from_secs(1);
const LEAST_DURATION: Duration = Duration::from_secs(10);
/// A point lasts for this many requests, one after another, and so does its timeout.
const REQUESTS_IN_A_POINT: u32 = 3;
/// Latency grows at most as concurrency does, but over a wide step that would be far too long.
const WIDEST_STEP: f64 = 4.0;

#[derive(Args, Clone, Debug, Serialize)]
#[command(
    mut_arg("max_infers", |flag| flag.hide(true)),
    mut_arg("no_infer", |flag| flag.hide(true)),
    mut_arg("no_churn", |flag| flag.hide(true))
)]
#[serde(rename_all = "kebab-case")]
pub struct Flags {
    /// The requests to keep outstanding on each server or GPU [default: from 1, doubling until
    /// throughput stops rising, and then closer around the SLO's limit]
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=65_536))]
    counts: Vec<u32>,
    /// A point is within the SLO if this percentage of its requests is met
    #[arg(long, value_name = "P", default_value_t = 99.0, value_parser = percentage)]
    percentile: f64,
    /// Run each point this long before measuring [default: 1s, or what a request takes]
    #[arg(long, value_name = "T")]
    warmup: Option<Span>,
    /// Measure each point this long [default: 10s, or three times what a request takes]
    #[arg(long, value_name = "T")]
    duration: Option<Span>,
    /// The length of the intervals that each point stores
    #[arg(long, value_name = "T", default_value = "1s")]
    interval: Span,
    /// Store concurrency.csv, a chart, a report and each point's run in this folder
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    out: Option<PathBuf>,
    /// Write a JSON line for every Infer of every point
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    log_requests: Option<PathBuf>,
    /// Replace an earlier sweep's results
    #[arg(long)]
    #[serde(skip)]
    overwrite: bool,
    /// off, error, warn, info or debug [default: warn, or $RUST_LOG]
    #[arg(long, value_name = "LEVEL")]
    #[serde(skip)]
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    #[command(flatten)]
    #[serde(flatten)]
    shared: SharedFlags,
}

/// Those that mean the same to a run.
#[derive(Args, Clone, Debug, Serialize)]
struct SharedFlags {
    #[command(flatten)]
    #[serde(flatten)]
    slos: SloFlags,
    #[command(flatten)]
    #[serde(flatten)]
    fleet: FleetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    #[serde(flatten)]
    verdict: VerdictFlags,
}

/// The settings of one point, with which a plain run repeats it.
#[derive(Serialize)]
struct Point {
    #[serde(flatten)]
    shared: SharedFlags,
    #[serde(flatten)]
    length: LengthFlags,
}

impl Point {
    fn prepare(&self, workers: &[Endpoint]) -> Result<(Builder, Stress), Failure> {
        let SharedFlags { slos, fleet, load, verdict } = &self.shared;
        let builder = self.length.apply(load.apply(fleet.builder().workers(workers.to_vec())));
        Ok((verdict.apply(builder, workers.len().max(1))?, load.stress(None, slos)?))
    }
}

impl Flags {
    /// Completes the flags, and refuses what no point could run with.
    fn resolve(&mut self, workers: &[Endpoint]) -> Result<(), Failure> {
        let SharedFlags { slos, fleet, load, .. } = &mut self.shared;
        if load.max_infers.is_some() || load.no_infer {
            return Err(Failure::bad_input(
                "--max-infers and --no-infer do not apply, since --counts says how many Infers are outstanding",
            ));
        }
        if !(50.0..=100.0).contains(&self.percentile) {
            return Err(Failure::bad_input(format!(
                "--percentile must be from 50 to 100, not {}",
                self.percentile
            )));
        }
        load.resolve(workers)?;
        load.max_infers = None;
        slos.check(fleet.timeout, load)?;
        self.counts.sort_unstable();
        self.counts.dedup();
        let (builder, _) = self.point(1, Duration::ZERO, Duration::ZERO).prepare(workers)?;
        Ok(builder.build().map(drop)?)
    }

    /// `latency` is the most that a request is expected to take.
    fn point(&self, count: u32, latency: Duration, loading: Duration) -> Point {
        let whole_seconds = |time: Duration| Duration::from_secs(time.as_secs_f64().ceil() as u64);
        let several = whole_seconds(latency.saturating_mul(REQUESTS_IN_A_POINT));
        let mut shared = self.shared.clone();
        (shared.load.max_infers, shared.load.no_churn) = (Some(count), true);
        // It is the sweep that makes requests wait in a server's queue.
        shared.fleet.timeout.0 = shared.fleet.timeout.0.max(several);
        let warmup =
            self.warmup.unwrap_or(Span(whole_seconds(latency + loading).max(LEAST_WARMUP)));
        let duration =
            RunLength(Some(self.duration.map_or(several.max(LEAST_DURATION), |it| it.0)));
        Point {
            shared,
            length: LengthFlags { warmup, duration, cycles: None, interval: self.interval },
        }
    }
}

/// Finds what [`run()`] would refuse, without connecting or writing.
pub fn check(mut flags: Flags) -> Result<(), Failure> {
    let workers = flags.shared.fleet.resolve_workers()?;
    flags.resolve(&workers)
}

pub fn run(mut flags: Flags) -> Result<Status, Failure> {
    let (workers, _embedded) = run::workers_or_embedded(&mut flags.shared.fleet)?;
    flags.resolve(&workers)?;
    let claim = |folder: &PathBuf| claim_folder(folder, &Curve::FILES, flags.overwrite);
    flags.out.iter().try_for_each(claim).map_err(|error| unusable_output("--out", error))?;
    let (interrupt, errors) = (interrupt::install()?, WriteErrors::default());
    let log = flags
        .log_requests
        .as_ref()
        .map(|file| RequestLog::claim(file, flags.overwrite, errors.clone()));
    let log = log.transpose().map_err(|error| unusable_output("--log-requests", error))?;
    let settings = serde_json::to_value(&flags).map_err(Failure::bad_input)?;
    let mut curve = Curve::new(flags.shared.slos.are_given().then_some(flags.percentile), settings);
    let save = |curve: &Curve| flags.out.iter().for_each(|folder| errors.keep(curve.save(folder)));

    let lone =
        lone_request::measure(&flags.shared.fleet, &flags.shared.load, &workers, &interrupt)?;
    let measure = |count: u32, latency: Duration| -> Result<Summary, Failure> {
        let point = flags.point(count, latency, lone.loading);
        let (mut builder, policy) = point.prepare(&workers)?;
        let mut own_errors = WriteErrors::default();
        if let Some(folder) = &flags.out {
            let claim = if flags.overwrite { RunWriter::overwrite } else { RunWriter::create };
            let writer = claim(Curve::point_folder(folder, count), &point);
            let writer = writer.map_err(|error| unusable_output("--out", error))?;
            own_errors = writer.errors();
            builder = builder.observer(writer);
        }
        builder =
            log.iter().fold(builder, |builder, log| builder.observer(log.at_concurrency(count)));
        let LengthFlags { warmup, duration, .. } = point.length;
        let doing =
            format!("concurrency {count}: warming up for {warmup}, and measuring for {duration}");
        let progress = console::progress_bar(None).with_message(doing.clone());
        if progress.is_hidden() {
            terminal::say(doing);
        }
        let (summary, _) = run::execute(builder.build()?, policy, &interrupt)?;
        errors.keep(own_errors.into_result());
        Ok(summary)
    };

    let (mut given, mut notes) = (flags.counts.iter().copied(), BTreeSet::new());
    let mut notice = None;
    let mut last = (1, lone.takes.unwrap_or_default());
    let ended = loop {
        let next = if flags.counts.is_empty() { curve.next_concurrency() } else { given.next() };
        let Some(count) = next else {
            curve.conclude();
            break Ok(());
        };
        let latency = last.1.mul_f64((f64::from(count) / f64::from(last.0)).min(WIDEST_STEP));
        let summary = match measure(count, latency) {
            Ok(summary) if !interrupt.is_cancelled() => summary,
            ended => break ended.map(drop),
        };
        let mean = summary.infer.e2e_ns.as_ref().map(|it| Duration::from_nanos(it.mean as u64));
        last = (count, mean.unwrap_or(latency));
        curve.record(count, &summary);
        save(&curve);
        notice = notice.or(summary.simulation_notice());
        // Most differ from point to point only in their figures.
        let is_new =
            |note: &&String| notes.insert(note.replace(|it: char| !it.is_alphabetic(), ""));
        summary.notes.iter().filter(is_new).for_each(|note| terminal::say(format!("note: {note}")));
        terminal::say(curve.describe(count));
    };
    if !curve.is_empty() {
        save(&curve);
        terminal::print(format!("\n{curve}"));
        notice.into_iter().for_each(terminal::print);
    }
    ended.and(run::status(curve.verdict(), errors))
}
