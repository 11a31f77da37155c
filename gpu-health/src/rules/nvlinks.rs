//! `link-degraded`: some of a card's NVLinks are down.

use std::collections::HashSet;

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Finding, Kind};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, judge);

fn judge(case: &Case) -> Ruling {
    let linked = case.cards().filter(|card| card.facts.nvlinks_up.highest() > Some(&0));
    let linked: HashSet<_> = linked.map(|card| (&card.worker, card.model())).collect();
    case.each(|card| match (card.facts.nvlinks_up.lowest(), card.facts.nvlinks.highest()) {
        (_, Some(0)) => Conclusion::NotApplicable,
        (None, _) | (_, None) => Conclusion::NotTested("NVLinks could not be read".into()),
        (Some(up), Some(links)) if up >= links => Conclusion::Passed,
        _ if !linked.contains(&(&card.worker, card.model())) => Conclusion::NotTested(
            "no NVLink of its worker is up, which is right only if none is fitted".into(),
        ),
        (Some(&up), Some(&links)) => Conclusion::Found(vec![
            Finding::new(format!("only {up} of its {links} NVLinks were up"))
                .remedy("Check nvidia-smi nvlink -s, the fabric manager's log, and the card's seating or bridges.")
                .text("cause", "nvlinks-down")
                .count("nvlinks_up", up)
                .count("nvlinks", links),
        ]),
    })
}
