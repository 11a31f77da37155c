//! A stress run, from flags to exit status.

use std::{io::IsTerminal, path::PathBuf};

use stress_controller::{
    Builder, Controller, Endpoint, Policy, StartError,
    policies::{OpenLoop, Stress},
    report::{Summary, Verdict},
};
use stress_launch::{Failure, Status};
use stress_report::{
    RunWriter, WriteErrors, action_log::ActionLog, hosts, junit, request_log::RequestLog,
};
use tokio_util::sync::CancellationToken;
use worker_sim::{Server, Simulator};

use crate::{
    console::{self, Console},
    flags::{FleetFlags, Format, RunFlags, unusable_output},
    interrupt, retest,
    terminal::say,
    watch::Plan,
};

const EMBEDDED_GPUS: u32 = 2;

pub fn run(flags: RunFlags) -> Result<Status, Failure> {
    with_junit(flags.output.out.clone(), flags.output.overwrite, || stress(flags))
}

/// Sees to it that a run that does not start leaves a failing `junit.xml`, and never an earlier one.
pub fn with_junit(
    out: Option<PathBuf>,
    overwrite: bool,
    run: impl FnOnce() -> Result<Status, Failure>,
) -> Result<Status, Failure> {
    let Some(folder) = out else { return run() };
    let had_one =
        junit::clear(&folder, overwrite).map_err(|error| unusable_output("--out", error))?;
    let ran = run();
    let cause = match &ran {
        Ok(Status::CouldNotStart) => "its worker found no GPU that it can use",
        Err(Failure { status: Status::Passed, .. }) | Ok(_) => return ran,
        // A mistake in the flags makes no folder.
        Err(Failure { status: Status::BadInput, .. }) if !had_one => return ran,
        Err(failure) => &failure.message,
    };
    if let Err(error) = junit::fail_unless_written(&folder, cause) {
        say(format!("error: {error}"));
    }
    ran
}

fn stress(mut flags: RunFlags) -> Result<Status, Failure> {
    let retest = flags.fleet.take_retest(false)?;
    let (builder, open_loop, stress) = prepare(&mut flags)?;
    let (workers, _embedded) = workers_or_embedded(&mut flags.fleet)?;
    let builder = builder.workers(flags.share.own(workers));
    let (mut builder, settings) = retest::attach(retest, builder, &flags)?;

    let (output, mut errors) = (&flags.output, WriteErrors::default());
    if let Some(folder) = &output.out {
        let claim = if output.overwrite { RunWriter::overwrite } else { RunWriter::create };
        let writer = claim(folder, &settings).map_err(|error| unusable_output("--out", error))?;
        errors = writer.errors();
        builder = builder.observer(writer);
    }
    if let Some(file) = &output.log_actions {
        let log = ActionLog::claim(file, output.overwrite, errors.clone());
        builder = builder.observer(log.map_err(|error| unusable_output("--log-actions", error))?);
    }
    if let Some(file) = &output.log_requests {
        let log = RequestLog::claim(file, output.overwrite, errors.clone());
        builder = builder.observer(log.map_err(|error| unusable_output("--log-requests", error))?);
    }
    let plan =
        Plan { warmup: flags.length.warmup.0, duration: flags.length.duration.0, check: None };
    let (builder, watch) = output.watch.attach(builder, plan, settings, |builder, plan| {
        builder.observer(Console::new(Format::Table, plan, Default::default(), None))
    })?;
    let controller = builder.build()?;

    let interrupt = interrupt::install()?;
    let summary = match open_loop {
        Some(policy) => execute(controller, policy, &interrupt)?.0,
        None => execute(controller, stress, &interrupt)?.0,
    };
    // The summary has gone to a file or a pipe.
    if watch.prints_summary
        && !std::io::stdout().is_terminal()
        && let Some(cause) = console::first_failure(&summary)
    {
        say(console::closing(format_args!("the run failed: {cause}"), &summary).trim_end().into());
    }
    status(summary.verdict, errors)
}

pub fn status(verdict: Verdict, errors: WriteErrors) -> Result<Status, Failure> {
    errors
        .into_result()
        .map_err(|error| Failure::failed(error).about("the results are not whole"))?;
    Ok(if verdict == Verdict::Pass { Status::Passed } else { Status::Failed })
}

/// Finds what [`run`] would refuse, without connecting or writing.
pub fn check(mut flags: RunFlags) -> Result<(), Failure> {
    let (builder, ..) = prepare(&mut flags)?;
    Ok(builder.workers(flags.share.own(flags.fleet.resolve_workers()?)).build().map(drop)?)
}

fn prepare(flags: &mut RunFlags) -> Result<(Builder, Option<OpenLoop>, Stress), Failure> {
    if flags.load.no_infer && (flags.verdict.verify || flags.load.send_inputs) {
        return Err(Failure::bad_input(
            "--verify and --send-inputs need Infers, so they cannot go with --no-infer",
        ));
    }
    let workers = flags.fleet.resolve_workers()?;
    flags.load.resolve(&workers)?;
    flags.share.refuse_gauges(&flags.load)?;
    let (portion, verdict) = flags.share.narrow(&flags.fleet, &flags.verdict, workers.len())?;
    let open_loop = flags.open_loop(portion)?;
    let stress = flags.load.stress(flags.length.cycles, &flags.open_loop.traffic.slos)?;
    if flags.length.cycles.is_some() && (open_loop.is_some() || flags.load.is_read_only()) {
        return Err(Failure::bad_input(
            "--cycles needs churn: a closed loop, and on a server --model or --all-models",
        ));
    }
    let builder = flags.length.apply(flags.load.apply(flags.fleet.builder()));
    Ok((verdict.apply(builder, flags.share.own(workers).len().max(1))?, open_loop, stress))
}

/// The workers asked for, or else a simulated one that serves for as long as the second value lives.
pub fn workers_or_embedded(
    fleet: &mut FleetFlags,
) -> Result<(Vec<Endpoint>, Option<Server>), Failure> {
    let workers = fleet.resolve_workers()?;
    if !workers.is_empty() {
        return Ok((workers, None));
    }
    let simulator =
        Simulator::builder().gpus(EMBEDDED_GPUS).build().map_err(Failure::could_not_start)?;
    let server = simulator.listen("127.0.0.1:0").map_err(|error| {
        Failure::could_not_start(format!("cannot start the simulated worker: {error}"))
    })?;
    say("no --workers given: stressing an embedded simulated worker".into());
    Ok((vec![server.address().into()], Some(server)))
}

/// Runs a policy to its end on this thread.
pub fn execute<P: Policy>(
    controller: Controller,
    policy: P,
    interrupt: &CancellationToken,
) -> Result<(Summary, P), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::could_not_start)?;
    let (interrupted, stopper) = (interrupt.clone().cancelled_owned(), controller.stopper());
    runtime.spawn(async move {
        interrupted.await;
        stopper.stop();
    });
    // As a task, since waking the future of `block_on` itself costs a system call each time.
    let outcome = runtime.block_on(runtime.spawn(controller.run(policy)));
    // A name lookup that hangs should not hold up the exit.
    runtime.shutdown_background();
    outcome.map_err(Failure::failed)?.map_err(|error| {
        let bad_hosts = match &error {
            StartError::Unreachable { workers, .. } => {
                format!("\n{}", hosts::unreachable_line(workers))
            }
            _ => String::new(),
        };
        let failure = Failure::from(error);
        Failure { message: failure.message + &bad_hosts, ..failure }
    })
}
