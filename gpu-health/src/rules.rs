//! A file for each rule. A rule is a pure function of a fleet's evidence and the standard.

mod below_spec;
mod card_size;
mod collectives;
mod common_answers;
mod corrected_errors;
mod corrupt_output;
mod device_time;
mod ecc;
mod fabric;
mod heat_up;
mod missing_gpu;
mod nvlinks;
mod overheating;
mod pcie_link;
mod pcie_replays;
mod ports;
mod power_limit;
mod row_remap;
mod slow_burn;
mod slow_link;
mod slow_pairs;
mod slow_server;
mod starved_switch;
mod throttled;
mod unlike_nodes;
mod unlike_peers;
mod unused_floors;
mod work_done;
mod xid;

use std::time::Duration;

use clockwork_proto::ActionKind;

pub use self::below_spec::rates;
pub(crate) use self::work_done::WORK_DONE;
use crate::{
    Conclusion, Evidence, Facts, Finding, Fleet, Kind, Standard, evidence::Outcome, text::counting,
};

const BUSY: &str = "the card is busy with another program, so its speed says nothing of it";

/// Where several have one kind, a GPU passes only if none of them left it untested.
pub(crate) const RULES: &[Rule] = &[
    missing_gpu::RULE,
    corrupt_output::RULE,
    common_answers::RULE,
    ecc::RULE,
    corrected_errors::RULE,
    row_remap::RULE,
    xid::RULE,
    pcie_link::RULE,
    pcie_replays::RULE,
    nvlinks::RULE,
    fabric::RULE,
    overheating::RULE,
    heat_up::RULE,
    power_limit::RULE,
    unlike_peers::RULE,
    below_spec::RULE,
    slow_link::RULE,
    card_size::RULE,
    unused_floors::RULE,
    slow_burn::RULE,
    throttled::RULE,
    device_time::RULE,
    work_done::SLOW,
    work_done::STALLED,
    work_done::STARVED_HOST,
    slow_server::RULE,
    ports::RULE,
    unlike_nodes::RULE,
    starved_switch::RULE,
    collectives::SLOW,
    collectives::WRONG,
    collectives::FAILED,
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

/// For how long a passive check should go on reading a worker whose cards show this, since a sound
/// one can for a while: NVLinks train after a boot, and a change of state shows as a slowdown.
pub fn time_to_settle(cards: Vec<Facts>) -> Duration {
    let machine_gpus = cards.len();
    let evidence = |facts| {
        let mut card = Evidence { machine_gpus, ..Default::default() };
        card.read(facts, Default::default());
        card
    };
    let fleet = Fleet { cards: cards.into_iter().map(evidence).collect(), ..Default::default() };
    let standard = Standard::default();
    let case = Case::new(&fleet, &standard, Stage::End);
    let links =
        [nvlinks::RULE, fabric::RULE].into_iter().flat_map(|rule| (rule.judge)(&case).cards);
    if links.into_iter().any(|it| matches!(it, Conclusion::Found(_))) {
        return Duration::from_secs(15);
    }
    let is_slowed = case.cards().any(|card| card.slowdowns.faulty_readings == 1);
    if is_slowed { Duration::from_millis(2500) } else { Duration::ZERO }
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

    /// The cards, and those of the baseline.
    fn peers(&self) -> impl Iterator<Item = &'a Evidence> + Clone + use<'a> {
        self.fleet.cards.iter().chain(&self.fleet.baseline)
    }

    /// Such as "2 GPUs", if any card is like that.
    fn count(&self, is_counted: impl Fn(&Evidence) -> bool) -> Option<String> {
        let count = self.cards().filter(|card| is_counted(card)).count();
        (count > 0).then(|| counting(count as u64, "GPU"))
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
        let (standard, why_left_alone) = (self.standard, card.why_left_alone());
        // What a level or a kind of worker leaves out is no gap in the run.
        let does_not_apply = match needs {
            Needs::Work => standard.is_passive(),
            Needs::Facts => standard.workers.is_server(),
            Needs::Nothing => standard.is_passive() && obstacle.is_some(),
        };
        // A health check keeps up no steady load of one kind, and does not set out to find these.
        let is_aside = matches!(
            kind,
            Kind::Drift | Kind::Interference | Kind::CapacityShrink | Kind::ControllerBound
        ) && standard.is_check()
            && !standard.asks_for(kind);
        let lack = match why_left_alone.filter(|_| standard.is_check()) {
            _ if obstacle.is_some() || needs == Needs::Nothing || !self.was_idle(card) => {
                obstacle.map(|why| Outcome::NotTested(why.into()))
            }
            Some(why) if kind == Kind::CorruptOutput => {
                Some(Outcome::Incomplete(format!("the card was left alone, since {why}").into()))
            }
            // That one says it for all.
            Some(_) if needs == Needs::Work => Some(Outcome::NotApplicable),
            Some(_) => None,
            None if standard.has_only_collectives() && !card.has_failed_work => match (kind, needs)
            {
                (Kind::CorruptOutput, _) => {
                    Some(Outcome::Incomplete("none of the chosen tests ran on the card".into()))
                }
                (_, Needs::Work) => Some(Outcome::NotApplicable),
                _ => None,
            },
            None if standard.is_open_loop => Some(Outcome::NotTested(
                "it completed no work in the measured period: raise --rate, or leave it out".into(),
            )),
            None => Some(Outcome::NotTested("it completed no work in the measured period".into())),
        };
        let is_of_speed = |finding: &Finding| {
            (matches!(kind, Kind::SlowGpu | Kind::Drift | Kind::Interference | Kind::BelowSpec)
                && needs == Needs::Work)
                || finding.says("cause", WORK_DONE)
        };
        let new = match conclusion {
            Conclusion::NotApplicable => Outcome::NotApplicable,
            Conclusion::Found(all) if card.is_busy() && all.iter().all(is_of_speed) => {
                Outcome::Incomplete(BUSY.into())
            }
            Conclusion::Found(all) if !all.is_empty() => {
                let placed = all.into_iter().map(|it| it.at(&card.worker, Some(card.gpu)));
                found.extend(placed.map(|it| self.standard.complete(kind, it)));
                Outcome::Found
            }
            _ if does_not_apply => Outcome::NotApplicable,
            Conclusion::NotTested(_) if is_aside => Outcome::NotApplicable,
            Conclusion::NotTested(why) => lack.unwrap_or(Outcome::NotTested(why)),
            Conclusion::Incomplete(why) => lack.unwrap_or(Outcome::Incomplete(why)),
            _ => lack.unwrap_or(Outcome::Passed),
        };
        // Of two reasons that weigh the same, the first stands.
        if std::mem::discriminant(outcome) != std::mem::discriminant(&new) && new > *outcome {
            *outcome = new;
        }
    }
}
