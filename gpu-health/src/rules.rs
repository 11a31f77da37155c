//! A file for each rule. A rule is a pure function of a fleet's evidence and the standard.

mod below_spec;
mod corrupt_output;
mod device_time;
mod ecc;
mod missing_gpu;
mod nvlinks;
mod pcie_link;
mod pcie_replays;
mod power_limit;
mod row_remap;
mod slow_burn;
mod slow_pairs;
mod slow_server;
mod throttled;
mod unlike_peers;
mod work_done;
mod xid;

use clockwork_proto::ActionKind;

pub(crate) use self::work_done::WORK_DONE;
use crate::{Conclusion, Evidence, Finding, Fleet, Kind, Standard, evidence::Outcome};

pub(crate) const BUSY: &str =
    "the card is busy with another program, so its speed says nothing of it";

/// Where several have one kind, a GPU passes only if none of them left it untested.
pub(crate) const RULES: &[Rule] = &[
    missing_gpu::RULE,
    corrupt_output::RULE,
    ecc::RULE,
    row_remap::RULE,
    xid::RULE,
    pcie_link::RULE,
    pcie_replays::RULE,
    nvlinks::RULE,
    power_limit::RULE,
    unlike_peers::RULE,
    below_spec::RULE,
    slow_burn::RULE,
    throttled::RULE,
    device_time::RULE,
    work_done::SLOW,
    work_done::STALLED,
    slow_server::RULE,
    // The controller evaluates these, since they are about its summary.
    Rule::new(Kind::Requirement, Needs::Nothing, |case| {
        case.each(|_| match case.standard.requirements.is_empty() {
            true => Conclusion::NotApplicable,
            false => Conclusion::of(None, case.stage == Stage::End, "the run had not ended"),
        })
    }),
];

pub(crate) struct Rule {
    kind: Kind,
    needs: Needs,
    obstacle: fn(&Standard) -> Option<&'static str>,
    pub judge: fn(&Case) -> Ruling,
}

impl Rule {
    const fn new(kind: Kind, needs: Needs, judge: fn(&Case) -> Ruling) -> Self {
        Self { kind, needs, obstacle: |_| None, judge }
    }

    const fn unless(self, obstacle: fn(&Standard) -> Option<&'static str>) -> Self {
        Self { obstacle, ..self }
    }

    pub fn scope(&self, standard: &Standard) -> Scope {
        Scope { kind: self.kind, needs: self.needs, obstacle: (self.obstacle)(standard) }
    }
}

/// The kinds that a rule cannot test under this standard, whatever the cards do, and why.
pub fn obstacles(standard: &Standard) -> impl Iterator<Item = (Kind, &'static str)> {
    RULES.iter().filter_map(|rule| Some((rule.kind, (rule.obstacle)(standard)?)))
}

/// What a rule says.
pub(crate) struct Ruling {
    /// One for each of the fleet's cards.
    pub cards: Vec<Conclusion>,
    /// Those that name their own place, which may be a GPU that never came.
    pub findings: Vec<Finding>,
    pub note: Option<String>,
}

/// What a check needs in order to test a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// It tests even a GPU that did nothing.
    Nothing,
    /// The card's facts are enough in a passive check. In any other run, the GPU must have worked.
    Facts,
    /// The GPU must have completed work.
    Work,
}

/// What a check is for, and what limits it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Scope {
    pub kind: Kind,
    pub needs: Needs,
    /// Why it cannot test any GPU, where the settings alone tell.
    pub obstacle: Option<&'static str>,
}

/// What a judgement is for. Some conclusions are drawn only from the run as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The findings of an interval.
    Interval,
    /// A summary of a run that is still going.
    Checkpoint,
    /// The last summary.
    End,
}

/// All that a rule may look at.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Case<'a> {
    pub fleet: &'a Fleet,
    pub standard: &'a Standard,
    pub stage: Stage,
    /// The lane by which a GPU counts as tested: Infers, unless the run has none.
    pub main_lane: ActionKind,
}

impl<'a> Case<'a> {
    #[allow(missing_docs)]
    pub fn new(fleet: &'a Fleet, standard: &'a Standard, stage: Stage) -> Self {
        let has_infers = fleet.cards.iter().any(|card| card.lanes.infer.successes > 0);
        let main_lane = if has_infers { ActionKind::Infer } else { ActionKind::LoadWeights };
        Self { fleet, standard, stage, main_lane }
    }

    pub(crate) fn cards(&self) -> std::slice::Iter<'a, Evidence> {
        self.fleet.cards.iter()
    }

    fn each(&self, judge: impl FnMut(&'a Evidence) -> Conclusion) -> Ruling {
        Ruling { cards: self.cards().map(judge).collect(), findings: Vec::new(), note: None }
    }

    /// Whether the card was to work, and did not.
    pub(crate) fn was_idle(&self, card: &Evidence) -> bool {
        card.lanes[self.main_lane].successes == 0 && !self.standard.is_passive()
    }

    /// Turns one check's conclusion into the card's outcome for its kind, and adds its findings to
    /// `found`. Only this grants a pass, and it grants none to a check that could not have failed.
    pub fn weigh(
        &self,
        Scope { kind, needs, obstacle }: Scope,
        card: &Evidence,
        conclusion: Conclusion,
        outcome: &mut Outcome,
        found: &mut Vec<Finding>,
    ) {
        let lack = match needs {
            Needs::Work if self.standard.is_passive() => Some("a passive check starts no work"),
            Needs::Nothing if self.standard.is_passive() && obstacle.is_some() => {
                Some("a passive check starts no work")
            }
            _ if obstacle.is_some() || needs == Needs::Nothing || !self.was_idle(card) => obstacle,
            _ if self.standard.is_open_loop => {
                Some("it completed no work in the measured period: raise --rate, or leave it out")
            }
            _ => Some("it completed no work in the measured period"),
        };
        let is_of_speed = |finding: &Finding| {
            matches!(kind, Kind::SlowGpu | Kind::Drift | Kind::Interference | Kind::BelowSpec)
                || finding.says("cause", WORK_DONE)
        };
        let new = match conclusion {
            Conclusion::NotApplicable => Outcome::NotApplicable,
            Conclusion::Found(all) if card.is_busy() && all.iter().all(is_of_speed) => {
                Outcome::NotTested(lack.unwrap_or(BUSY).into())
            }
            Conclusion::Found(all) if !all.is_empty() => {
                let placed = all.into_iter().map(|it| it.at(&card.worker, Some(card.gpu)));
                found.extend(placed.map(|it| self.standard.complete(kind, it)));
                Outcome::Found
            }
            Conclusion::NotTested(why) => Outcome::NotTested(lack.map_or(why, Into::into)),
            _ => lack.map_or(Outcome::Passed, |why| Outcome::NotTested(why.into())),
        };
        *outcome = match (std::mem::take(outcome), new) {
            // The first reason stands, but for one that decides the verdict.
            (Outcome::NotTested(first), Outcome::NotTested(why)) => {
                Outcome::NotTested(if why == BUSY { why } else { first })
            }
            (known, new) => new.max(known),
        };
    }
}
