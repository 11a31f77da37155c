//! Keeps one of a trial's workers, here or over ssh, and publishes its address and its end.

use std::{
    fs::File,
    io::Write,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{
    network::Host,
    order::{self, Owner},
    process::{self, Process},
    remote::{Remote, Transport},
    secret, slurm,
    store::{self, ENDED, Ended, Mode, READY, Ready, Trial},
    worker_command,
};
use crate::{Failure, Status};

const CONTROLLER_CHECK: Duration = Duration::from_secs(15);

struct Supervisor<'a> {
    trial: &'a Trial,
    group: usize,
    index: u32,
    log: &'a File,
    stop: CancellationToken,
    checked: Instant,
}

pub fn run(
    trial: &Trial,
    group: usize,
    first_index: u32,
    stop: CancellationToken,
) -> Result<Status, Failure> {
    let task = std::env::var("SLURM_ARRAY_TASK_ID").ok().filter(|_| trial.plan.mode == Mode::Slurm);
    let index = first_index.saturating_add(task.and_then(|task| task.parse().ok()).unwrap_or(0));
    if !trial.workers().any(|worker| worker == (group, index)) {
        let problem = format!("the trial has no worker {index} in group {group}");
        return Err(Failure::bad_input(problem));
    }
    let path = trial.worker_log(group, index);
    let log = process::append_to(&path).map_err(|error| store::cannot("write", &path, error))?;
    let mut supervisor =
        Supervisor { trial, group, index, log: &log, stop, checked: Instant::now() };

    let cause = supervisor.keep().unwrap_or_else(|failure| failure.message);
    let _ = writeln!(&log, "stressctl: the worker {cause}");
    let ended = Ended { trial: trial.plan.id.clone(), cause };
    store::write(&trial.worker_record(group, index, ENDED), &ended)?;
    Ok(if supervisor.stop.is_cancelled() { Status::Passed } else { Status::Failed })
}

impl Supervisor<'_> {
    /// Returns how the worker ended.
    fn keep(&mut self) -> Result<String, Failure> {
        let (plan, log) = (&self.trial.plan, self.log);
        let mut order = worker_command::order(self.trial, self.group, self.index);
        let Some(node) = plan.node_of(self.group, self.index).filter(|_| plan.mode == Mode::Ssh)
        else {
            return order.run(&Host::own(plan.mode), log, self);
        };
        let text = order.secret.as_ref().map(secret::Source::text).transpose();
        order.secret = text.map_err(order::cannot_start)?.map(secret::Source::Text);
        let binary =
            plan.binary.as_ref().ok_or_else(|| order::cannot_start("no program to copy"))?;
        Remote { transport: Transport::Ssh(node.into()), binary, order: &order, log: Some(log) }
            .run(self)
    }

    /// Only a few workers ask, to spare Slurm.
    fn stop_all_if_orphaned(&self) {
        if self.trial.plan.mode == Mode::Slurm && self.index % 100 < 2 {
            slurm::cancel_all_if_orphaned(self.trial, |line| drop(writeln!(&*self.log, "{line}")));
        }
    }
}

impl Owner for Supervisor<'_> {
    fn wants_it_stopped(&mut self) -> bool {
        if self.checked.elapsed() >= CONTROLLER_CHECK {
            self.stop_all_if_orphaned();
            self.checked = Instant::now();
        }
        self.stop.is_cancelled()
    }

    fn listening(&mut self, mut address: String, pid: u32) -> Result<(), Failure> {
        if self.trial.plan.experiment.groups[self.group].http && !address.contains("://") {
            address.insert_str(0, "http://");
        }
        if let Err(error) = address.parse::<stress_controller::Endpoint>() {
            return Err(Failure::failed(format!("announced a bad address: {error}")));
        }
        let supervisor = Process::of(std::process::id())
            .ok_or_else(|| Failure::failed("cannot be tracked without /proc"))?;
        let ready = Ready { trial: self.trial.plan.id.clone(), address, pid, supervisor };
        store::write(&self.trial.worker_record(self.group, self.index, READY), &ready)
    }
}
