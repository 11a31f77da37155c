//! `config-mismatch`: a card's driver, VBIOS or ECC mode is not that of most like cards.

use std::collections::BTreeMap;

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Kind, facts::Value};

pub(super) const RULE: Rule = Rule::new(Kind::ConfigMismatch, Needs::Facts, judge);

/// Each with its cause and its name.
const COMPARED: [(&str, &str); 3] =
    [("driver", "driver"), ("vbios", "VBIOS"), ("ecc-mode", "ECC mode")];

fn setup(Evidence { facts, .. }: &Evidence) -> [Option<String>; COMPARED.len()] {
    [
        facts.driver.last().cloned(),
        facts.vbios.last().cloned(),
        facts.ecc_mode.last().map(Value::spell),
    ]
}

fn judge(case: &Case) -> Ruling {
    // By model: how many cards there are, and how many have each value of each fact.
    let mut models = BTreeMap::<_, (usize, [BTreeMap<String, usize>; COMPARED.len()])>::new();
    for card in case.peers() {
        let (cards, counts) = models.entry(card.model()).or_default();
        *cards += 1;
        for (counts, value) in counts.iter_mut().zip(setup(card)) {
            value.into_iter().for_each(|value| *counts.entry(value).or_default() += 1);
        }
    }
    case.each(|card| {
        let (own, (cards @ 2.., counts)) = (setup(card), &models[card.model()]) else {
            return Conclusion::NotApplicable;
        };
        let facts = COMPARED.into_iter().zip(&own).zip(counts);
        let findings = facts.filter_map(|(((cause, name), own), counts)| {
            // A tie goes to the last in order, which is `on` or, as a rule, the newer version.
            let (usual, count) = counts.iter().max_by_key(|&(_, count)| count)?;
            let own = own.as_ref().filter(|&own| own != usual)?;
            let message =
                format!("its {name} is {own}, against {usual} on {count} of {cards} like GPUs");
            Some(Finding::new(message).text("cause", cause).text("value", own).text("usual", usual))
        });
        // Some models have no ECC mode.
        let is_read = own.iter().zip(counts).all(|(own, peers)| own.is_some() || peers.is_empty());
        let is_read = is_read && own.iter().any(Option::is_some);
        let why_not = "the driver, VBIOS or ECC mode could not be read";
        Conclusion::of(findings, is_read, why_not)
    })
}
