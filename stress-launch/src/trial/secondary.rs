//! On Slurm, the job of each controller but the first. It runs its share of whichever case the
//! first assigns, and is cancelled with the workers.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{
    assignment::{self, Assignment, Ending},
    controller::DRAIN_LIMIT,
    process::{self, TICK},
    slurm,
    store::{self, Trial},
};
use crate::{Failure, Status, messages::print};

/// The shares of a case begin within this of each other.
const ASSIGNMENT_CHECK: Duration = Duration::from_millis(200);
const CONTROLLER_CHECK: Duration = Duration::from_secs(15);

/// A secondary has come.
#[derive(Serialize, Deserialize)]
pub struct Record {
    trial: String,
    /// The last case that it ran, and how that ended.
    pub done: Option<(usize, Ending)>,
}

impl Record {
    pub fn read(trial: &Trial, share: usize) -> Option<Self> {
        let record = store::read(&trial.secondary_record(share)).ok();
        record.filter(|record: &Self| record.trial == trial.plan.id)
    }
}

struct Secondary<'a> {
    trial: &'a Trial,
    share: usize,
    stop: CancellationToken,
    checked: Instant,
}

pub fn run(trial: &Trial, stop: CancellationToken) -> Result<Status, Failure> {
    let task = std::env::var("SLURM_ARRAY_TASK_ID").ok().and_then(|task| task.parse().ok());
    let share = task.filter(|task| (1..trial.controllers()).contains(task));
    let share = share.ok_or_else(|| Failure::bad_input("this job is none of the controllers"))?;
    let mut secondary = Secondary { trial, share, stop, checked: Instant::now() };
    let mut record = Record { trial: trial.plan.id.clone(), done: None };
    store::write(&trial.secondary_record(share), &record)?;
    print(format!("controller {share} is on {}", process::host_name()));
    while !secondary.stop.is_cancelled() {
        let last = record.done.as_ref().map(|&(case, _)| case);
        let is_new = |it: &Assignment| Some(it.case) > last && share < it.shares(trial);
        if let Some(assignment) = secondary.wait_and_look().filter(is_new) {
            record.done = Some((assignment.case, secondary.run_share(&assignment)));
            store::write(&trial.secondary_record(share), &record)?;
        }
    }
    Ok(Status::Passed)
}

impl Secondary<'_> {
    fn wait_and_look(&mut self) -> Option<Assignment> {
        thread::sleep(ASSIGNMENT_CHECK);
        if self.checked.elapsed() >= CONTROLLER_CHECK {
            slurm::cancel_all_if_orphaned(self.trial, print);
            self.checked = Instant::now();
        }
        let assignment = store::read(&self.trial.assignment()).ok();
        assignment.filter(|it: &Assignment| it.trial == self.trial.plan.id)
    }

    fn run_share(&mut self, assignment: &Assignment) -> Ending {
        if assignment.is_draining {
            return Ending::abrupt("was stopped before it began");
        }
        let mut case = match assignment.spawn(self.trial, self.share) {
            Ok(case) => case,
            Err(error) => {
                return Ending { code: Some(3), how: format!("could not start: {error}") };
            }
        };
        let is_over = |now: Assignment| now.is_draining || now.case != assignment.case;
        while !process::has_exited(&mut case) {
            if self.wait_and_look().is_some_and(is_over) || self.stop.is_cancelled() {
                assignment::ask_to_drain(&mut case, self.stop.is_cancelled());
                process::wait_until(DRAIN_LIMIT, TICK, || process::has_exited(&mut case));
                break;
            }
        }
        assignment::reap(&mut case)
    }
}
