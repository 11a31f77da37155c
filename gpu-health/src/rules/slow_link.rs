//! `below-spec`: a card's copies are far slower than those of like cards.
//!
//! The machine sets a link's rate, so its floor is that of the slowest machine, and peers say more.

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Evidence, Finding, Kind, Test, facts::PeerLink, peers::highest};

pub(super) const RULE: Rule = Rule::new(Kind::BelowSpec, Needs::Work, judge);

/// Half of the lanes or the generation before make half. A slow partner among four costs a third.
const LEAST_SHARE: f64 = 0.6;

/// What makes two cards' rates comparable, and its rate.
fn measured(card: &Evidence, test: Test) -> Option<((&str, Test, usize), f64)> {
    let is_nvlink = card.facts.peer_link.last() == Some(&PeerLink::Nvlink);
    let machine = if test == Test::Nvlink { is_nvlink.then_some(card.machine_gpus)? } else { 0 };
    Some(((card.model(), test, machine), card.rate(test)?))
}

fn judge(case: &Case) -> Ruling {
    let links =
        |card| [Test::Pcie, Test::Nvlink].into_iter().filter_map(move |test| measured(card, test));
    let best = highest(case.peers().flat_map(links));
    case.each(|card| {
        let findings = links(card).filter(|_| case.stage > Stage::Interval).filter_map(
            |(key @ (_, test, _), rate)| {
                let &usual = best.get(&key).filter(|&&usual| rate < LEAST_SHARE * usual)?;
                // One that is under its floor has that finding, or a slow partner.
                (card.floor(test, case.standard) <= Some(rate)).then(|| {
                    Finding::new(format!(
                        "{test} reached {rate:.1} GB/s, against {usual:.1} on like GPUs"
                    ))
                    .model(test.model())
                    .text("cause", test.name())
                    .text("unit", "GB/s")
                    .text("reference", "peers")
                    .number("value", rate)
                    .number("usual", usual)
                })
            },
        );
        Conclusion::found_or(findings, Conclusion::NotApplicable)
    })
}
