//! The process that waits for a trial's workers, runs its cases and ends it.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use humantime::format_duration;
use tokio_util::sync::CancellationToken;

use super::{
    assignment::{Assignment, Ending},
    logs,
    process::{self, TICK},
    roster::{Live, Roster, SHARED_FILES_CHECK},
    secondary::Record,
    shares::Shares,
    slurm::{self, Role},
    stop::STOPPED,
    store::{self, Lost, Mode, Phase, RunStatus, State, Trial},
};
use crate::{Failure, Status, messages::print};

/// How long a case may take to drain before it is killed.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(60);
const JOB_ENDED: &str = "the controller's job was cancelled, preempted or out of time";
const LOG_TAILS_SHOWN: usize = 10;

/// Why a trial ends early.
enum Halt {
    Stopped,
    /// By Slurm, which signals every process of a job.
    Terminated,
    TimeLimit,
    Failed(Failure),
}

struct Controller<'a> {
    trial: &'a Trial,
    state: State,
    roster: Roster<'a>,
    began: Instant,
    /// Since when the time limit counts. Waiting for other machines is not held against it.
    limited_from: Option<Instant>,
    stop: CancellationToken,
    terminate: CancellationToken,
}

/// `stop` lets the case drain, and `terminate` says that the job itself is being ended.
pub fn run(
    trial: &Trial,
    stop: CancellationToken,
    terminate: CancellationToken,
) -> Result<Status, Failure> {
    let state = trial.state()?;
    if state.phase != Phase::Submitted {
        return Err(Failure::bad_input("this trial has run already"));
    }
    let roster = Roster::new(trial);
    let began = Instant::now();
    let limited_from = (trial.plan.mode == Mode::Local).then_some(began);
    let mut controller = Controller { trial, state, roster, began, limited_from, stop, terminate };

    let halt = controller.gather().and_then(|()| controller.run_cases()).err();
    controller.limited_from.get_or_insert_with(Instant::now);
    let verdict = controller.conclude(halt.as_ref());
    let is_worth_keeping = matches!(halt, None | Some(Halt::Failed(_)));
    if verdict != RunStatus::Pass && trial.plan.keep_on_failure && is_worth_keeping {
        controller.keep_workers();
    }
    let stopped = controller.roster.stop_all();
    controller.enter(Phase::Ended).and(stopped)?;
    Ok(verdict.status())
}

impl<'a> Controller<'a> {
    fn gather(&mut self) -> Result<(), Halt> {
        self.enter(Phase::WaitingForWorkers).map_err(Halt::Failed)?;
        let (expected, limit) = (self.roster.awaited(), self.trial.start_timeout());
        print(format!("waiting up to {} for {expected} worker(s)", format_duration(limit)));
        if self.trial.plan.mode != Mode::Slurm {
            let is_stopped = || self.stop.is_cancelled() || self.terminate.is_cancelled();
            self.roster.start_locally(is_stopped).map_err(Halt::Failed)?;
        }
        while self.roster.awaited() > 0 {
            let halt = self.outside_halt();
            let mut lost = self.roster.poll();
            if self.began.elapsed() >= limit || matches!(halt, Some(Halt::TimeLimit)) {
                let time_limit = self.limited_from.map(|_| self.trial.plan.experiment.time_limit());
                let waited = format_duration(limit.min(time_limit.unwrap_or(limit))).to_string();
                lost.extend(self.roster.check());
                lost.extend(self.roster.give_up_waiting(&waited));
            }
            let loss = self.note_losses(lost, Status::CouldNotStart);
            halt.map_or(loss, Err)?;
            thread::sleep(TICK);
        }
        self.gather_deputies()?;
        self.limited_from.get_or_insert_with(Instant::now);
        let came = self.roster.live().iter().flatten().count();
        print(format!("{came} of {expected} worker(s) came"));
        Ok(())
    }

    fn gather_deputies(&mut self) -> Result<(), Halt> {
        let limit = self.trial.start_timeout();
        for share in self.trial.secondaries() {
            while Record::read(self.trial, share).is_none() {
                self.outside_halt()
                    .map_or_else(|| self.check_deputies(Status::CouldNotStart), Err)?;
                if self.began.elapsed() >= limit {
                    let (waited, job) = (format_duration(limit), self.roster.deputys_job(share));
                    let message = format!("controller {share} never came in {waited}{job}");
                    return Err(Halt::Failed(Failure::could_not_start(message)));
                }
                thread::sleep(SHARED_FILES_CHECK);
            }
        }
        Ok(())
    }

    /// A trial cannot go on without one, whatever it makes of workers' errors.
    fn check_deputies(&mut self, status: Status) -> Result<(), Halt> {
        self.roster.lost_deputies().into_iter().next().map_or(Ok(()), |(share, cause)| {
            Err(Halt::Failed(Failure { status, message: format!("controller {share} {cause}") }))
        })
    }

    fn run_cases(&mut self) -> Result<(), Halt> {
        for (number, case) in self.trial.plan.experiment.cases.iter().enumerate() {
            if self.state.cases[number] == RunStatus::Skipped {
                continue;
            }
            let lost = self.roster.check();
            self.outside_halt().map_or_else(|| self.note_losses(lost, Status::Failed), Err)?;
            self.check_deputies(Status::Failed)?;
            let shares = self.spawn_case(number).map_err(Halt::Failed)?;
            // The case is not given these workers, so it cannot find them missing.
            if !self.state.lost.is_empty() && !case.allows_missing_workers() {
                self.state.reason = Some("cases ran without lost workers".into());
            }
            let (ending, halt) = self.await_case(shares);
            let outcome = match ending.code {
                Some(0) => RunStatus::Pass,
                _ if ending.could_not_start() => RunStatus::CouldNotStart,
                _ => RunStatus::Fail,
            };
            self.state.cases[number] = outcome;
            let killed = ending.code.map_or(format!(" (it {})", ending.how), |_| String::new());
            print(format!("== case {number}, {}: {}{killed}", case.name, outcome.words()));
            halt.map_or(Ok(()), Err)?;
        }
        let lost = self.roster.check();
        self.note_losses(lost, Status::Failed)
    }

    fn spawn_case(&mut self, number: usize) -> Result<Shares<'a>, Failure> {
        let (plan, results) = (&self.trial.plan, self.trial.case_results(number));
        let workers = self.roster.live();
        let line = |worker: &Live| format!("{}  # {}\n", worker.address, worker.whose);
        let lines: String = workers.iter().flatten().map(line).collect();
        if lines.is_empty() {
            return Err(Failure::could_not_start("no worker is left"));
        }
        fs::create_dir_all(&results)
            .and_then(|()| fs::write(results.join("workers.txt"), lines))
            .map_err(|error| store::cannot("write in", &results, error))?;
        self.state.cases[number] = RunStatus::Running;
        self.enter(Phase::Running)?;

        print(format!("\n== case {number}, {}", plan.experiment.cases[number].name));
        let assignment =
            Assignment { trial: plan.id.clone(), case: number, workers, is_draining: false };
        Shares::start(self.trial, assignment)
            .inspect_err(|_| self.state.cases[number] = RunStatus::CouldNotStart)
    }

    /// Waits for the case, and drains it first if the trial must end or one share has.
    fn await_case(&mut self, mut shares: Shares<'_>) -> (Ending, Option<Halt>) {
        let halt = loop {
            if shares.poll() {
                let halt = self.outside_halt().filter(|_| !shares.have_passed());
                return (shares.finish(), halt);
            }
            if let Some(halt) = self.outside_halt() {
                break Some(halt);
            }
            let lost = self.roster.poll();
            let losses = self.note_losses(lost, Status::Failed);
            if let Err(halt) = losses.and_then(|()| self.check_deputies(Status::Failed)) {
                break Some(halt);
            }
            if shares.is_broken() {
                break None;
            }
            thread::sleep(TICK);
        };
        shares.drain(&mut self.roster, matches!(halt, Some(Halt::Terminated)));
        (shares.finish(), halt)
    }

    fn outside_halt(&self) -> Option<Halt> {
        if self.terminate.is_cancelled() && self.trial.plan.mode == Mode::Slurm {
            Some(Halt::Terminated)
        } else if self.stop.is_cancelled() || self.terminate.is_cancelled() {
            Some(Halt::Stopped)
        } else {
            (self.limited_from?.elapsed() >= self.trial.plan.experiment.time_limit())
                .then_some(Halt::TimeLimit)
        }
    }

    /// Reports the workers, and ends the trial with `status` unless it is to go on without them.
    fn note_losses(&mut self, lost: Vec<Lost>, status: Status) -> Result<(), Halt> {
        let Some(first) = lost.first() else { return Ok(()) };
        let name = |lost: &Lost| self.trial.worker_name(lost.group, lost.index);
        let others = (lost.len() > 1).then(|| format!(", and {} more were lost", lost.len() - 1));
        let message =
            format!("worker {} {}{}", name(first), first.cause, others.unwrap_or_default());
        for (worker, count) in lost.iter().zip(self.state.lost.len()..) {
            print(format!("worker {} {}", name(worker), worker.cause));
            if count < LOG_TAILS_SHOWN {
                print(logs::quoted_tail(&self.trial.worker_log(worker.group, worker.index)));
            }
        }
        self.state.lost.extend(lost);
        self.trial.save(&self.state).map_err(Halt::Failed)?;
        match self.trial.plan.experiment.ignore_worker_errors {
            true => Ok(()),
            false => Err(Halt::Failed(Failure { status, message })),
        }
    }

    fn conclude(&mut self, halt: Option<&Halt>) -> RunStatus {
        let cases = self.state.cases.iter().map(|case| case.status());
        let losses = self.state.reason.as_ref().map(|_| Status::Failed);
        let limit = format_duration(self.trial.plan.experiment.time_limit());
        let ending = halt.map(|halt| match halt {
            // That is how a case of `duration = "forever"` ends. Any other counts as unfinished.
            Halt::Stopped => (Status::Passed, STOPPED.into()),
            Halt::Terminated => (Status::Failed, JOB_ENDED.into()),
            Halt::TimeLimit => (Status::Failed, format!("it reached its time limit of {limit}")),
            Halt::Failed(failure) => (failure.status, failure.message.clone()),
        });
        let verdict = match cases.chain(losses).chain(ending.as_ref().map(|end| end.0)).max() {
            Some(Status::Passed) => RunStatus::Pass,
            None | Some(Status::Failed) => RunStatus::Fail,
            Some(Status::BadInput | Status::CouldNotStart) => RunStatus::CouldNotStart,
        };
        self.state.reason = ending.map(|end| end.1).or(self.state.reason.take());
        self.state.verdict = Some(verdict);
        verdict
    }

    fn keep_workers(&mut self) {
        process::outlive_parent();
        if !self.trial.secondaries().is_empty()
            && let Err(failure) =
                slurm::cancel_and_wait(self.trial, |it| it.role == Role::Secondaries)
        {
            tracing::warn!("{failure}");
        }
        if self.enter(Phase::Kept).is_ok() {
            while self.outside_halt().is_none() {
                thread::sleep(TICK);
            }
        }
    }

    fn enter(&mut self, phase: Phase) -> Result<(), Failure> {
        self.state.phase = phase;
        self.trial.save(&self.state)
    }
}
