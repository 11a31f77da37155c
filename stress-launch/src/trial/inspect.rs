//! `stressctl status`, and a trial's closing lines.

use std::collections::BTreeMap;

use super::{
    local,
    slurm::{Job, Queue, Role, job_state::Stage},
    stop,
    store::{Mode, Phase, RunStatus, State, Trial},
};
use crate::{
    Failure, Status,
    messages::{print, say},
    text::{columns, ranges},
};

pub fn status(trial: &Trial) -> Result<Status, Failure> {
    let has_ended = trial.state()?.phase == Phase::Ended;
    let queue = match (trial.plan.mode == Mode::Slurm).then(|| Queue::read(trial)).transpose() {
        // Its results can be read where there is no Slurm.
        Err(failure) if has_ended => {
            say(format!("note: {failure}"));
            Queue::default()
        }
        queue => queue?.unwrap_or_default(),
    };
    let controller = match trial.plan.mode {
        Mode::Local | Mode::Ssh => {
            local::controller(trial)?.map(|it| format!("process {}", it.pid))
        }
        Mode::Slurm => queue.controller().filter(|_| queue.has_controller()).map(job_line),
    };
    // Read after the look at the controller, so that one which has just ended is not taken for dead.
    let mut state = trial.state()?;
    if controller.is_none() && state.phase != Phase::Ended {
        stop::close(&mut state, stop::unannounced_end(trial));
    }

    let phase = match state.phase {
        Phase::Submitted => "submitted",
        Phase::WaitingForWorkers => "waiting for workers",
        Phase::Running => "running",
        Phase::Kept => "failed; its workers are kept until `stop` or the time limit",
        Phase::Ended => "ended",
    };
    let controller = controller.or_else(|| queue.controller().map(job_line));
    let mut rows = vec![
        vec!["trial".into(), format!("{} of {}: {phase}", trial.name(), trial.plan.name)],
        vec!["controller".into(), controller.unwrap_or("not running".into())],
    ];
    let secondary =
        |share| Some(vec![format!("controller/{share}"), job_line(queue.secondary(share)?)]);
    rows.extend(trial.secondaries().filter_map(secondary));
    rows.extend(worker_rows(trial, &state, &queue));
    print(columns(rows));
    print(outcome(trial, &state));
    if state.phase == Phase::Ended && queue.jobs.iter().any(|job| job.stage() < Stage::Ending) {
        print(format!("jobs are left; to end them: {}", trial.command_line("stop")));
    }
    Ok(Status::Passed)
}

fn job_line(job: &Job) -> String {
    format!("job {} is {}", job.id, job.describe())
}

/// A row for each set of a group's workers that stand alike.
fn worker_rows(trial: &Trial, state: &State, queue: &Queue) -> Vec<Vec<String>> {
    let mut alike: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    for (group, index) in trial.workers() {
        let (ready, job) = (trial.ready(group, index), queue.worker(group, index));
        let is_alive = match trial.plan.mode {
            Mode::Local | Mode::Ssh => {
                ready.as_ref().map_or(state.phase != Phase::Ended, |r| r.supervisor.is_alive())
            }
            Mode::Slurm => job.is_some_and(|job| job.stage() < Stage::Ending),
        };
        let standing = match ready {
            _ if !is_alive || trial.ended(group, index).is_some() => "ended",
            Some(_) => "listening",
            None => "not yet listening",
        };
        let job = job.map(|job| format!("; {}", job_line(job))).unwrap_or_default();
        alike.entry((group, format!("{standing}{job}"))).or_default().push(index);
    }
    let row = |((group, standing), indices): ((usize, String), Vec<u32>)| {
        let name = &trial.plan.experiment.groups[group].name;
        vec![format!("{name}/{}", ranges(&indices)), standing]
    };
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|((group, _), indices)| (*group, indices[0]));
    alike.into_iter().map(row).collect()
}

/// Why jobs wait, such as `3 workers PENDING (Resources)`. Empty if none does.
pub fn waiting_jobs(queue: &Queue) -> String {
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    let is_waiting = |job: &&Job| job.stage() == Stage::Waiting && job.describe() != "PENDING";
    for job in queue.jobs.iter().filter(is_waiting) {
        let whose = match job.role {
            Role::Controller => None,
            Role::Secondaries => Some("more controller(s)"),
            Role::Workers { .. } => Some("worker(s)"),
        };
        *counts.entry((whose, job.describe())).or_default() += 1;
    }
    let part = |((whose, state), count)| match whose {
        Some(whose) => format!("{count} {whose} {state}"),
        None => format!("the controller {state}"),
    };
    counts.into_iter().map(part).collect::<Vec<_>>().join(", ")
}

/// Lost workers, each case's verdict and results, and the trial's verdict once it has one.
pub fn outcome(trial: &Trial, state: &State) -> String {
    let cases = trial.plan.experiment.cases.iter().zip(&state.cases).enumerate();
    let rows = cases.map(|(number, (case, outcome))| {
        let has_results = !matches!(outcome, RunStatus::NotRun | RunStatus::Skipped);
        let results = has_results.then(|| trial.case_results(number).display().to_string());
        let results = results.unwrap_or_default();
        vec![format!("case {number}"), case.name.clone(), outcome.words().into(), results]
    });
    let mut lines = vec![String::new(), columns(rows.collect())];
    for lost in &state.lost {
        lines.push(format!("lost: {} {}", trial.worker_name(lost.group, lost.index), lost.cause));
    }
    if let Some(verdict) = state.verdict {
        let reason = state.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        lines.push(format!("trial verdict: {}{reason}", verdict.words()));
    }
    lines.join("\n")
}
