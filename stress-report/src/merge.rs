//! Makes one stored run of those of several controllers.

mod settings;

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use serde_json::Value;
use stress_controller::{
    Observer,
    findings::{Finding, Kind, NextAction, Severity},
    merge::Merged,
    report::{Fleet, Interval, Verdict},
};

use self::settings::Whole;
use crate::{
    Error, RunWriter, StoredRun,
    stored::{INTERVALS, intervals::Intervals},
};

const MAX_RUNS: usize = 500;

/// Stores in `out` the runs that several controllers made of one fleet, as one run.
/// Percentiles come from merged histograms, and each GPU is held to its peers in all.
///
/// The runs must have like settings and no worker in common. One that was killed or cut short
/// fails the whole. Earlier results in `out` are replaced only if `overwrite` is set.
pub fn merge(
    folders: &[impl AsRef<Path>],
    out: impl AsRef<Path>,
    overwrite: bool,
) -> Result<StoredRun, Error> {
    let out = out.as_ref();
    let runs = read_all(folders, out)?;
    let whole = Whole::of(&runs).map_err(refusal)?;
    let mut findings = Vec::from_iter(whole.missing.map(unfinished));
    let (mut parts, mut ended) = (Vec::new(), Vec::new());
    for run in &runs {
        if run.view().verdict() == Verdict::Incomplete {
            findings.push(unfinished(format!("{} was killed, or is still going", run.name())));
            findings.extend(run.view().findings().filter(|it| it.worker.is_some()).cloned());
        } else {
            parts.push(run.evidence()?);
            ended.push(run);
        }
    }
    let fleet = fleet(&whole.workers, &ended);
    let tested = ended.iter().flat_map(|run| &run.fleet.workers).map(|it| &it.worker);
    let tested = HashSet::<_>::from_iter(tested);
    if !findings.is_empty() {
        findings
            .extend(whole.workers.iter().filter(|it| !tested.contains(it)).cloned().map(untested));
    }
    let mut merged = Merged::of(parts, findings).map_err(refusal)?;
    let places: HashMap<_, _> = whole.workers.iter().map(String::as_str).zip(0..).collect();
    let place = |worker: &str| places.get(worker).copied().unwrap_or(places.len());
    merged.summary.gpus.sort_by_key(|gpu| place(&gpu.worker));
    merged.summary.notes.push(format!(
        "merged from {} of {} runs; its intervals have no percentiles",
        ended.len(),
        whole.runs
    ));

    let claim = if overwrite { RunWriter::overwrite } else { RunWriter::create };
    let mut writer = claim(out, &Value::from(whole.settings))?;
    writer.started(&fleet);
    merge_intervals(&ended, &merged, place, &mut writer)?;
    writer.finished(&merged.summary);
    writer.into_run().map(|run| StoredRun { fleet, summary: Some(merged.summary), ..run })
}

fn refusal(problem: String) -> Error {
    Error::Unmergeable { problem }
}

fn read_all(folders: &[impl AsRef<Path>], out: &Path) -> Result<Vec<StoredRun>, Error> {
    if !(1..=MAX_RUNS).contains(&folders.len()) {
        return Err(refusal(format!("it takes from 1 to {MAX_RUNS} runs, not {}", folders.len())));
    }
    let runs: Vec<_> = folders.iter().map(StoredRun::read).collect::<Result<_, _>>()?;
    let out = out.canonicalize().ok();
    match runs.iter().find(|run| out.is_some() && run.folder.canonicalize().ok() == out) {
        Some(run) => Err(refusal(format!("the result would replace {}, one of them", run.name()))),
        None => Ok(runs),
    }
}

/// The workers of the runs that ended, and the others with no GPUs.
fn fleet(workers: &[String], ended: &[&StoredRun]) -> Fleet {
    let known = ended.iter().flat_map(|run| &run.fleet.workers);
    let gpus: HashMap<_, _> = known.map(|it| (&it.worker, &it.gpus[..])).collect();
    let workers = workers.iter().map(|it| (it.clone(), gpus.get(it).copied().unwrap_or_default()));
    let models = ended.first().map(|run| run.fleet.models.clone()).unwrap_or_default();
    stress_controller::merge::fleet(workers, models)
}

fn unfinished(message: String) -> Finding {
    let mut finding = Finding::new(message);
    (finding.kind, finding.action) = (Kind::Incomplete, Some(NextAction::Retest));
    finding.remedy = "Read that controller's log, and run it again to its end.".into();
    finding
}

fn untested(worker: String) -> Finding {
    let mut finding = unfinished("its controller's run did not end, so it is not tested".into());
    (finding.severity, finding.worker) = (Severity::Warning, Some(worker));
    finding
}

/// Joins those that began as far into their runs, with one of each run in memory at a time.
fn merge_intervals(
    runs: &[&StoredRun],
    merged: &Merged,
    place_of: impl Fn(&str) -> usize,
    writer: &mut RunWriter,
) -> Result<(), Error> {
    let mut files = Vec::new();
    for (place, run) in runs.iter().enumerate() {
        if let Some((_, mut file)) = Intervals::open(&run.folder.join(INTERVALS))? {
            files.push((place, file.read()?, file));
        }
    }
    let start = |it: &Interval| it.end_ns.saturating_sub(it.length_ns);
    while let Some(first) = files.iter().filter_map(|(_, next, _)| next.as_ref().map(start)).min() {
        let mut alike = Vec::new();
        for (place, next, file) in &mut files {
            if let Some(interval) = next.take_if(|it| start(it) == first) {
                alike.push((*place, interval));
                *next = file.read()?;
            }
        }
        let mut interval = merged.interval(alike);
        interval.gpus.iter_mut().for_each(|gpu| gpu.worker_index = place_of(&gpu.worker));
        interval.gpus.sort_by_key(|gpu| gpu.worker_index);
        writer.interval(&interval);
    }
    Ok(())
}
