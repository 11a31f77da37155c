//! `--retest`: the workers that a stored run did not pass.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
};

use serde::Deserialize;
use stress_controller::{
    findings::{Finding, Kind, Severity},
    report::{GpuStatus, Summary, Verdict},
};
use stress_report::StoredRun;

use crate::{
    Failure, Status,
    trial::{self, Mode},
    worker_list::{host_of, node_name},
};

#[derive(Clone, Debug, Default)]
pub struct Retest {
    /// How the run started its workers, if it did so on other machines.
    pub mode: Option<Mode>,
    /// Addresses or nodes, as that run was given them. None if it had only a worker of its own.
    pub workers: Vec<String>,
    /// By the name that each has in that run's results.
    gpus: BTreeMap<String, u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    mode: Option<Mode>,
    nodes: Vec<String>,
    workers: Vec<String>,
}

impl Retest {
    /// With nothing to test again, the failure has the status of a pass.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let mut retest = Self::default();
        let (runs, mut is_needed) = match trial::StoredTrial::of(folder)? {
            Some(trial) => {
                let is_needed = !trial.lost_nodes.is_empty();
                (retest.mode, retest.workers) = (Some(trial.mode), trial.lost_nodes);
                (trial.runs.into_iter().map(|run| (run, trial.nodes.clone())).collect(), is_needed)
            }
            None => (vec![(folder.into(), Vec::new())], false),
        };
        for (run, nodes) in runs {
            is_needed |= retest.add(&StoredRun::read(run).map_err(Failure::bad_input)?, &nodes)?;
        }
        let mut seen = HashSet::new();
        retest.workers.retain(|worker| seen.insert(worker.clone()));
        let message = format!("every GPU passed in {folder:?}, so there is nothing to test again");
        is_needed.then_some(retest).ok_or(Failure { status: Status::Passed, message })
    }

    /// How many GPUs a worker or a node should list. Alone, one that lacks a card has no peers to
    /// show it.
    pub fn gpus_of(&self, name: &str) -> Option<u32> {
        let on_node = self.gpus.iter().filter(|(worker, _)| host_of(worker) == name);
        self.gpus.get(name).or_else(|| on_node.map(|(_, count)| count).max()).copied()
    }

    /// Returns whether anything did not pass. `nodes` are those of the run's trial.
    fn add(&mut self, run: &StoredRun, nodes: &[String]) -> Result<bool, Failure> {
        let settings: Settings = run.settings().map_err(Failure::bad_input)?;
        self.mode = self.mode.or(settings.mode).filter(|&mode| mode != Mode::Local);
        let passed = run.summary().map(passed_workers).unwrap_or_default();
        let counts = run.summary().map(gpu_counts).unwrap_or_default();
        let given = [settings.nodes, settings.workers].concat();
        for worker in given.iter().filter(|worker| !passed.contains(node_name(worker))) {
            let spelled = nodes.iter().find(|node| node_name(node) == worker).unwrap_or(worker);
            self.gpus.extend(
                counts.get(node_name(worker)).map(|&count| (node_name(worker).into(), count)),
            );
            self.workers.push(spelled.clone());
        }
        Ok(passed.len() < given.len().max(1))
    }
}

/// A worker that never came has no GPU that passed, so it is not among them.
fn passed_workers(summary: &Summary) -> HashSet<&str> {
    let bad_gpus = summary.gpus.iter().filter(|gpu| gpu.status != GpuStatus::Pass);
    let blamed = summary.findings.iter().filter_map(|finding| finding.worker.as_deref());
    let bad: HashSet<_> = bad_gpus.map(|gpu| gpu.worker.as_str()).chain(blamed).collect();
    // Such as being cut short. A check that left GPUs untested has marked them.
    let fails_all = |finding: &Finding| {
        let cause = finding.evidence.get("cause").map(ToString::to_string);
        let has_marked = cause.as_deref() == Some("not-tested") && !bad.is_empty();
        finding.severity == Severity::Failure && finding.worker.is_none() && !has_marked
    };
    if summary.verdict == Verdict::Incomplete || summary.findings.iter().any(fails_all) {
        return HashSet::new();
    }
    summary.gpus.iter().map(|gpu| gpu.worker.as_str()).filter(|it| !bad.contains(it)).collect()
}

/// Those that each worker listed, and those that it was found to lack.
fn gpu_counts(summary: &Summary) -> BTreeMap<&str, u32> {
    let missing = summary.findings.iter().filter(|finding| finding.kind == Kind::MissingGpu);
    let missing = missing.filter_map(|finding| finding.worker.as_deref().zip(finding.gpu));
    let listed = summary.gpus.iter().map(|gpu| (gpu.worker.as_str(), gpu.gpu));
    let mut counts = BTreeMap::new();
    for (worker, _) in BTreeSet::from_iter(listed.chain(missing)) {
        *counts.entry(worker).or_default() += 1;
    }
    counts
}
