//! `below-spec`: a card's copies are slow only while its neighbours copy too.
//!
//! How cards share switches is the builder's choice, so a card is held only to those in the same
//! place in like machines.

use std::collections::{HashMap, HashSet};

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Evidence, Finding, Kind, Test};

pub(super) const RULE: Rule = Rule::new(Kind::BelowSpec, Needs::Work, judge);

const TEST: Test = Test::HostCopies;
/// An uplink with half of its lanes gives half.
const LEAST_SHARE: f64 = 0.6;
/// A card that keeps this much of its rate alone is held back by its own link.
const OWN_LINK_SHARE: f64 = 0.8;

fn place(card: &Evidence) -> (&str, usize, u32) {
    (card.model(), card.machine_gpus, card.gpu)
}

fn judge(case: &Case) -> Ruling {
    let mut rates = HashMap::<_, Vec<f64>>::new();
    for cards in [&case.fleet.cards, &case.fleet.baseline] {
        // Beside an idle card, the others get more.
        let idle = cards.iter().filter(|card| card.rate(TEST).is_none());
        let partly_idle = HashSet::<_>::from_iter(idle.map(|card| &card.worker));
        for card in cards.iter().filter(|card| !partly_idle.contains(&card.worker)) {
            rates.entry(place(card)).or_default().extend(card.rate(TEST));
        }
    }
    rates.values_mut().for_each(|rates| rates.sort_by(f64::total_cmp));
    let finding = |card: &Evidence| {
        let (rate, like) = card.rate(TEST).zip(rates.get(&place(card)))?;
        // A switch need not share fairly, so the best of many would be too much to ask.
        let usual = like[like.len() / 2];
        let is_shared = card.rate(Test::Pcie).is_none_or(|alone| rate < OWN_LINK_SHARE * alone);
        let is_over_floor = card.floor(TEST, case.standard) <= Some(rate);
        (case.stage > Stage::Interval && rate < LEAST_SHARE * usual && is_shared && is_over_floor).then(|| {
            Finding::new(format!(
                "with all cards copying at once it reached {rate:.1} GB/s, against {usual:.1} in the same place in like machines"
            ))
            .remedy("Check the uplink of the card's PCIe switch (lspci -vv), and the host's memory channels.")
            .model(TEST.model())
            .text("cause", TEST.name())
            .text("unit", "GB/s")
            .number("value", rate)
            .number("usual", usual)
        })
    };
    case.each(|card| Conclusion::found_or(finding(card), Conclusion::NotApplicable))
}
