//! `below-spec`: a card has less memory or fewer SMs than its model, or than like cards.

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, peers::highest, text::Count};

pub(super) const RULE: Rule = Rule::new(Kind::BelowSpec, Needs::Facts, judge);

/// ECC takes a sixteenth of some cards' memory, and drivers keep different amounts back.
const LEAST_SHARE: f64 = 0.88;

fn sizes(card: &Evidence) -> [Option<u64>; 2] {
    [&card.facts.memory_mib, &card.facts.sm_count]
        .map(|it| it.lowest().copied().filter(|_| !card.is_mig()))
}

fn judge(case: &Case) -> Ruling {
    let peers = [0, 1].map(|part| {
        highest(case.peers().filter_map(|card| Some((card.model(), sizes(card)[part]? as f64))))
    });
    case.each(|card| {
        let (model, mut is_tested) = (card.catalogue(), false);
        let listed = [model.map(|it| it.memory_mib), model.map(|it| it.sm_count)];
        let findings =
            [("MiB of memory", "memory-size"), ("SMs", "sm-count")].into_iter().enumerate();
        let findings = Vec::from_iter(findings.filter_map(|(part, (unit, cause))| {
            let of_peers = peers[part].get(card.model()).map(|&it| (it as u64, "like GPUs have"));
            let (usual, whose) = listed[part].map(|it| (it, "its model has")).or(of_peers)?;
            let own = sizes(card)[part]?;
            is_tested = true;
            let message = format!("it has {} {unit}, and {whose} {}", Count(own), Count(usual));
            ((own as f64) < LEAST_SHARE * usual as f64).then(|| {
                Finding::new(message)
                    .remedy(
                        "Unless it is a share of a card by design, send this report to its vendor.",
                    )
                    .action(NextAction::Replace)
                    .text("cause", cause)
                    .count("value", own)
                    .count("usual", usual)
            })
        }));
        Conclusion::found_or(
            findings,
            if is_tested { Conclusion::Passed } else { Conclusion::NotApplicable },
        )
    })
}
