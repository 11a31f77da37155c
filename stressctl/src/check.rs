//! `stressctl check`, from flags to exit status.

mod nodes;
mod own_worker;
mod progress;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Arg, Args};
use serde::Serialize;
use stress_controller::{
    Builder,
    policies::{HealthCheck, Level},
};
use stress_launch::{Failure, Status, retest::Retest, worker_list::node_name};
use stress_report::{RunWriter, WriteErrors};

use self::{nodes::NodeFlags, own_worker::OwnWorker};
use crate::{
    flags::{
        FleetFlags, VerdictFlags, WatchFlags, share::ShareFlag, unusable_output, values::Span,
    },
    interrupt, retest, run,
};

/// What the test of the network can add to a check if some nodes hang.
const LONGEST_ROUNDS: Duration = Duration::from_secs(30 * 60);
const MAX_FLOORS_MIB: u64 = 1;
const WORKERS_HELP: &str = "host:port, [::1]:port, host (port 12345), gpu[01-32]:port, dns:NAME:PORT, or @file with a list, a hostfile or a sheet [default: this machine's GPUs]";
const VERIFY_HELP: &str = "Needed only for --verify-tolerance: a check always verifies outputs";

/// What most people need. `-h` shows only these, and `--help` shows them first.
const COMMON_FLAGS: [&str; 7] =
    ["level", "mode", "nodes", "workers", "expect_gpus", "out", "retest"];

fn lead_with_common_flags(flag: Arg) -> Arg {
    match COMMON_FLAGS.iter().position(|name| flag.get_id() == name) {
        Some(place) => flag.help_heading(None).display_order(place),
        None if flag.get_help_heading().is_none() => {
            flag.help_heading("The check").hide_short_help(true)
        }
        None => flag.hide_short_help(true),
    }
}

/// Serialised, they are the `settings` of its stored results.
#[derive(Args, Clone, Debug, Serialize)]
#[command(mut_arg("workers", |arg| arg.help(WORKERS_HELP)))]
#[command(mut_args(lead_with_common_flags))]
#[command(mut_arg("share", |arg| arg.conflicts_with_all(["nodes", "retest"])))]
#[command(mut_arg("verify", |arg| arg.help(VERIFY_HELP)))]
pub struct CheckFlags {
    /// passive (reads the facts, and starts no GPU work), quick (a minute), standard (10 minutes)
    /// or long (an hour)
    #[arg(long, value_name = "LEVEL", default_value = "quick")]
    level: Level,
    /// Stretch or shrink the level's steps to this long in all
    #[arg(long, value_name = "T")]
    duration: Option<Span>,
    /// Run only these tests, such as bf16,memory, each for as long as the level gives it
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tests: Vec<String>,
    /// Work only the problems of this seed, which a finding of a wrong result gives
    #[arg(long, value_name = "SEED", conflicts_with_all = ["workers", "retest"])]
    #[serde(rename = "problem-seed", skip_serializing_if = "Option::is_none")]
    problem_seed: Option<u32>,
    /// Also test the cards that another program is using, in the memory that it leaves free
    #[arg(long)]
    #[serde(rename = "include-busy", skip_serializing_if = "std::ops::Not::not")]
    include_busy: bool,
    /// A JSON file of floors, which add to the built-in ones or replace them
    #[arg(long, value_name = "FILE")]
    floors: Option<PathBuf>,
    /// NCCL's library, its folder or a Python environment, as the nodes see it; or none [default:
    /// look in Python environments and the system]
    #[arg(long, value_name = "PATH")]
    #[serde(skip_serializing_if = "Option::is_none")]
    nccl: Option<String>,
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
    nodes: NodeFlags,
    #[command(flatten)]
    #[serde(flatten)]
    fleet: FleetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    verdict: VerdictFlags,
    #[command(flatten)]
    #[serde(flatten)]
    share: ShareFlag,
}

pub fn run(flags: CheckFlags) -> Result<Status, Failure> {
    run::with_junit(flags.out.clone(), flags.overwrite, || check(flags))
}

fn check(mut flags: CheckFlags) -> Result<Status, Failure> {
    let (mut builder, policy, mut retest) = prepare(&mut flags)?;
    let is_own = !flags.nodes.are_remote() && flags.fleet.workers.is_empty();
    if is_own {
        builder = builder.worker(own_worker::name());
        retest.iter_mut().try_for_each(|it| it.name_own_worker(&own_worker::name().to_string()))?;
    }
    let (mut builder, settings) = retest::attach(retest, builder, &flags)?;
    let mut errors = WriteErrors::default();
    if let Some(folder) = &flags.out {
        let claim = if flags.overwrite { RunWriter::overwrite } else { RunWriter::create };
        let writer = claim(folder, &settings).map_err(|error| unusable_output("--out", error))?;
        errors = writer.errors();
        builder = builder.observer(writer);
    }
    let seed = flags.problem_seed.map(|seed| format!("--problem-seed={seed}"));
    let mut worker = own_worker::arguments(flags.level, flags.include_busy, flags.nccl.as_deref());
    worker.extend(seed);
    let (mut _own_worker, mut _fleet, mut interrupt) = (None, None, None);
    if flags.nodes.are_remote() {
        // A mistake in the flags should not wait for a queue.
        builder.clone().build().map(drop)?;
        let interrupt = interrupt.insert(interrupt::install()?);
        let rounds = if policy.tests_network() { LONGEST_ROUNDS } else { Duration::ZERO };
        let fleet = flags.nodes.start(&worker, policy.duration() + rounds, interrupt)?;
        let trusts_slurm = flags.verdict.expect_gpus.is_empty();
        builder = flags.nodes.reach(&fleet, trusts_slurm, builder)?;
        _fleet = Some(fleet);
    } else if is_own {
        let Some((worker, address, secret)) = OwnWorker::start(flags.level, &worker)? else {
            return Ok(Status::CouldNotStart);
        };
        builder = builder.route(own_worker::name(), Ok(address.into())).shared_secret(secret);
        _own_worker = Some(worker);
    }
    let (builder, _watch) =
        progress::attach(builder, &flags.watch, &policy, flags.level, settings)?;
    let controller = builder.build()?;
    let (summary, _) =
        run::execute(controller, policy, &interrupt.map_or_else(interrupt::install, Ok)?)?;
    run::status(summary.verdict, errors)
}

/// Finds what [`run()`] would refuse, without connecting or writing.
pub fn refusals(mut flags: CheckFlags) -> Result<(), Failure> {
    Ok(prepare(&mut flags)?.0.build().map(drop)?)
}

fn prepare(flags: &mut CheckFlags) -> Result<(Builder, HealthCheck, Option<Retest>), Failure> {
    let mut policy = HealthCheck::new(flags.level).include_busy(flags.include_busy);
    if !flags.tests.is_empty() {
        policy = policy.only_tests(&flags.tests)?;
    }
    if let Some(Span(duration)) = flags.duration {
        policy = policy.lasting(duration)?;
    }
    let mut retest = flags.fleet.take_retest(true)?;
    if let Some(retest) = retest.as_mut().filter(|_| policy.tests_network()) {
        retest.workers.extend(retest.partners.clone());
        flags.fleet.workers.clone_from(&retest.workers);
    }
    let workers = flags.nodes.resolve(&mut flags.fleet, &flags.verdict, retest.as_mut())?;
    let (_, verdict) = flags.share.narrow(&flags.fleet, &flags.verdict, workers.len())?;
    let workers = flags.share.own(workers);
    let mut builder = verdict.apply(flags.fleet.builder(), workers.len().max(1))?;
    if let Some(retest) =
        retest.as_ref().filter(|it| policy.tests_network() && !it.partners.is_empty())
    {
        let partners = retest.partners.iter().map(|it| node_name(it).to_owned());
        // One that has gone since must not keep the retest from starting.
        builder = builder.partners(partners).ignore_worker_errors(true);
    }
    match flags.nccl.as_deref().filter(|_| !flags.nodes.are_remote()) {
        Some(_) if !flags.fleet.workers.is_empty() => {
            return Err(Failure::bad_input(
                "--nccl: give it to the workers, since they are already running",
            ));
        }
        Some(path) if path != "none" && !Path::new(path).exists() => {
            return Err(Failure::bad_input(format!("--nccl: there is no {path:?}")));
        }
        _ => {}
    }
    if let Some(file) = &flags.floors {
        let json = clockwork_io::text::read(file, MAX_FLOORS_MIB).map_err(|error| {
            Failure::bad_input(format!("--floors: cannot read {file:?}: {error}"))
        })?;
        builder = builder.floors(&json)?;
    }
    Ok((builder.workers(workers).health_check(&policy), policy, retest))
}
