//! A case on the workers that are there, and the process that runs one controller's share of it.

use std::{
    io,
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::{
    process::{self, TICK},
    roster::Live,
    store::Trial,
};
use crate::experiment::Experiment;

/// How long a case has to end by a signal that Slurm probably sent it too. A second signal would
/// make it exit without draining.
const SLURM_SIGNAL_WAIT: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub trial: String,
    pub case: usize,
    /// For each planned worker, how to reach it if it is live.
    pub workers: Vec<Option<Live>>,
    pub is_draining: bool,
}

/// How a share's process ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub code: Option<i32>,
    /// Such as `was killed by SIGKILL`.
    pub how: String,
}

impl Ending {
    pub fn of(exit: ExitStatus) -> Self {
        Self { code: exit.code(), how: process::describe_exit(exit) }
    }

    pub fn abrupt(how: impl Into<String>) -> Self {
        Self { code: None, how: how.into() }
    }

    pub fn could_not_start(&self) -> bool {
        matches!(self.code, Some(2 | 3))
    }

    pub fn has_verdict(&self) -> bool {
        matches!(self.code, Some(0 | 1))
    }
}

impl Assignment {
    /// One for each controller, unless too few workers are left.
    pub fn shares(&self, trial: &Trial) -> usize {
        self.workers.iter().flatten().count().min(trial.controllers())
    }

    pub fn spawn(&self, trial: &Trial, share: usize) -> io::Result<Child> {
        let Experiment { cases, groups, .. } = &trial.plan.experiment;
        let is_present = |place| matches!(self.workers.get(place), Some(Some(_)));
        let case = cases.get(self.case).ok_or(io::Error::other("there is no such case"))?;
        let case = case.on_workers(groups, is_present);
        let results = trial.share_results(self.case, share);
        std::fs::create_dir_all(&results)?;
        let mut command = Command::new(&trial.plan.program);
        command.current_dir(&trial.plan.working_folder);
        command.args(case.words().map(|flag| match flag.split_once('=') {
            Some((log @ ("--log-actions" | "--log-requests"), file)) => {
                format!("{log}={}", results.join(file).display())
            }
            _ => flag.into(),
        }));
        // One word each: a path may hold a comma, which `--workers=@FILE` would split at.
        for Live { address, alias, .. } in self.workers.iter().flatten() {
            command.arg(format!("--workers={}", alias.as_ref().unwrap_or(address)));
            command.args(alias.iter().map(|alias| format!("--route={alias}={address}")));
        }
        command.args(trial.secret_file().map(|it| format!("--secret-file={}", it.display())));
        command.arg(format!("--out={}", results.display()));
        if trial.controllers() > 1 {
            command.arg(format!("--share={share}/{}", self.shares(trial)));
            process::log_to(&mut command, &trial.share_log(share))?;
        }
        process::isolate(&mut command, Some(Signal::SIGTERM));
        command.spawn()
    }
}

/// Has a case drain. `is_job_ending` says that Slurm has probably told it to already.
pub fn ask_to_drain(case: &mut Child, is_job_ending: bool) {
    let limit = if is_job_ending { SLURM_SIGNAL_WAIT } else { Duration::ZERO };
    if !process::wait_until(limit, TICK, || process::has_exited(case)) {
        process::signal_child(case.id(), Signal::SIGTERM);
    }
}

/// Kills a case that has not ended.
pub fn reap(case: &mut Child) -> Ending {
    if !process::has_exited(case) {
        process::signal_group(case.id(), Signal::SIGKILL);
    }
    case.wait().map_or_else(|error| Ending::abrupt(format!("was lost: {error}")), Ending::of)
}
