//! A stress run, from flags to exit status.

use stress_controller::{
    Builder, Controller, Endpoint, Policy,
    policies::{OpenLoop, Stress},
    report::{Summary, Verdict},
};
use worker_sim::{Server, Simulator};

use crate::{
    exit::{Failure, Status},
    flags::{FleetFlags, RunFlags},
    interrupt::Interrupt,
    output::{
        WriteErrors,
        action_log::ActionLog,
        console::{self, Console},
        run_dir::RunDir,
    },
};

const EMBEDDED_GPUS: u32 = 2;

pub fn run(mut flags: RunFlags) -> Result<Status, Failure> {
    console::start_logging(flags.output.log_level);
    let (builder, open_loop, stress) = prepare(&mut flags)?;
    let (workers, _embedded) = workers_or_embedded(&mut flags.fleet)?;
    let mut builder = builder.workers(workers);

    let settings = serde_json::to_value(&flags).map_err(Failure::bad_input)?;
    let (output, errors) = (&flags.output, WriteErrors::default());
    if let Some(folder) = &output.out {
        builder = builder.observer(RunDir::claim(
            folder,
            output.overwrite,
            settings.clone(),
            errors.clone(),
        )?);
    }
    if let Some(file) = &output.log_actions {
        builder = builder.observer(ActionLog::claim(file, output.overwrite, errors.clone())?);
    }
    builder = builder.observer(Console::new(&flags, settings));

    let interrupt = Interrupt::install()?;
    let summary = match open_loop {
        Some(policy) => execute(builder, policy, &interrupt)?.0,
        None => execute(builder, stress, &interrupt)?.0,
    };
    console::echo_failure(&summary, output.format);
    errors.into_result()?;
    Ok(if summary.verdict == Verdict::Pass { Status::Passed } else { Status::Failed })
}

/// Finds what [`run`] would refuse, without connecting or writing.
pub fn check(mut flags: RunFlags) -> Result<(), Failure> {
    let (builder, ..) = prepare(&mut flags)?;
    Ok(builder.workers(flags.fleet.resolve_workers()?).build().map(drop)?)
}

fn prepare(flags: &mut RunFlags) -> Result<(Builder, Option<OpenLoop>, Stress), Failure> {
    if flags.load.no_infer && (flags.verdict.verify || flags.load.send_inputs) {
        return Err(Failure::bad_input(
            "--verify and --send-inputs need Infers, so they cannot go with --no-infer",
        ));
    }
    flags.load.resolve(&flags.fleet.resolve_workers()?)?;
    let (open_loop, stress) = (flags.open_loop()?, flags.load.stress(flags.length.cycles)?);
    if flags.length.cycles.is_some() && (open_loop.is_some() || flags.load.is_read_only()) {
        return Err(Failure::bad_input(
            "--cycles needs churn: a closed loop, and on a server --model or --all-models",
        ));
    }
    let builder = flags.length.apply(flags.load.apply(flags.fleet.builder()));
    Ok((flags.verdict.apply(builder)?, open_loop, stress))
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
    console::say("no --workers given: stressing an embedded simulated worker".into());
    Ok((vec![server.address().into()], Some(server)))
}

/// Runs a policy to its end on this thread.
pub fn execute<P: Policy>(
    builder: Builder,
    policy: P,
    interrupt: &Interrupt,
) -> Result<(Summary, P), Failure> {
    drive(builder.build()?, policy, interrupt)
}

/// [`execute`], for a caller that needs the controller first.
pub fn drive<P: Policy>(
    controller: Controller,
    policy: P,
    interrupt: &Interrupt,
) -> Result<(Summary, P), Failure> {
    interrupt.watch(controller.stopper());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Failure::could_not_start)?;
    // As a task, since waking the future of `block_on` itself costs a system call each time.
    let outcome = runtime.block_on(runtime.spawn(controller.run(policy)));
    // A name lookup that hangs should not hold up the exit.
    runtime.shutdown_background();
    Ok(outcome.map_err(Failure::failed)??)
}
