//! Talks to Slurm through its commands' plain text, which every version has.
//!
//! Jobs are found by name, which holds the trial's random id. So a job whose id was never written
//! down is still found, and one that merely reuses an id is left alone.

pub mod job_state;
pub mod submit;

use std::{
    collections::BTreeSet,
    io::{self, Read, Seek},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    time::Duration,
};

use self::job_state::Stage;
use super::{process, store::Trial};
use crate::{Failure, experiment::slug, text::shell_line};

/// Slurm's default `MaxArraySize` allows no more.
const ARRAY_SIZE: u32 = 1000;
/// Slurm's commands retry for some minutes while its controller fails over.
const COMMAND_LIMIT: Duration = Duration::from_secs(300);
/// Over Slurm's default `KillWait`, and a usual epilog.
const CANCEL_LIMIT: Duration = Duration::from_secs(90);

/// A user's defaults could hide jobs from the listing, spare them, make sbatch wait, give GPUs to
/// the controller, signal it, or keep the environment from the workers. Each is a prefix.
const MISLEADING_VARIABLES: [&str; 12] = [
    "SQUEUE_",
    "SCANCEL_",
    "SINFO_",
    "SBATCH_ARRAY_INX",
    "SBATCH_CLUSTERS",
    "SBATCH_ERROR",
    "SBATCH_EXPORT",
    "SBATCH_GPUS",
    "SBATCH_GRES",
    "SBATCH_SIGNAL",
    "SBATCH_WAIT",
    "SLURM_EXPORT_ENV",
];

/// Only a job of its own can hold a worker to its node.
fn array_size(trial: &Trial) -> u32 {
    if trial.plan.node_of(0, 0).is_some() { 1 } else { ARRAY_SIZE }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Controller,
    /// One array, whose tasks are numbered as their shares are.
    Secondaries,
    /// One array: up to [`array_size`] of a group's workers.
    Workers {
        group: usize,
        first: u32,
    },
}

impl Role {
    pub fn all(trial: &Trial) -> impl Iterator<Item = Self> {
        let firsts = trial.workers().filter(|(_, index)| index % array_size(trial) == 0);
        let arrays = firsts.map(|(group, first)| Self::Workers { group, first });
        let secondaries = trial.secondaries().next().map(|_| Self::Secondaries);
        std::iter::once(Self::Controller).chain(secondaries).chain(arrays)
    }

    fn job_name(self, trial: &Trial) -> String {
        let role = match self {
            Self::Controller => "controller".into(),
            Self::Secondaries => "controllers".into(),
            Self::Workers { group, first } => {
                format!("{}.{first}", slug(&trial.plan.experiment.groups[group].name))
            }
        };
        format!("{}.{role}.{}", slug(&trial.plan.name), trial.plan.id)
    }
}

#[derive(Debug)]
pub struct Job {
    pub role: Role,
    /// The whole array's, for one of its tasks.
    pub id: String,
    /// `None` also for the tasks of an array that were cancelled while they waited.
    pub task: Option<u32>,
    pub state: String,
    pub node: String,
    reason: String,
}

impl Job {
    pub fn stage(&self) -> Stage {
        job_state::lookup(&self.state).0
    }

    /// Such as `PENDING (Resources)` or `TIMEOUT (it reached its time limit)`.
    pub fn describe(&self) -> String {
        let reason = Some(self.reason.as_str()).filter(|&reason| reason != "None");
        match (job_state::lookup(&self.state), reason) {
            ((Stage::Waiting, _), Some(reason)) => format!("{} ({reason})", self.state),
            (_, Some(reason)) if self.state == "FAILED" => format!("FAILED ({reason})"),
            ((_, ""), _) => self.state.clone(),
            ((_, meaning), _) => format!("{} ({meaning})", self.state),
        }
    }
}

/// This trial's jobs. Slurm forgets one some minutes after it ends.
#[derive(Debug, Default)]
pub struct Queue {
    pub jobs: Vec<Job>,
    array_size: u32,
}

impl Queue {
    pub fn read(trial: &Trial) -> Result<Self, Failure> {
        let roles: Vec<_> = Role::all(trial).map(|role| (role.job_name(trial), role)).collect();
        let names: Vec<_> = roles.iter().map(|(name, _)| name.as_str()).collect();
        let names = format!("--name={}", names.join(","));
        let format = "--format=%j|%F|%K|%T|%N|%r";
        let listing =
            call(&["squeue", "--noheader", "--all", "-r", "--states=all", &names, format])?;
        let job = |line: &str| {
            let fields: Vec<_> = line.trim().splitn(6, '|').collect();
            let [name, id, task, state, node, reason] = fields[..] else { return None };
            Some(Job {
                role: roles.iter().find(|(known, _)| known == name)?.1,
                id: id.into(),
                task: task.parse().ok(),
                state: state.into(),
                node: node.into(),
                reason: reason.into(),
            })
        };
        let mut jobs: Vec<_> = listing.lines().filter_map(job).collect();
        jobs.sort_by_key(|job| job.task.unwrap_or(u32::MAX));
        Ok(Self { jobs, array_size: array_size(trial) })
    }

    pub fn controller(&self) -> Option<&Job> {
        self.jobs.iter().find(|job| job.role == Role::Controller)
    }

    /// Whether the controller runs, or may yet.
    pub fn has_controller(&self) -> bool {
        self.controller().is_some_and(|job| job.stage() < Stage::Ending)
    }

    pub fn worker(&self, group: usize, index: u32) -> Option<&Job> {
        let task = index.checked_rem(self.array_size)?;
        self.task(Role::Workers { group, first: index - task }, task)
    }

    pub fn secondary(&self, share: usize) -> Option<&Job> {
        self.task(Role::Secondaries, share as u32)
    }

    fn task(&self, role: Role, task: u32) -> Option<&Job> {
        let from = self.jobs.partition_point(|job| job.task.is_some_and(|other| other < task));
        let mut own = self.jobs[from..].iter().take_while(|job| job.task == Some(task));
        let mut folded = self.jobs.iter().rev().take_while(|job| job.task.is_none());
        own.find(|job| job.role == role).or_else(|| folded.find(|job| job.role == role))
    }
}

fn cancel<'a>(jobs: impl Iterator<Item = &'a Job>) -> Result<(), Failure> {
    let ids: BTreeSet<_> =
        jobs.filter(|job| job.stage() < Stage::Ended).map(|job| &*job.id).collect();
    if !ids.is_empty() {
        call(&["scancel", "--quiet"].into_iter().chain(ids).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// A controller whose node failed cancels nothing, so the other jobs look now and then.
pub fn cancel_all_if_orphaned(trial: &Trial, log: impl FnOnce(&'static str)) {
    if let Ok(queue) = Queue::read(trial)
        && !queue.has_controller()
    {
        log("stressctl: the controller's job has ended");
        let _ = cancel(queue.jobs.iter());
    }
}

/// Cancels jobs until the queue shows them gone, since `scancel`'s success proves nothing.
pub fn cancel_and_wait(trial: &Trial, is_meant: impl Fn(&Job) -> bool) -> Result<(), Failure> {
    let mut left = Ok(BTreeSet::new());
    let mut pause = Duration::from_millis(200);
    process::wait_until(CANCEL_LIMIT, Duration::ZERO, || {
        left = Queue::read(trial).and_then(|Queue { mut jobs, .. }| {
            jobs.retain(|job| is_meant(job) && job.stage() < Stage::Ended);
            cancel(jobs.iter().filter(|job| job.stage() < Stage::Ending))?;
            Ok(jobs.iter().map(|job| format!("{} is {}", job.id, job.describe())).collect())
        });
        let are_gone = left.as_ref().is_ok_and(BTreeSet::is_empty);
        if !are_gone {
            std::thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_secs(5));
        }
        are_gone
    });
    match Vec::from_iter(left?) {
        left if left.is_empty() => Ok(()),
        left => Err(Failure::failed(format!("jobs are still in the queue: {}", left.join(", ")))),
    }
}

/// Asks a running controller to drain, without signalling the case that it runs.
pub fn ask_to_stop(controller: &Job) -> Result<(), Failure> {
    call(&["scancel", "--quiet", "--batch", "--signal=USR1", &controller.id]).map(drop)
}

/// Jobs go to the cluster that `squeue` and `scancel` ask, so a wish for another cannot be met.
pub fn refuse_other_clusters() -> Result<(), Failure> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let asked = variable("SLURM_CLUSTERS");
    let Some(submitted) = variable("SBATCH_CLUSTERS").or(asked.clone()) else { return Ok(()) };
    let is_followed = match asked {
        Some(asked) => asked == submitted && asked != "all" && !asked.contains(','),
        None => call(&["scontrol", "show", "config"])?
            .lines()
            .any(|line| line.split_whitespace().eq(["ClusterName", "=", &submitted])),
    };
    is_followed.then_some(()).ok_or_else(|| {
        Failure::bad_input(format!(
            "jobs on {submitted:?} could not be followed or stopped; \
             unset SBATCH_CLUSTERS, and name at most one cluster in SLURM_CLUSTERS"
        ))
    })
}

/// Runs one of Slurm's commands, with no shell, and returns its standard output.
pub fn call(words: &[impl AsRef<str>]) -> Result<String, Failure> {
    tracing::debug!("{}", shell_line(words));
    let program = words[0].as_ref();
    let mut command = Command::new(program);
    // In a group of its own, so that Ctrl-C cannot cut a submission off between request and answer.
    command.args(words[1..].iter().map(AsRef::as_ref)).stdin(Stdio::null()).process_group(0);
    for (name, _) in std::env::vars_os() {
        if MISLEADING_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    capture(command).map_err(|error| {
        Failure::could_not_start(match error.kind() {
            io::ErrorKind::NotFound => {
                format!("{program} is not on the PATH: is this a Slurm node?")
            }
            _ => format!("{program} failed: {error}"),
        })
    })
}

fn capture(mut command: Command) -> io::Result<String> {
    let temporary = || tempfile::tempfile().map_err(io::Error::other);
    let (stdout, stderr) = (temporary()?, temporary()?);
    let mut child = command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let has_exited = || !matches!(child.try_wait(), Ok(None));
    if !process::wait_until(COMMAND_LIMIT, Duration::from_millis(10), has_exited) {
        child.kill().and_then(|()| child.wait())?;
        return Err(io::Error::other(format!("no answer in {COMMAND_LIMIT:?}")));
    }
    let text = |mut file: std::fs::File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
        io::Result::Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    };
    if child.wait()?.success() { text(stdout) } else { Err(io::Error::other(text(stderr)?)) }
}
