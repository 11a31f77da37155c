//! A run's evidence as `merge.json` stores it, and the judging of evidence into a summary.

mod format_1;
mod partners;
mod retest;

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use gpu_health::{
    Case, Evidence, Finding, Fleet, GpuStatus, Kind, Severity, Stage, Standard, facts::key,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::retest::Retest;
use super::{
    outputs::{Verifier, Votes},
    records::Records,
};
use crate::{
    report::{
        GpuSummary, Summary,
        for_merge::{ForMerge, Histograms},
        requirement::Requirement,
    },
    settings::Baseline,
    types::printable,
};

const FORMAT: u64 = 2;
const VOTES_APART: &str = "outputs were compared only within each run: those that stand for its answers under --verify-tolerance were too large or too unlike to keep";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunEvidence<'a> {
    format: u64,
    /// These two are the summary's, and tell whether the two files belong together.
    started_at: Option<String>,
    measured_ns: u64,
    pub measured_from_unix_ns: u64,
    load: Load,
    pub standard: Standard,
    pub histograms: Histograms,
    /// Without those that a judgement makes afresh.
    pub notes: Vec<String>,
    pub fleet: Cow<'a, Fleet>,
    /// Those of each run that its cards are from, in their order.
    votes: Vec<Votes>,
}

/// The settings that no rule reads, and that runs must still share for their cards to be compared.
#[derive(Clone, Serialize, Deserialize)]
struct Load {
    copies: Vec<u32>,
    batch: u32,
    /// It makes the inputs whose outputs are compared.
    seed: u64,
    verify_tolerance: Option<f64>,
}

impl<'a> RunEvidence<'a> {
    pub(super) fn of(
        run: &'a Records,
        verifier: Option<&Verifier>,
        summary: &Summary,
        histograms: Histograms,
        epoch_ns: u64,
    ) -> Self {
        let Records { settings, standard, .. } = run;
        Self {
            format: FORMAT,
            started_at: summary.started_at.clone(),
            measured_ns: summary.measured_ns,
            measured_from_unix_ns: epoch_ns.saturating_add(run.measured_from.0),
            load: Load {
                copies: settings.models.iter().map(|model| model.copies).collect(),
                batch: settings.batch,
                seed: settings.seed,
                verify_tolerance: settings.verify.as_ref().and_then(|verify| verify.tolerance),
            },
            standard: standard.clone(),
            histograms,
            notes: summary.notes.clone(),
            fleet: Cow::Borrowed(&run.fleet),
            votes: Vec::from_iter(
                verifier.map(|verifier| verifier.save(standard.workers.is_server())),
            ),
        }
    }

    /// Reads any format's, and makes sure that it was written with this summary.
    pub fn parse(json: &str, summary: &Summary) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let damaged = |error: serde_json::Error| printable(&error.to_string(), 300);
        let evidence = match serde_json::from_str::<Version>(json).map_err(damaged)?.format {
            1 => format_1::read(json, summary).map_err(damaged)?,
            FORMAT => serde_json::from_str(json).map_err(damaged)?,
            other => {
                return Err(format!(
                    "it has format {other}, and this version reads up to {FORMAT}"
                ));
            }
        };
        let requirements = evidence.standard.requirements.iter();
        requirements
            .map(|it| it.parse::<Requirement>())
            .try_for_each(|it| it.map(drop))
            .map_err(|error| error.to_string())?;
        evidence
            .belongs_with(summary)
            .then_some(evidence)
            .ok_or("it does not belong with its summary.json".into())
    }

    fn belongs_with(&self, summary: &Summary) -> bool {
        let (models, cards) = (self.standard.models.len(), self.fleet.cards.len());
        let indexes = card_indexes(&self.fleet);
        (&self.started_at, self.measured_ns) == (&summary.started_at, summary.measured_ns)
            && summary.models.len() == self.histograms.models.len()
            && [summary.gpus.len(), indexes.len()] == [cards; 2]
            && summary.gpus.iter().all(|row| indexes.contains_key(&(&*row.worker, row.gpu)))
            && self
                .fleet
                .cards
                .iter()
                .flat_map(|it| &it.device_times)
                .all(|it| (it.task.model as usize) < models)
            && self.votes.iter().all(|votes| votes.fits(models))
            && self.votes.iter().map(Votes::gpus).sum::<usize>()
                == if self.standard.verify { cards } else { 0 }
    }

    /// The first setting in which another differs, with both values.
    pub fn difference(&self, other: &Self) -> Option<(String, Value, Value)> {
        // Format 1 lacks these. The stored flags, from which they follow, are compared too.
        let is_compared = |key: &str| !matches!(key, "floors" | "planned_ns");
        let settings = |it: &Self| serde_json::json!([it.standard, it.load]);
        let (own, other) = (settings(self), settings(other));
        let pairs = (0..2).flat_map(|part| Some((own[part].as_object()?, &other[part])));
        let mut all =
            pairs.flat_map(|(own, other)| own.iter().map(move |(key, it)| (key, it, &other[key])));
        let (key, own, other) = all.find(|&(key, own, other)| own != other && is_compared(key))?;
        Some((key.clone(), own.clone(), other.clone()))
    }

    /// Its cards that passed, as peers for another run.
    pub fn passed_cards(&self, summary: &Summary) -> Baseline {
        let (indexes, mut cards) = (card_indexes(&self.fleet), Vec::new());
        for row in summary.gpus.iter().filter(|row| row.status == GpuStatus::Pass) {
            cards.extend(
                indexes.get(&(&*row.worker, row.gpu)).map(|&it| self.fleet.cards[it].clone()),
            );
        }
        Baseline { cards, models: self.standard.models.clone() }
    }

    /// Judges several runs' GPUs as one fleet, into a summary that has them all. `findings` are about
    /// runs that stored no evidence. There is at least one run.
    pub fn judge_together(runs: Vec<Self>, findings: Vec<Finding>, summary: &mut Summary) {
        let mut runs = runs.into_iter();
        let mut whole = runs.next().expect("there is a run");
        for run in runs {
            whole.fleet.to_mut().join(run.fleet.into_owned());
            whole.histograms.add(&run.histograms);
            whole.votes.extend(run.votes);
            whole.measured_from_unix_ns =
                whole.measured_from_unix_ns.min(run.measured_from_unix_ns);
        }
        whole.fleet.to_mut().findings.extend(findings);
        whole.notes.clone_from(&summary.notes);
        whole.judge_and_store(summary);
    }

    /// The summary has a row for each card. Its notes become these, and those of the judgement.
    fn judge_and_store(&mut self, summary: &mut Summary) {
        let fleet = self.fleet.to_mut();
        fleet.is_joined = true;
        // A fleet of which a part was cut short never passes, whatever is allowed.
        let is_cut_short = |it: &&mut Finding| it.kind == Kind::Incomplete && it.worker.is_none();
        for finding in fleet.findings.iter_mut().filter(is_cut_short) {
            (finding.severity, fleet.is_cut_short) = (Severity::Failure, true);
        }
        summary.notes.clone_from(&self.notes);
        let mut verifier = self.standard.verify.then(|| Verifier::new(self.load.verify_tolerance));
        if let Some(verifier) = &mut verifier {
            fleet.cards.iter().for_each(|_| verifier.add_gpu());
            if !verifier.restore(self.votes.clone()) {
                summary.notes.push(VOTES_APART.into());
            }
            verifier.count_checks(&mut fleet.cards);
        }
        judge(summary, fleet, &self.standard, verifier.as_ref(), Stage::End);
        (self.started_at, self.measured_ns) = (summary.started_at.clone(), summary.measured_ns);
        summary.for_merge = (&*self).into();
    }
}

impl From<&RunEvidence<'_>> for ForMerge {
    fn from(evidence: &RunEvidence<'_>) -> Self {
        Self(serde_json::to_string(evidence).ok().map(Arc::new))
    }
}

fn card_indexes(fleet: &Fleet) -> HashMap<(&str, u32), usize> {
    fleet.cards.iter().enumerate().map(|(index, card)| ((&*card.worker, card.gpu), index)).collect()
}

/// Each of the summary's GPUs, with its place among the fleet's cards.
pub(super) fn rows<'a>(
    summary: &'a mut Summary,
    fleet: &'a Fleet,
) -> impl Iterator<Item = (&'a mut GpuSummary, usize)> {
    let indexes = card_indexes(fleet);
    summary.gpus.iter_mut().filter_map(move |row| {
        let index = *indexes.get(&(&*row.worker, row.gpu))?;
        Some((row, index))
    })
}

/// Fills in all of a summary that is judgement.
pub(super) fn judge(
    summary: &mut Summary,
    fleet: &Fleet,
    standard: &Standard,
    verifier: Option<&Verifier>,
    stage: Stage,
) {
    let mut rates = gpu_health::rates(&Case::new(fleet, standard, stage));
    for (row, index) in rows(summary, fleet) {
        let card @ Evidence { facts, .. } = &fleet.cards[index];
        row.rates = std::mem::take(&mut rates[index]);
        row.outputs_checked = standard.verify.then_some(card.outputs_checked);
        // Numbers can shift when a card drops out. A row goes on naming the card that it began with.
        if facts.uuid.first() != facts.uuid.last() {
            for (key, fact) in [
                (key::UUID, &facts.uuid),
                (key::SERIAL, &facts.serial),
                (key::PCI_ADDRESS, &facts.pci_address),
            ] {
                row.facts.extend(fact.first().map(|name| (key.into(), name.clone())));
            }
        }
    }
    let mut more = verifier.map(|it| it.findings(&fleet.cards, standard)).unwrap_or_default();
    let requirements = standard.requirements.iter().filter(|_| stage == Stage::End);
    for requirement in requirements.flat_map(|text| text.parse::<Requirement>()) {
        if fleet.has_partial_totals && requirement.needs_whole_fleet() {
            continue;
        }
        let breaches = requirement.breaches(summary).into_iter();
        more.extend(breaches.map(|finding| standard.complete(Kind::Requirement, finding)));
    }
    let judgement = gpu_health::judge(fleet, standard, stage, more);
    for (row, index) in rows(summary, fleet) {
        let result = &judgement.cards[index];
        (row.status, row.not_tested) = (result.status, result.not_tested.clone());
    }
    (summary.verdict, summary.findings) = (judgement.verdict, judgement.findings);
    (summary.checks, summary.coverage) = (judgement.checks, judgement.coverage);
    summary.notes.extend(judgement.notes);
    summary.add_pressure_to_findings();
}
