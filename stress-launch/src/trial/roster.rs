//! The controller's view of the workers: which have come, and which are lost.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    process::Child,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::{
    local,
    process::{self, TICK},
    slurm::{self, Queue, Role, job_state::Stage},
    store::{ENDED, Lost, Mode, READY, Ready, Trial},
};
use crate::{Failure, worker_list::node_name};

/// Shared file systems and Slurm's controller are both slow to ask, and used by others.
pub const SHARED_FILES_CHECK: Duration = Duration::from_millis(500);
const QUEUE_CHECK: Duration = Duration::from_secs(5);
/// A job shows why it ended, such as `OUT_OF_MEMORY`, a moment after its worker does.
const FINAL_STATE_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Worker {
    ready: Option<Ready>,
    is_lost: bool,
    /// Except on Slurm.
    supervisor: Option<Child>,
    was_in_queue: bool,
}

/// A worker that listens.
#[derive(Serialize, Deserialize)]
pub struct Live {
    pub address: String,
    /// What results call it, if that is not its address: its node, which outlasts the trial.
    pub alias: Option<String>,
    /// Such as `gpu/3 on node7`.
    pub whose: String,
}

pub struct Roster<'a> {
    trial: &'a Trial,
    workers: BTreeMap<(usize, u32), Worker>,
    queue: Queue,
    deputies_in_queue: HashSet<usize>,
    files_checked: Instant,
    queue_checked: Instant,
}

impl<'a> Roster<'a> {
    pub fn new(trial: &'a Trial) -> Self {
        let workers = trial.workers().map(|id| (id, Worker::default())).collect();
        let now = Instant::now();
        let (queue, deputies_in_queue) = Default::default();
        Self { trial, workers, queue, deputies_in_queue, files_checked: now, queue_checked: now }
    }

    pub fn start_locally(&mut self, is_stopped: impl Fn() -> bool) -> Result<(), Failure> {
        for (&(group, index), worker) in self.workers.iter_mut().take_while(|_| !is_stopped()) {
            let cannot = format!("cannot start worker {}", self.trial.worker_name(group, index));
            let supervisor = local::spawn_keeper(self.trial, group, index);
            worker.supervisor =
                Some(supervisor.map_err(|e| Failure::could_not_start(e).about(cannot))?);
        }
        Ok(())
    }

    /// Looks for update if it is time to, and returns the workers that are newly lost.
    pub fn poll(&mut self) -> Vec<Lost> {
        let pause = match self.trial.plan.mode {
            Mode::Slurm => SHARED_FILES_CHECK,
            Mode::Local | Mode::Ssh => TICK * (1 + self.workers.len() as u32 / 100),
        };
        if self.files_checked.elapsed() < pause { Vec::new() } else { self.check() }
    }

    pub fn check(&mut self) -> Vec<Lost> {
        self.files_checked = Instant::now();
        if self.queue_checked.elapsed() >= QUEUE_CHECK {
            self.read_queue();
        }
        let published = self.published();
        let (trial, mut causes) = (self.trial, Vec::new());
        for (&(group, index), worker) in self.workers.iter_mut().filter(|(_, w)| !w.is_lost) {
            let has = |record| published.contains(&(group, format!("{index}.{record}")));
            if worker.ready.is_none() && has(READY) {
                worker.ready = trial.ready(group, index);
            }
            let exit =
                worker.supervisor.as_mut().and_then(|supervisor| supervisor.try_wait().ok()?);
            let job = self.queue.worker(group, index);
            worker.was_in_queue |= job.is_some();
            let is_job_over = job.map_or(worker.was_in_queue, |job| job.stage() > Stage::Running);
            let is_over = exit.is_some() || is_job_over;

            if let Some(ended) =
                (is_over || has(ENDED)).then(|| trial.ended(group, index)).flatten()
            {
                causes.push((group, index, ended.cause));
            } else if let Some(status) = exit {
                // The kernel has killed the worker itself, but not what the worker started.
                if let Some(ready) = &worker.ready {
                    process::signal_group(ready.pid, Signal::SIGKILL);
                }
                causes.push((group, index, process::describe_exit(status)));
            } else if is_job_over {
                causes.push((group, index, "lost its job".into()));
            }
        }
        self.lose(causes)
    }

    /// Each secondary whose job is over, and what became of it.
    pub fn lost_deputies(&mut self) -> Vec<(usize, String)> {
        if !self.trial.secondaries().is_empty() && self.queue_checked.elapsed() >= QUEUE_CHECK {
            self.read_queue();
        }
        let lost = |share| match self.queue.secondary(share) {
            Some(job) => {
                self.deputies_in_queue.insert(share);
                let is_over = job.stage() > Stage::Running;
                is_over.then(|| (share, format!("lost its job, which is {}", job.describe())))
            }
            None => self.deputies_in_queue.contains(&share).then(|| (share, "lost its job".into())),
        };
        self.trial.secondaries().filter_map(lost).collect()
    }

    /// Such as `; its job is PENDING (Resources)`.
    pub fn deputys_job(&self, share: usize) -> String {
        let job = self.queue.secondary(share);
        job.map(|job| format!("; its job is {}", job.describe())).unwrap_or_default()
    }

    /// Declares lost the workers that have no address yet.
    pub fn give_up_waiting(&mut self, waited: &str) -> Vec<Lost> {
        let absent = self.workers.iter().filter(|(_, w)| w.ready.is_none() && !w.is_lost);
        let cause = format!("never came in {waited}");
        let causes = absent.map(|(&(group, index), _)| (group, index, cause.clone())).collect();
        self.lose(causes)
    }

    pub fn awaited(&self) -> usize {
        self.workers.values().filter(|worker| worker.ready.is_none() && !worker.is_lost).count()
    }

    /// For each planned worker, how to reach it if it is live.
    pub fn live(&self) -> Vec<Option<Live>> {
        let plan = &self.trial.plan;
        let mut workers_on = BTreeMap::<_, usize>::new();
        for node in plan.experiment.groups.iter().flat_map(|group| &group.placed) {
            *workers_on.entry(node_name(node)).or_default() += 1;
        }
        let live = |(&(group, index), worker): (&(usize, u32), &Worker)| {
            let ready = worker.ready.as_ref().filter(|_| !worker.is_lost)?;
            let node = plan.node_of(group, index).map(node_name);
            let alias = node.filter(|_| !plan.experiment.groups[group].http).map(|node| {
                let port = ready.address.rsplit(':').next().filter(|_| workers_on[node] > 1);
                port.map_or(node.into(), |port| match node.contains(':') {
                    true => format!("[{node}]:{port}"),
                    false => format!("{node}:{port}"),
                })
            });
            let name = self.trial.worker_name(group, index);
            let whose = format!("{name} on {}", node.unwrap_or(&ready.supervisor.host));
            Some(Live { address: ready.address.clone(), alias, whose })
        };
        self.workers.iter().map(live).collect()
    }

    pub fn stop_all(&mut self) -> Result<(), Failure> {
        if self.trial.plan.mode == Mode::Slurm {
            return slurm::cancel_and_wait(self.trial, |job| job.role != Role::Controller);
        }
        let mut left: Vec<_> =
            self.workers.values_mut().filter_map(|w| w.supervisor.take()).collect();
        let reap = |left: &mut Vec<Child>| {
            left.retain_mut(|supervisor| matches!(supervisor.try_wait(), Ok(None)));
            left.is_empty()
        };
        reap(&mut left);
        left.iter().for_each(|supervisor| process::signal_child(supervisor.id(), Signal::SIGTERM));
        process::wait_until(local::STOP_LIMIT, TICK, || reap(&mut left));
        left.iter_mut().try_for_each(Child::kill).map_err(Failure::failed)
    }

    fn lose(&mut self, causes: Vec<(usize, u32, String)>) -> Vec<Lost> {
        if !causes.is_empty() && self.trial.plan.mode == Mode::Slurm {
            process::wait_until(FINAL_STATE_WAIT, SHARED_FILES_CHECK, || {
                self.read_queue();
                let mut jobs = causes.iter().filter_map(|lost| self.queue.worker(lost.0, lost.1));
                jobs.all(|job| matches!(job.stage(), Stage::Waiting | Stage::Ended))
            });
        }
        let lose = |(group, index, mut cause): (usize, u32, String)| {
            let worker = self.workers.entry((group, index)).or_default();
            worker.is_lost = true;
            let job = self.queue.worker(group, index);
            let host = worker.ready.as_ref().map(|ready| ready.supervisor.host.as_str());
            let jobs_node = job.map(|job| job.node.as_str()).filter(|node| !node.is_empty());
            match self.trial.plan.node_of(group, index) {
                Some(node) => cause = format!("on {} {cause}", node_name(node)),
                None => cause.extend(jobs_node.or(host).map(|node| format!(" on {node}"))),
            }
            if let Some(job) = job {
                cause += &format!("; its job is {}", job.describe());
            }
            Lost { group, index, cause }
        };
        causes.into_iter().map(lose).collect()
    }

    fn read_queue(&mut self) {
        if self.trial.plan.mode == Mode::Slurm {
            match Queue::read(self.trial) {
                Ok(queue) => self.queue = queue,
                // Slurm being away says nothing about the workers.
                Err(failure) => tracing::warn!("{failure}"),
            }
        }
        self.queue_checked = Instant::now();
    }

    /// One listing a group costs a shared file system far less than one look-up a worker.
    fn published(&self) -> HashSet<(usize, String)> {
        let files = |group| {
            let entries = fs::read_dir(self.trial.group_records(group)).into_iter().flatten();
            entries
                .filter_map(move |entry| Some((group, entry.ok()?.file_name().into_string().ok()?)))
        };
        (0..self.trial.plan.experiment.groups.len()).flat_map(files).collect()
    }
}
