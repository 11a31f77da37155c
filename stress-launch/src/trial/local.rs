//! A local trial's processes. Each is tied to its parent: launcher, controller, supervisor, worker.

use std::{
    process::{Child, Command},
    time::Duration,
};

use nix::sys::signal::Signal;

use super::{
    order,
    process::{self, Process, TICK},
    store::{self, Trial},
};
use crate::Failure;

/// Time for supervisors to take their workers down.
pub const STOP_LIMIT: Duration = order::GRACE.saturating_mul(4);

pub fn spawn_controller(trial: &Trial, is_detached: bool) -> Result<Child, Failure> {
    let mut command = Command::new(&trial.plan.program);
    command.arg("trial-controller").arg(&trial.folder);
    process::isolate(&mut command, (!is_detached).then_some(Signal::SIGTERM));
    let mut child = process::log_to(&mut command, &trial.controller_log())
        .and_then(|()| command.spawn())
        .map_err(|error| {
            Failure::could_not_start(format!("cannot start the controller: {error}"))
        })?;
    let record = Process::of(child.id()).map(|it| store::write(&trial.local_controller(), &it));
    if let Some(Err(failure)) = record {
        let _ = child.kill().and_then(|()| child.wait());
        return Err(failure);
    }
    Ok(child)
}

/// `None` if it is not running.
pub fn controller(trial: &Trial) -> Result<Option<Process>, Failure> {
    let Ok(process) = store::read::<Process>(&trial.local_controller()) else { return Ok(None) };
    if process.host != process::host_name() && trial.state()?.phase != store::Phase::Ended {
        return Err(Failure::bad_input(format!("this trial is local to {:?}", process.host)));
    }
    Ok(Some(process).filter(Process::is_alive))
}

pub fn spawn_keeper(trial: &Trial, group: usize, index: u32) -> std::io::Result<Child> {
    let mut command = Command::new(&trial.plan.program);
    command.arg("trial-worker").arg(&trial.folder).args([group.to_string(), index.to_string()]);
    process::isolate(&mut command, Some(Signal::SIGTERM));
    process::log_to(&mut command, &trial.worker_log(group, index))?;
    command.spawn()
}

/// Waits out the supervisors of a controller that has gone, which the kernel has told to stop.
pub fn await_keepers(trial: &Trial) -> Result<(), Failure> {
    let ready = trial.workers().filter_map(|(group, index)| trial.ready(group, index));
    let mut left: Vec<_> = ready.collect();
    let are_gone = || {
        left.retain(|ready| ready.supervisor.is_alive());
        left.is_empty()
    };
    process::wait_until(STOP_LIMIT, TICK, are_gone);
    left.iter().try_for_each(|ready| {
        process::signal_group(ready.pid, Signal::SIGKILL);
        ready.supervisor.signal(Signal::SIGKILL)
    })
}
