//! `ecc`: a card has counted uncorrected errors, in the run or before it.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind, facts::Switch, text::counting};

pub(super) const RULE: Rule =
    Rule::new(Kind::Ecc, Needs::Facts, |case| case.each(judge)).unless(|it| {
        it.workers.is_server().then_some("an inference server does not report ECC errors")
    });

fn judge(card: &Evidence) -> Conclusion {
    let counter = &card.facts.ecc_uncorrected;
    let Some((&first, &most)) = counter.first().zip(counter.highest()) else {
        return match (card.facts.ecc_mode.last(), card.catalogue()) {
            (Some(Switch::Off), _) => Conclusion::NotApplicable,
            (None, Some(model)) if !model.has_ecc => Conclusion::NotApplicable,
            // A card that can be read, and says nothing of ECC, has none.
            (None, None) if !card.facts.driver.is_empty() => Conclusion::NotApplicable,
            _ => Conclusion::Incomplete("the card does not report its ECC errors".into()),
        };
    };
    let finding = (most > 0).then(|| {
        let errors = counting(most, "uncorrected ECC error");
        let message = match most > first {
            true => format!("its count of uncorrected ECC errors rose from {first} to {most}"),
            false => format!("it has had {errors} since its driver was loaded"),
        };
        Finding::new(message).count("count", most)
    });
    let is_current = counter.current().is_some() && card.was_read_since_start;
    let why_not = "its count of ECC errors could not be read again after its work";
    Conclusion::required(finding, is_current, why_not)
}
