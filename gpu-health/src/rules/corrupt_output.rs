//! Whether enough of a GPU's results were checked. Wrong ones are the controller's own findings.

use std::collections::HashSet;

use super::{Case, Needs, Rule, Ruling};
use crate::{
    Conclusion, Evidence, Kind, Level, Standard, Test,
    text::{Count, Nanos},
};

pub(super) const RULE: Rule = Rule::new(Kind::CorruptOutput, Needs::Work, judge)
    .unless(|it| (!it.verify && !it.has_tests()).then_some("it needs --verify"));

/// Each of the eight seeded inputs twice. Fewer would miss even a GPU that is often wrong.
const LEAST_CHECKS: u64 = 16;
/// The driver and the worker keep up to a tenth of a small card's memory.
const LEAST_MEMORY_SHARE: f64 = 0.75;
/// Of a step that is shorter, the first load may take half.
const SHORTEST_STEP_NS: u64 = 1_000_000_000;

/// Like cards can run the same tests, but the peer test also needs a like machine.
fn twin(card: &Evidence, test: Test) -> (&str, Test, Option<&str>) {
    (card.model(), test, matches!(test, Test::Nvlink | Test::HostCopies).then_some(&card.worker))
}

fn judge(case: &Case) -> Ruling {
    let ran = case.peers().flat_map(|card| {
        card.tests.iter().filter(|(_, it)| it.has_run()).map(|(&test, _)| twin(card, test))
    });
    let ran = HashSet::<_>::from_iter(ran);
    let note = case.count(Evidence::is_mig).map(|gpus| match case.standard.is_passive() {
        true => format!("MIG is on for {gpus}, which hides NVLinks and row remaps"),
        false => format!("MIG is on for {gpus}, so at most one slice was tested, and not against the whole card's floors"),
    });
    let is_run_by_twin = |card: &Evidence, test| ran.contains(&twin(card, test));
    Ruling {
        note,
        ..case.each(|card| {
            conclude(card, unchecked(card, case.standard, is_run_by_twin), case.standard)
        })
    }
}

/// What the burn-in tests left out. A card may lack any but that of its memory, if like cards do too.
fn unchecked(
    card: &Evidence,
    standard: &Standard,
    is_run_by_twin: impl Fn(&Evidence, Test) -> bool,
) -> Option<String> {
    // The tests that join cards have a rule of their own.
    for (&test, evidence) in card.tests.iter().filter(|(test, _)| !test.is_collective()) {
        let planned_ns = standard.planned_ns.get(&test).filter(|&&ns| ns >= SHORTEST_STEP_NS);
        match (&evidence.skipped, evidence.ran_ns.zip(planned_ns)) {
            (Some(why), _) if !evidence.has_run() && is_run_by_twin(card, test) => {
                return Some(format!("{test} was skipped, though a like card ran it: {why}"));
            }
            (Some(why), _)
                if !evidence.has_run() && (test == Test::Memory || !card.has_burned()) =>
            {
                return Some(format!("{test} was skipped: {why}"));
            }
            (Some(_), _) => {}
            _ if !evidence.has_run() => return Some(format!("{test} gave no result")),
            (_, Some((ran_ns, &planned_ns))) if ran_ns < planned_ns / 2 => {
                let planned = Nanos(planned_ns as f64);
                return Some(format!(
                    "{test} ran for under half of its {planned}: see what held up the controller or the worker"
                ));
            }
            _ => {}
        }
    }
    if let Some((tested, all)) = card.facts.sms_tested.last().zip(card.facts.sm_count.last())
        && tested < all
    {
        return Some(format!("only {tested} of its {all} SMs took part in a test"));
    }
    if card.is_mig() && card.facts.partial_view.last() != Some(&true) {
        return Some("one MIG slice cannot stand for its card: turn MIG off".into());
    }
    if standard.level < Some(Level::Standard) || !card.tests.contains_key(&Test::Memory) {
        return None;
    }
    if card.facts.memory_passes.highest() < Some(&1) {
        return Some("no whole pass over the memory was reported: raise --duration".into());
    }
    let is_all_its_own = !card.is_mig() && card.facts.shares_host_memory.last() != Some(&true);
    let &tested = card.facts.memory_tested_mib.highest().filter(|_| is_all_its_own)?;
    let whole =
        card.facts.memory_mib.last().copied().or(card.catalogue().map(|it| it.memory_mib))?;
    ((tested as f64) < LEAST_MEMORY_SHARE * whole as f64).then(|| {
        format!(
            "only {} of its {} MiB were free to be tested: see what holds the rest",
            Count(tested),
            Count(whole)
        )
    })
}

fn conclude(card: &Evidence, unchecked: Option<String>, standard: &Standard) -> Conclusion {
    // An LLM server is held only to its own answers.
    if standard.workers.is_llm() {
        return Conclusion::NotApplicable;
    }
    if !card.tests.is_empty() {
        if let Some(why) = unchecked {
            return Conclusion::Incomplete(why.into());
        }
        let has_others = card.tests.len() < standard.models.len();
        if !has_others || !standard.verify || standard.is_check() {
            return Conclusion::Passed;
        }
    }
    let why_not = "fewer than 16 outputs could be compared: raise --duration or --verify-budget";
    Conclusion::of(None, card.outputs_checked >= LEAST_CHECKS, why_not)
}
