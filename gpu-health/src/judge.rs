//! Runs every rule, and gathers the conclusions into findings, coverage and a verdict.

mod causes;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use serde::{Deserialize, Serialize};

use self::causes::without_symptoms;
use crate::{
    Case, Check, Coverage, Evidence, Finding, Fleet, Kind, Severity, Stage, Standard,
    evidence::Outcome,
    finding::UNDECIDED,
    rules::RULES,
    text::{Count, counting},
};

const MAX_REASONS: usize = 3;
const MAX_NAMED_BUSY: usize = 8;

/// A run's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// No finding is a failure.
    Pass,
    /// At least one is.
    Fail,
    /// The summary was taken while the run went on.
    Incomplete,
}

/// What a run shows of one GPU, from best to worst.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum GpuStatus {
    /// It did work, and nothing was found.
    Pass,
    /// Nothing was found, but it did no measured work, its run did not end, or a check that was asked
    /// for did not test it.
    Untested,
    /// It has a warning.
    Warning,
    /// It has a failure.
    Fail,
}

impl Finding {
    /// What it makes of the GPUs that it names. A check that could not be made says nothing against one.
    pub fn status(&self) -> GpuStatus {
        match self.severity {
            Severity::Failure if self.says("cause", "host-starved") => GpuStatus::Untested,
            Severity::Failure if self.says("blame", UNDECIDED) => GpuStatus::Untested,
            Severity::Failure => GpuStatus::Fail,
            Severity::Warning => GpuStatus::Warning,
        }
    }
}

/// What the evidence comes to.
#[derive(Clone, Debug)]
pub struct Judgement {
    /// It is `Incomplete` before the run's end.
    pub verdict: Verdict,
    /// Failures first, and without those that another explains.
    pub findings: Vec<Finding>,
    /// One for each of the fleet's cards.
    pub cards: Vec<CardResult>,
    /// What became of each kind of check.
    pub checks: BTreeMap<Kind, Check>,
    /// How many GPUs each kind tested.
    pub coverage: BTreeMap<Kind, Coverage>,
    /// What is worth knowing, and no finding.
    pub notes: Vec<String>,
}

/// What it comes to for one card.
#[derive(Clone, Debug)]
pub struct CardResult {
    /// The worst of its own findings and its worker's.
    pub status: GpuStatus,
    /// The checks that apply to it and did not test it.
    pub not_tested: Vec<Kind>,
}

/// Holds each card to the standard and to its peers.
///
/// `more` are findings that the controller draws afresh from the whole fleet for each judgement:
/// those of its requirements, and of its votes on outputs.
pub fn judge(fleet: &Fleet, standard: &Standard, stage: Stage, more: Vec<Finding>) -> Judgement {
    let case = Case::new(fleet, standard, stage);
    let (mut findings, mut notes) = ([fleet.findings.clone(), more].concat(), Vec::new());
    let concluded = case.cards().flat_map(|card| card.concluded.keys().copied());
    let of_kind = |kind| {
        let concluded = |card: &Evidence| card.concluded.get(&kind).cloned().unwrap_or_default();
        (kind, Vec::from_iter(case.cards().map(concluded)))
    };
    let kinds: BTreeSet<_> =
        Kind::built_in().chain(concluded.filter(|&it| it == Kind::Custom)).collect();
    let mut outcomes: BTreeMap<_, _> = kinds.into_iter().map(of_kind).collect();
    for rule in RULES {
        let (scope, ruling) = (rule.scope(standard), (rule.judge)(&case));
        findings.extend(ruling.findings.into_iter().map(|it| standard.complete(scope.kind, it)));
        notes.extend(ruling.note);
        let outcomes = outcomes.entry(scope.kind).or_default();
        for ((card, conclusion), outcome) in case.cards().zip(ruling.cards).zip(outcomes) {
            if !card.unrecorded.contains(&scope.kind) {
                case.weigh(scope, card, conclusion, outcome, &mut findings);
            }
        }
    }
    notes.extend(busy_note(&case));

    // A symptom's check reads `found`, though its cause hides the finding.
    let checks = findings.iter().map(|finding| (finding.kind, Check::Found)).collect();
    let findings = without_symptoms(findings, standard);
    let (verdict, cards, coverage) =
        (Verdict::Incomplete, statuses(&case, &findings), BTreeMap::new());
    let mut judgement = Judgement { verdict, findings, cards, checks, coverage, notes };
    outcomes.iter().for_each(|(&kind, outcomes)| judgement.cover(kind, outcomes, &case));
    if stage == Stage::End {
        judgement.decide(&case);
    }
    judgement.findings.sort_by_key(|finding| (Reverse(finding.severity), finding.kind));
    judgement
}

fn busy_note(case: &Case) -> Option<String> {
    let busy = case.cards().filter(|card| card.is_busy());
    let named = busy.clone().filter_map(|card| {
        let programs = card.facts.programs.last().filter(|it| !it.items.is_empty())?;
        Some(format!("; on {} GPU {}: {}", card.worker, card.gpu, programs.items.join(", ")))
    });
    let (count, named) = (busy.count() as u64, String::from_iter(named.take(MAX_NAMED_BUSY)));
    (count > 0).then(|| format!("another program kept {} busy{named}", counting(count, "GPU")))
}

fn statuses(case: &Case, findings: &[Finding]) -> Vec<CardResult> {
    let mut worst = HashMap::new();
    for finding in findings {
        let status = finding.status();
        let entry = worst.entry((finding.worker.as_deref(), finding.gpu)).or_insert(status);
        *entry = status.max(*entry);
    }
    let result = |card: &Evidence| {
        let found =
            [Some(card.gpu), None].map(|gpu| worst.get(&(Some(&*card.worker), gpu)).copied());
        let least = if case.was_idle(card) || card.is_cut_short {
            GpuStatus::Untested
        } else {
            GpuStatus::Pass
        };
        let status = found.into_iter().flatten().fold(least, GpuStatus::max);
        CardResult { status, not_tested: Vec::new() }
    };
    case.cards().map(result).collect()
}

impl Case<'_> {
    fn has_worked(&self) -> bool {
        let is_spared =
            self.standard.is_check() && self.cards().any(|it| it.why_left_alone().is_some());
        // Each card that such a check did not reach is `incomplete`.
        let is_spared = is_spared
            || (self.standard.has_only_collectives() && self.standard.severities.is_empty());
        self.fleet.has_worked || self.standard.is_passive() || is_spared
    }
}

impl Judgement {
    /// Marks the GPUs that a kind left untested. If it was asked for, that is a finding.
    fn cover(&mut self, kind: Kind, outcomes: &[Outcome], case: &Case) {
        let (mut coverage, mut reasons) = (Coverage::default(), Vec::<&str>::new());
        let (is_asked, mut is_lacking) = (case.standard.asks_for(kind), false);
        let is_required = case.standard.is_check() && !case.standard.severities.contains_key(&kind);
        for (card, outcome) in self.cards.iter_mut().zip(outcomes) {
            coverage.of += u64::from(*outcome != Outcome::NotApplicable);
            coverage.tested += u64::from(matches!(outcome, Outcome::Passed | Outcome::Found));
            let (Outcome::NotTested(why) | Outcome::Incomplete(why)) = outcome else { continue };
            card.not_tested.push(kind);
            if reasons.len() < MAX_REASONS && !reasons.contains(&&**why) {
                reasons.push(why);
            }
            if is_asked || (is_required && matches!(outcome, Outcome::Incomplete(_))) {
                is_lacking |= card.status != GpuStatus::Fail;
                card.status = card.status.max(GpuStatus::Untested);
            }
        }
        if coverage.of == 0 {
            reasons.push("it does not apply to this run");
            is_lacking |= is_asked;
        }
        coverage.why = (!reasons.is_empty()).then(|| reasons.join("; "));
        // A run that was cut short or did nothing fails for that.
        if is_lacking && case.stage == Stage::End && !case.fleet.is_cut_short && case.has_worked() {
            self.add(not_tested(kind, &coverage, case.standard));
        }
        let is_whole = coverage.of > 0 && coverage.tested == coverage.of;
        self.checks.entry(kind).or_insert(if is_whole { Check::Passed } else { Check::NotTested });
        self.coverage.insert(kind, coverage);
    }

    fn decide(&mut self, case: &Case) {
        let has_failed = self.findings.iter().any(|it| it.severity == Severity::Failure);
        // A run in which nothing succeeded never passes, whatever is allowed.
        if !has_failed && !case.has_worked() {
            let finding = Finding::new("no load or Infer succeeded in the measured period");
            let finding = case.standard.complete(Kind::NoProgress, finding);
            self.add(Finding { severity: Severity::Failure, ..finding });
        }
        self.verdict = if has_failed || !case.has_worked() { Verdict::Fail } else { Verdict::Pass };
    }

    fn add(&mut self, finding: Finding) {
        self.checks.insert(finding.kind, Check::Found);
        self.findings.push(finding);
    }
}

fn not_tested(kind: Kind, Coverage { tested, of, why }: &Coverage, standard: &Standard) -> Finding {
    let (tested_of, why) = (counting(*of, "GPU"), why.as_deref().unwrap_or_default());
    let asked = if standard.is_check() { "is part of this check" } else { "was asked for" };
    let message = format!("{kind} {asked}, and tested {} of {tested_of}: {why}", Count(*tested));
    let remedy = match standard.level {
        Some(_) => "Mend that and run again.",
        None => "Mend that and run again, or do not ask for that check.",
    };
    let finding = Finding::new(message).remedy(remedy).text("cause", "not-tested");
    standard.complete(Kind::Incomplete, finding.text("check", kind.to_string()))
}
