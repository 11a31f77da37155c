//! `stressctl check`, from flags to exit status.

mod own_worker;
mod progress;

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use stress_controller::{
    Builder,
    policies::{HealthCheck, Level},
};
use stress_launch::{Failure, Status, small_file};
use stress_report::{RunWriter, WriteErrors};

use self::own_worker::OwnWorker;
use crate::{
    flags::{FleetFlags, VerdictFlags, WatchFlags, unusable_output, values::Span},
    interrupt, run,
};

const MAX_FLOORS_MIB: u64 = 1;
const WORKERS_HELP: &str = "host:port, [::1]:port, host (port 12345), or @file with one a line [default: this machine's GPUs]";
const VERIFY_HELP: &str = "Needed only for --verify-tolerance: a check always verifies outputs";

/// Serialised, they are the `settings` of its stored results.
#[derive(Args, Clone, Debug, Serialize)]
#[command(mut_arg("workers", |arg| arg.help(WORKERS_HELP)))]
#[command(mut_arg("verify", |arg| arg.help(VERIFY_HELP)))]
pub struct CheckFlags {
    /// passive (reads the facts, and starts no GPU work), quick (a minute), standard (10 minutes)
    /// or long (an hour)
    #[arg(long, value_name = "LEVEL", default_value = "quick")]
    level: Level,
    /// Stretch or shrink the level's steps to this long in all
    #[arg(long, value_name = "T")]
    duration: Option<Span>,
    /// A JSON file of floors, which add to the built-in ones or replace them
    #[arg(long, value_name = "FILE")]
    floors: Option<PathBuf>,
    /// Store the results and a report in this folder
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    out: Option<PathBuf>,
    /// Replace an earlier run's results
    #[arg(long)]
    #[serde(skip)]
    overwrite: bool,
    #[command(flatten)]
    #[serde(skip)]
    watch: WatchFlags,
    #[command(flatten)]
    #[serde(flatten)]
    fleet: FleetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    verdict: VerdictFlags,
}

pub fn run(mut flags: CheckFlags) -> Result<Status, Failure> {
    let (mut builder, policy) = prepare(&mut flags)?;
    let mut _own_worker = None;
    if flags.fleet.workers.is_empty() {
        let Some((worker, address)) = OwnWorker::start(flags.level)? else {
            return Ok(Status::CouldNotStart);
        };
        (builder, _own_worker) = (builder.worker(address.into()), Some(worker));
    }
    let mut errors = WriteErrors::default();
    if let Some(folder) = &flags.out {
        let claim = if flags.overwrite { RunWriter::overwrite } else { RunWriter::create };
        let writer = claim(folder, &flags).map_err(|error| unusable_output("--out", error))?;
        errors = writer.errors();
        builder = builder.observer(writer);
    }
    let (builder, _watch) = progress::attach(builder, &flags.watch, &policy, flags.level, &flags)?;
    let controller = builder.build()?;
    let (summary, _) = run::execute(controller, policy, &interrupt::install()?)?;
    run::status(summary.verdict, errors)
}

/// Finds what [`run`] would refuse, without connecting or writing.
pub fn refusals(mut flags: CheckFlags) -> Result<(), Failure> {
    Ok(prepare(&mut flags)?.0.build().map(drop)?)
}

fn prepare(flags: &mut CheckFlags) -> Result<(Builder, HealthCheck), Failure> {
    let mut policy = HealthCheck::new(flags.level);
    if let Some(Span(duration)) = flags.duration {
        policy = policy.lasting(duration)?;
    }
    let workers = flags.fleet.resolve_workers()?;
    let mut builder = flags.verdict.apply(flags.fleet.builder(), workers.len().max(1))?;
    if let Some(file) = &flags.floors {
        let bytes = small_file::read(file, MAX_FLOORS_MIB).map_err(|error| {
            Failure::bad_input(format!("--floors: cannot read {file:?}: {error}"))
        })?;
        builder = builder.floors(&encoding_rs::UTF_8.decode(&bytes).0)?;
    }
    Ok((builder.workers(workers).health_check(&policy), policy))
}
