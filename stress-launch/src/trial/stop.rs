//! Ends a trial from outside its controller.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::{
    controller::DRAIN_LIMIT,
    inspect, local,
    process::{self, TICK},
    slurm::{self, Queue, job_state::Stage},
    store::{Mode, Phase, RunStatus, State, Trial},
};
use crate::{
    Failure, Status,
    messages::{print, say},
};

pub const STOPPED: &str = "it was stopped";
/// Time for the controller to drain its case and stop its workers.
const TIMEOUT: Duration = DRAIN_LIMIT.saturating_mul(2);

pub fn stop(trial: &Trial) -> Result<Status, Failure> {
    let is_running = has_controller(trial)?;
    if is_running {
        say(format!("stopping trial {:?}", trial.name()));
        drain(trial, || false)?;
    }
    let reason = if is_running { STOPPED.into() } else { unannounced_end(trial) };
    let state = clean_up(trial, reason)?;
    print(inspect::outcome(trial, &state));
    Ok(Status::Passed)
}

/// Whether the controller runs, or may yet.
pub fn has_controller(trial: &Trial) -> Result<bool, Failure> {
    Ok(match trial.plan.mode {
        Mode::Local | Mode::Ssh => local::controller(trial)?.is_some(),
        Mode::Slurm => Queue::read(trial)?.has_controller(),
    })
}

/// Asks the controller to end the trial, and waits until it has or `is_impatient`.
pub fn drain(trial: &Trial, mut is_impatient: impl FnMut() -> bool) -> Result<(), Failure> {
    let pause = match trial.plan.mode {
        Mode::Local | Mode::Ssh => {
            local::controller(trial)?.map_or(Ok(()), |process| process.signal(Signal::SIGTERM))?;
            TICK
        }
        Mode::Slurm => {
            let queue = Queue::read(trial)?;
            let running = queue.controller().filter(|job| job.stage() == Stage::Running);
            // One that has not begun, or is paused, has nothing that it could drain.
            match running.filter(|job| job.state == "RUNNING").map(slurm::ask_to_stop) {
                Some(Ok(())) => Duration::from_secs(1),
                None | Some(Err(_)) => return Ok(()),
            }
        }
    };
    process::wait_until(TIMEOUT, pause, || {
        is_impatient() || matches!(has_controller(trial), Ok(false))
    });
    Ok(())
}

/// Ends whatever still runs. If the controller never gave a verdict, the trial fails for `reason`.
pub fn clean_up(trial: &Trial, reason: String) -> Result<State, Failure> {
    match trial.plan.mode {
        Mode::Local | Mode::Ssh => {
            if let Some(controller) = local::controller(trial)? {
                controller.signal(Signal::SIGKILL)?;
                process::wait_until(local::STOP_LIMIT, TICK, || !controller.is_alive());
            }
            local::await_keepers(trial)?;
        }
        Mode::Slurm => slurm::cancel_and_wait(trial, |_| true)?,
    }
    let mut state = trial.state()?;
    if state.phase != Phase::Ended {
        close(&mut state, reason);
        trial.save(&state)?;
    }
    Ok(state)
}

/// Completes the state of a trial whose controller has gone.
pub fn close(state: &mut State, reason: String) {
    state.phase = Phase::Ended;
    if state.verdict.is_none() {
        (state.verdict, state.reason) = (Some(RunStatus::Fail), Some(reason));
    }
    for case in state.cases.iter_mut().filter(|case| **case == RunStatus::Running) {
        *case = RunStatus::Fail;
    }
}

pub fn unannounced_end(trial: &Trial) -> String {
    let queue = (trial.plan.mode == Mode::Slurm).then(|| Queue::read(trial).ok()).flatten();
    let job = queue.as_ref().and_then(Queue::controller);
    let job = job.map(|job| format!("; its job is {}", job.describe())).unwrap_or_default();
    let was_cancelled = job.contains("CANCELLED");
    let hint = match queue.is_some() && !was_cancelled && !trial.controller_log().exists() {
        true => format!("; it wrote no log, so check that its node can see {:?}", trial.folder),
        false => String::new(),
    };
    format!("the controller ended without a verdict{job}{hint}")
}
