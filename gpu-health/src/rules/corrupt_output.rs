//! Whether enough of a GPU's results were checked. Wrong ones are the controller's own findings.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Kind, Level, Standard, Test};

pub(super) const RULE: Rule = Rule::new(Kind::CorruptOutput, Needs::Work, |case| {
    case.each(|card| judge(card, case.standard))
})
.unless(|it| (!it.verify && !it.has_tests()).then_some("it needs --verify"));

/// Each of the eight seeded inputs twice. Fewer would miss even a GPU that is often wrong.
const LEAST_CHECKS: u64 = 16;

/// What the burn-in tests left out. A card may lack any of them but that of its memory.
fn unchecked(card: &Evidence, standard: &Standard) -> Option<String> {
    for (&test, evidence) in card.tests.iter().filter(|(_, evidence)| !evidence.has_run()) {
        match &evidence.skipped {
            Some(_) if test != Test::Memory && card.has_burned() => {}
            Some(why) => return Some(format!("{test} was skipped: {why}")),
            None => return Some(format!("{test} gave no result")),
        }
    }
    let is_partial =
        standard.level >= Some(Level::Standard) && card.facts.memory_passes.highest() < Some(&1);
    is_partial.then(|| "no whole pass over the memory was reported: raise --duration".into())
}

fn judge(card: &Evidence, standard: &Standard) -> Conclusion {
    // An LLM server is held only to its own answers.
    if standard.verify && standard.workers.is_llm() {
        return Conclusion::NotApplicable;
    }
    if !card.tests.is_empty() {
        if let Some(why) = unchecked(card, standard) {
            return Conclusion::NotTested(why.into());
        }
        let has_others = card.tests.len() < standard.models.len();
        if !has_others || !standard.verify || standard.level.is_some() {
            return Conclusion::Passed;
        }
    }
    let why_not = "fewer than 16 outputs could be compared: raise --duration or --verify-budget";
    Conclusion::of(None, card.outputs_checked >= LEAST_CHECKS, why_not)
}
