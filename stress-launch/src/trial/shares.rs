//! A case that is under way: a share for each controller, and then their merge.
//!
//! On Slurm the secondaries run all shares but the first. Elsewhere all are this process's children.

use std::{
    path::{Path, PathBuf},
    process::{Child, Command},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde::Deserialize;
use stress_controller::report::Verdict;

use super::{
    assignment::{self, Assignment, Ending},
    controller::DRAIN_LIMIT,
    logs,
    process::{self, TICK},
    roster::Roster,
    secondary::Record,
    store::{self, Mode, Trial},
};
use crate::{Failure, messages::print};

const RECORD_CHECK: Duration = Duration::from_millis(500);

pub struct Shares<'a> {
    trial: &'a Trial,
    assignment: Assignment,
    /// Those of the first shares.
    children: Vec<Child>,
    endings: Vec<Option<Ending>>,
    checked: Instant,
}

impl<'a> Shares<'a> {
    pub fn start(trial: &'a Trial, assignment: Assignment) -> Result<Self, Failure> {
        let (count, case) = (assignment.shares(trial), assignment.case);
        let (children, endings) = (Vec::new(), vec![None; count]);
        let mut shares = Self { trial, assignment, children, endings, checked: Instant::now() };
        for share in 0..if trial.plan.mode == Mode::Slurm { 1 } else { count } {
            let child = shares.assignment.spawn(trial, share).map_err(|error| {
                shares.children.iter_mut().for_each(|child| drop(assignment::reap(child)));
                Failure::could_not_start(format!("cannot start case {case}: {error}"))
            })?;
            shares.children.push(child);
        }
        if let Err(failure) = shares.publish() {
            shares.children.iter_mut().for_each(|child| drop(assignment::reap(child)));
            return Err(failure);
        }
        if trial.controllers() > 1 {
            let logs = trial.command_line("logs");
            print(format!("{count} controller(s) share it; to watch them: {logs} --follow"));
        }
        Ok(shares)
    }

    fn publish(&self) -> Result<(), Failure> {
        match self.children.len() < self.endings.len() {
            true => store::write(&self.trial.assignment(), &self.assignment),
            false => Ok(()),
        }
    }

    /// Looks for update, and returns whether all have ended.
    pub fn poll(&mut self) -> bool {
        for (child, ending) in self.children.iter_mut().zip(&mut self.endings) {
            if ending.is_none() && process::has_exited(child) {
                *ending = Some(assignment::reap(child));
            }
        }
        if self.checked.elapsed() >= RECORD_CHECK {
            self.read_records();
        }
        self.endings.iter().all(Option::is_some)
    }

    fn read_records(&mut self) {
        let secondaries = self.endings.iter_mut().enumerate().skip(self.children.len());
        for (share, ending) in secondaries.filter(|(_, ending)| ending.is_none()) {
            let done = Record::read(self.trial, share).and_then(|record| record.done);
            *ending = done.filter(|&(case, _)| case == self.assignment.case).map(|(_, it)| it);
        }
        self.checked = Instant::now();
    }

    /// Whether one has ended with no verdict, so that the case cannot pass.
    pub fn is_broken(&self) -> bool {
        self.endings.iter().flatten().any(|ending| !ending.has_verdict())
    }

    pub fn have_passed(&self) -> bool {
        self.endings.iter().flatten().all(|ending| ending.code == Some(0))
    }

    /// Ends those that still run. `is_job_ending` says that Slurm is ending this job.
    pub fn drain(&mut self, roster: &mut Roster<'_>, is_job_ending: bool) {
        self.assignment.is_draining = true;
        if let Err(failure) = self.publish() {
            tracing::warn!("{failure}");
        }
        self.children.iter_mut().for_each(|child| assignment::ask_to_drain(child, is_job_ending));
        process::wait_until(DRAIN_LIMIT, TICK, || {
            for (share, cause) in roster.lost_deputies() {
                if let Some(None) = self.endings.get(share) {
                    self.read_records();
                    self.endings[share].get_or_insert(Ending::abrupt(cause));
                }
            }
            self.poll()
        });
        for (child, ending) in self.children.iter_mut().zip(&mut self.endings) {
            ending.get_or_insert_with(|| assignment::reap(child));
        }
    }

    /// How the case as a whole ended. Only the merge has the fleet's verdict.
    pub fn finish(self) -> Ending {
        let (trial, case) = (self.trial, self.assignment.case);
        let undrained = || Ending::abrupt("did not drain in time");
        let mut endings =
            Vec::from_iter(self.endings.into_iter().map(|it| it.unwrap_or_else(undrained)));
        if trial.controllers() == 1 {
            return endings.remove(0);
        }
        let folders =
            Vec::from_iter((0..endings.len()).map(|share| trial.share_results(case, share)));
        let mut troubles = Vec::new();
        for (share, (ending, folder)) in endings.into_iter().zip(&folders).enumerate() {
            // A run that passed exits with 1 only if it could not store all its results.
            if !ending.has_verdict() || (ending.code == Some(1) && has_passed(folder)) {
                print(format!("the share of controller {share} {}", ending.how));
                print(logs::quoted_tail(&trial.share_log(share)));
                troubles.push(ending);
            }
        }
        let merged = merge(trial, case, folders);
        troubles.into_iter().max_by_key(Ending::could_not_start).unwrap_or(merged)
    }
}

fn has_passed(folder: &Path) -> bool {
    #[derive(Deserialize)]
    struct Stored {
        verdict: Verdict,
    }
    store::read(&folder.join("summary.json")).is_ok_and(|it: Stored| it.verdict == Verdict::Pass)
}

/// The merge itself finds out which shares are missing.
fn merge(trial: &Trial, case: usize, mut folders: Vec<PathBuf>) -> Ending {
    folders.retain(|it| it.join("intervals.jsonl").metadata().is_ok_and(|file| file.len() > 0));
    if folders.is_empty() {
        return Ending::abrupt("stored no results");
    }
    let mut command = Command::new(&trial.plan.program);
    command.arg("merge").args(folders).arg("--out").arg(trial.case_results(case));
    process::isolate(&mut command, Some(Signal::SIGTERM));
    match command.status().map(Ending::of) {
        Ok(ending) if ending.has_verdict() => ending,
        Ok(ending) => Ending::abrupt(format!("could not be merged: the merge {}", ending.how)),
        Err(error) => Ending::abrupt(format!("could not be merged: {error}")),
    }
}
