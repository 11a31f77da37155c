//! `--retest`: which of a stored run's workers to test again, and under which settings.

use std::{collections::HashSet, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};
use stress_controller::{
    findings::{Finding, Severity},
    merge::EndedRun,
    report::{GpuStatus, Summary, Verdict},
};
use stress_report::StoredRun;

use crate::{
    Failure, Status,
    trial::{self, Mode},
    worker_list::{host_of, node_name},
};

/// Where a retest's settings list all of the first run's workers or nodes.
pub const FLEET: &str = "fleet";
/// A part of the fleet cannot be given the load or the gauges that the whole had.
const OF_THE_WHOLE_FLEET: [&str; 4] = ["rate", "trace", "metrics", "pid"];

pub struct Retest {
    /// How the run started its workers, if it did so on other machines.
    pub mode: Option<Mode>,
    /// Addresses or nodes, as that run was given them. None if it had only a worker of its own.
    pub fleet: Vec<String>,
    /// Those of them to test again.
    pub workers: Vec<String>,
    /// Some that passed, which a check can add to those as partners in the test of the network.
    pub partners: Vec<String>,
    pub settings: Map<String, Value>,
    /// `None` if the run was killed, or an early version stored it. Every worker is then tested again.
    pub first: Option<EndedRun>,
    pub has_failures: bool,
    pub measured_ns: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    mode: Option<Mode>,
    nodes: Vec<String>,
    workers: Vec<String>,
    fleet: Option<Vec<String>>,
}

impl Retest {
    /// Of a trial's cases, it prefers a check or another run, as `is_check` says. With nothing to
    /// test again, the failure has the status of a pass.
    pub fn read(folder: &Path, is_check: bool) -> Result<Self, Failure> {
        let trial = trial::StoredTrial::of(folder)?;
        let folders = trial.as_ref().map_or(vec![folder.into()], |trial| trial.runs.clone());
        let runs = folders.iter().map(|run| StoredRun::read(run).map_err(Failure::bad_input));
        let run = choose(runs.collect::<Result<_, _>>()?, is_check)?;

        let given: Settings = run.settings().map_err(Failure::bad_input)?;
        let settings: Map<_, _> = run.settings().map_err(Failure::bad_input)?;
        let (nodes, lost) =
            trial.as_ref().map_or((&[][..], &[][..]), |it| (&it.nodes, &it.lost_nodes));
        let spelled = |worker: String| {
            nodes.iter().find(|node| node_name(node) == worker).cloned().unwrap_or(worker)
        };
        let listed = given.fleet.unwrap_or([given.nodes, given.workers].concat());
        let mut seen = HashSet::new();
        let mut fleet = Vec::from_iter(listed.into_iter().map(spelled).chain(lost.iter().cloned()));
        fleet.retain(|worker| seen.insert(worker.clone()));

        let passed = run.summary().map(passed_workers).unwrap_or_default();
        let is_due = |it: &&String| lost.contains(it) || !passed.contains(node_name(it));
        let due = Vec::from_iter(fleet.iter().filter(is_due).cloned());
        if due.is_empty() && (!fleet.is_empty() || has_passed(&run)) {
            let message =
                format!("every GPU passed in {folder:?}, so there is nothing to test again");
            return Err(Failure { status: Status::Passed, message });
        }
        let first = run.evidence().ok();
        let is_set = |key: &str| settings.get(key).is_some_and(is_given);
        let is_whole = first.is_none() || OF_THE_WHOLE_FLEET.into_iter().any(is_set);
        let retested = HashSet::from_iter(due.iter().map(|it| node_name(it)));
        let partners = first.as_ref().filter(|_| is_check && !is_whole);
        let partners = partners.map(|run| run.partners_for(&retested, &passed)).unwrap_or_default();
        Ok(Self {
            partners: fleet
                .iter()
                .filter(|it| partners.contains(&node_name(it)))
                .cloned()
                .collect(),
            mode: trial.map(|it| it.mode).or(given.mode).filter(|&mode| mode != Mode::Local),
            workers: if is_whole { fleet.clone() } else { due },
            has_failures: failures(&run).next().is_some(),
            measured_ns: run.summary().map_or(0, |summary| summary.measured_ns),
            fleet,
            settings,
            first,
        })
    }

    /// For a retest that starts one worker on each node, and so names each after its node.
    pub fn name_by_node(&mut self) {
        let node = |worker: &String| host_of(worker).to_owned();
        self.fleet = self.fleet.iter().map(node).collect();
        self.workers = self.workers.iter().map(node).collect();
        self.partners = self.partners.iter().map(node).collect();
        let Some(first) = &mut self.first else { return };
        let names = first.workers().into_iter().map(|(it, _)| (it.into(), host_of(it).into()));
        let names: std::collections::HashMap<_, _> = names.collect();
        if HashSet::<_>::from_iter(names.values()).len() == names.len() {
            first.rename_workers(&names);
        } else {
            // One worker cannot stand for several, so the whole fleet is judged afresh.
            (self.first, self.workers) = (None, self.fleet.clone());
            self.partners.clear();
        }
    }

    /// For a retest of this machine's own cards, whose worker is called `name`.
    pub fn name_own_worker(&mut self, name: &str) -> Result<(), Failure> {
        let Some(first) = &mut self.first else { return Ok(()) };
        let (workers, own_host) = (first.workers(), trial::host_name());
        let is_own = |(worker, host): &&(&str, _)| *worker == name || *host == Some(&*own_host);
        let Some(&(worker, _)) = workers.iter().find(is_own) else {
            return Err(Failure::bad_input(
                "--retest: that run was not of this machine's cards; retest it where it ran",
            ));
        };
        first.rename_workers(&[(worker.into(), name.into())].into());
        Ok(())
    }
}

/// Whether a stored setting has a value.
pub fn is_given(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false)) && value.as_array() != Some(&Vec::new())
}

/// The last of a trial's runs that did not pass, provided that it stands for the others' failures.
fn choose(mut runs: Vec<StoredRun>, is_check: bool) -> Result<StoredRun, Failure> {
    runs.sort_by_key(|run| (!has_passed(run), run.is_check() == is_check));
    let chosen = runs.pop().ok_or_else(|| Failure::bad_input("that trial ran no case"))?;
    let key = |it: &Finding| (it.kind, it.worker.clone(), it.gpu);
    let known = HashSet::<_>::from_iter(failures(&chosen).map(key));
    match runs.iter().flat_map(failures).all(|finding| known.contains(&key(finding))) {
        true => Ok(chosen),
        false => Err(Failure::bad_input(
            "that trial's cases have different failures; retest each case's folder in its results",
        )),
    }
}

fn failures(run: &StoredRun) -> impl Iterator<Item = &Finding> {
    let findings = run.summary().into_iter().flat_map(|summary| &summary.findings);
    findings.filter(|finding| finding.severity == Severity::Failure)
}

fn has_passed(run: &StoredRun) -> bool {
    run.summary().is_some_and(|summary| {
        let passed = passed_workers(summary);
        summary.verdict == Verdict::Pass
            && summary.gpus.iter().all(|it| passed.contains(&*it.worker))
    })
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
