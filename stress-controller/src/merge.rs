//! Makes one summary of the runs of several controllers. `stress_report::merge` does so for stored runs.

mod figures;

use std::collections::{HashMap, HashSet};

use gpu_health::{Facts, Finding, Floors, Kind, facts::key};

use self::figures::Sums;
use crate::{
    detectors::{Retest, RunEvidence},
    report::{Fleet, FleetWorker, Interval, Summary},
    settings::Baseline,
    types::{Nanos, printable},
};

/// Rates are added up if all the runs have this much of the shortest in common.
const LEAST_OVERLAP: f64 = 0.5;
/// That goes without saying if they have this much of the longest.
const FULL_OVERLAP: f64 = 0.9;
const SHOWN_CHARS: usize = 200;

/// The text of `merge.json`, for the summary that a run with an observer ended with.
pub fn evidence_json(summary: &Summary) -> Option<&str> {
    Some(summary.for_merge.0.as_ref()?)
}

/// A fleet of these workers, each with its GPUs' numbers.
pub fn fleet<'a>(workers: impl Iterator<Item = (String, &'a [u32])>, models: Vec<String>) -> Fleet {
    let workers = workers.map(|(worker, gpus)| FleetWorker { worker, gpus: gpus.into() });
    Fleet { workers: workers.collect(), models, copies: Vec::new() }
}

/// A run that ended, with its evidence.
pub struct EndedRun {
    /// For messages.
    name: String,
    summary: Summary,
    evidence: RunEvidence<'static>,
}

impl EndedRun {
    /// The error says what is wrong with the text of its `merge.json`.
    pub fn new(name: String, summary: Summary, evidence_json: &str) -> Result<Self, String> {
        Ok(Self { name, evidence: RunEvidence::parse(evidence_json, &summary)?, summary })
    }

    pub(crate) fn into_retest(self, loosened: Option<String>, floors: &mut Floors) -> Retest {
        Retest::new(self.summary, self.evidence, loosened, floors)
    }

    /// Whether it holds the user's floors, and so needs their file no longer.
    pub fn has_floors(&self) -> bool {
        !self.evidence.standard.floors.is_empty()
    }

    /// Whether it holds a baseline's cards, and so needs that run no longer.
    pub fn has_baseline(&self) -> bool {
        !self.evidence.fleet.baseline.is_empty()
    }

    /// Each worker's name, with the name that its machine gave.
    pub fn workers(&self) -> Vec<(&str, Option<&str>)> {
        let rows = self.summary.gpus.iter();
        let hosts: HashMap<_, _> =
            rows.filter_map(|row| Some((&row.worker, row.facts.get(key::HOST)?))).collect();
        let workers = self.evidence.fleet.hosts.iter().map(|host| &host.worker);
        workers.map(|worker| (&**worker, hosts.get(worker).map(|host| &***host))).collect()
    }

    /// How many GPUs each worker should have: what it was told, or what it listed and was found to lack.
    pub(crate) fn expected_gpus(&self) -> HashMap<&str, u32> {
        let missing = self.summary.findings.iter().filter(|it| it.kind == Kind::MissingGpu);
        let missing = missing.filter_map(|finding| finding.worker.as_deref().zip(finding.gpu));
        let listed = self.summary.gpus.iter().map(|row| (row.worker.as_str(), row.gpu));
        let mut counts = HashMap::new();
        for (worker, _) in HashSet::<_>::from_iter(listed.chain(missing)) {
            *counts.entry(worker).or_default() += 1;
        }
        for host in &self.evidence.fleet.hosts {
            let most = host.expected_gpus.max(counts.get(&*host.worker).copied());
            counts.extend(most.map(|count| (&*host.worker, count)));
        }
        counts
    }

    /// Gives some of its workers other names.
    pub fn rename_workers(&mut self, names: &HashMap<String, String>) {
        let rename = |worker: &mut String| *worker = names.get(worker).unwrap_or(worker).clone();
        let (fleet, summary) = (self.evidence.fleet.to_mut(), &mut self.summary);
        let trials = fleet.cards.iter_mut().flat_map(|card| card.collectives.values_mut());
        trials.flat_map(|it| it.partners_mut()).for_each(rename);
        let findings = fleet.findings.iter_mut().chain(&mut summary.findings);
        (fleet.hosts.iter_mut().map(|it| &mut it.worker))
            .chain(fleet.cards.iter_mut().map(|it| &mut it.worker))
            .chain(summary.gpus.iter_mut().map(|it| &mut it.worker))
            .chain(findings.flat_map(|it| &mut it.worker))
            .for_each(rename);
    }

    /// Some of the workers that `passed`, to pair with these in a retest of the network.
    pub fn partners_for(&self, retested: &HashSet<&str>, passed: &HashSet<&str>) -> Vec<&str> {
        let (fleet, standard) = (&self.evidence.fleet, &self.evidence.standard);
        gpu_health::collective::partners_for(fleet, standard, retested, passed)
    }

    pub(crate) fn passed_cards(&self) -> Baseline {
        self.evidence.passed_cards(&self.summary)
    }
}

/// Several runs as one.
pub struct Merged {
    /// Their figures added up, and their GPUs judged together.
    pub summary: Summary,
    sums: Sums,
}

impl Merged {
    /// `findings` are about the runs that did not end. The error says why these cannot be merged.
    pub fn of(parts: Vec<EndedRun>, findings: Vec<Finding>) -> Result<Self, String> {
        refuse_misfits(&parts)?;
        let (adds_rates, caveat) = overlap(&parts);
        let gpus = parts.iter().map(|part| part.summary.gpus.len() as u64).collect();
        let sums = Sums { gpus, adds_rates };
        let mut summary = sums.summary(&parts);
        summary.notes.extend(caveat);
        summary.notes.extend(notes(&parts));
        let take_evidence = |EndedRun { name, summary: mut own, mut evidence }| {
            summary.memory.append(&mut own.memory);
            summary.gpus.append(&mut own.gpus);
            for finding in
                evidence.fleet.to_mut().findings.iter_mut().filter(|it| it.worker.is_none())
            {
                finding.message += &format!(" (in {name})");
            }
            evidence
        };
        let runs = parts.into_iter().map(take_evidence).collect();
        RunEvidence::judge_together(runs, findings, &mut summary);
        Ok(Self { summary, sums })
    }

    /// Of those intervals, each with its part's place. Only the whole run has histograms, so this
    /// has no percentiles.
    pub fn interval(&self, intervals: Vec<(usize, Interval)>) -> Interval {
        self.sums.interval(intervals)
    }
}

fn refuse_misfits(parts: &[EndedRun]) -> Result<(), String> {
    let first = parts.first().ok_or("none of the runs ended")?;
    let (mut homes, mut owners) = (HashMap::new(), HashMap::new());
    for EndedRun { name, evidence, summary } in parts {
        if let Some((key, usual, own)) = first.evidence.difference(evidence) {
            let [usual, own] = [usual, own].map(|value| printable(&value.to_string(), SHOWN_CHARS));
            return Err(format!("{key} is {usual} in {}, and {own} in {name}", first.name));
        }
        if !summary.models.iter().map(|it| &it.name).eq(first
            .summary
            .models
            .iter()
            .map(|it| &it.name))
        {
            return Err(format!("{} and {name} ran different models", first.name));
        }
        for host in &evidence.fleet.hosts {
            if let Some(other) = homes.insert(&host.worker, name) {
                let worker = printable(&host.worker, SHOWN_CHARS);
                return Err(format!("worker {worker} is in both {other} and {name}"));
            }
        }
        for row in &summary.gpus {
            let Some(card) = Facts::from_iter(&row.facts).identity() else { continue };
            if let Some(other) =
                owners.insert(card.clone(), &row.worker).filter(|it| **it != row.worker)
            {
                let [other, own, uuid] =
                    [other, &row.worker, &card.0].map(|it| printable(it, SHOWN_CHARS));
                return Err(format!(
                    "{other} and {own} are one machine: both have the card {uuid}"
                ));
            }
        }
    }
    Ok(())
}

/// Whether the runs' rates may be added up, and what a reader should know of that.
fn overlap(parts: &[EndedRun]) -> (bool, Option<String>) {
    let (mut from, mut until, mut shortest, mut longest) = (0, u64::MAX, u64::MAX, 0);
    for EndedRun { summary, evidence, .. } in
        parts.iter().filter(|part| part.summary.measured_ns > 0)
    {
        let (began, length) = (evidence.measured_from_unix_ns, summary.measured_ns);
        (from, until) = (from.max(began), until.min(began.saturating_add(length)));
        (shortest, longest) = (shortest.min(length), longest.max(length));
    }
    let [common, shortest, longest] =
        [until.saturating_sub(from), shortest, longest].map(|ns| ns as f64);
    let adds_rates = common >= LEAST_OVERLAP * shortest;
    let together = match common {
        0.0 => "never all measured at once".into(),
        _ => format!("all measured at once for {} of {}", Nanos(common), Nanos(longest)),
    };
    let rates = match adds_rates {
        true => "and the fleet's rates are the sums of theirs",
        false => "so the fleet was not under load as a whole, and its rates are left out",
    };
    let caveat = format!("by their own clocks the runs {together}, {rates}");
    (adds_rates, (common < FULL_OVERLAP * longest).then_some(caveat))
}

/// Each says whose it is, since a count in it is that run's alone.
fn notes(parts: &[EndedRun]) -> Vec<String> {
    let mut notes = Vec::new();
    for (place, EndedRun { name, evidence, .. }) in parts.iter().enumerate() {
        for note in &evidence.notes {
            if !parts.iter().all(|other| other.evidence.notes.contains(note)) {
                notes.push(format!("in {name}: {note}"));
            } else if place == 0 {
                notes.push(format!("in each run: {note}"));
            }
        }
    }
    if parts.iter().any(|part| !part.summary.figures.is_empty()) {
        notes.push("a policy's own figures cannot be merged, and are left out".into());
    }
    notes
}
