//! `link-degraded`: a PCIe link is narrower or slower than it should be in this machine.
//!
//! NVML's best link is often the card's and not the slot's, and many machines wire half of the lanes.
//! So falling short of that is a fault only if the model, the slot, peers or its own past say so.

use std::collections::HashMap;

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Kind, facts::Link};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, judge);

/// No machine that takes these cards has older slots.
const OLDEST_GENERATION: u32 = 3;

/// Its narrowest width, at the generation that it has or would have under load.
fn link(Evidence { facts, pcie, .. }: &Evidence) -> Option<Link> {
    let generation = pcie.slow_generation.unwrap_or(facts.pcie_link_max.last()?.generation);
    Some(Link { generation, width: facts.pcie_link.lowest()?.width })
}

fn judge(case: &Case) -> Ruling {
    let mut best = HashMap::<_, Link>::new();
    for (model, link) in case.peers().filter_map(|card| Some((card.model(), link(card)?))) {
        let Link { width, generation } = best.entry(model).or_insert(link);
        (*width, *generation) = (link.width.max(*width), link.generation.max(*generation));
    }
    let finding = |card: &Evidence| fault(card, link(card)?, best[card.model()]);
    let is_unexplained = |card: &Evidence| {
        let is_short = link(card).is_some_and(|own| Some(&own) != card.facts.pcie_link_max.last());
        is_short && card.facts.pcie_slot.is_empty() && finding(card).is_none()
    };
    let note = case.count(is_unexplained).map(|gpus| {
        let example = case.cards().find(|card| is_unexplained(card));
        let links = example.and_then(|card| link(card).zip(card.facts.pcie_link_max.last()));
        let links = links.map(|(own, best)| format!("{own} of {best}")).unwrap_or_default();
        format!("the PCIe link of {gpus} is {links}, which may be how the machine is wired; --baseline with a known good machine would tell")
    });
    let ruling = case.each(|card| {
        let is_readable =
            card.facts.pcie_link.current().and(card.facts.pcie_link_max.current()).is_some();
        // Only a card at work shows its link's speed.
        let is_idle = case.standard.is_passive() || card.why_left_alone().is_some();
        let is_whole =
            is_idle || card.pcie.was_at_full_speed || card.pcie.slow_generation.is_some();
        let why_not = match is_readable {
            true => "the PCIe link has its width, but its speed was not read under load",
            false => "the PCIe link could not be read",
        };
        Conclusion::of(finding(card), is_readable && is_whole, why_not)
    });
    Ruling { note, ..ruling }
}

fn fault(
    card @ Evidence { facts, pcie, .. }: &Evidence,
    own: Link,
    peers: Link,
) -> Option<Finding> {
    let (&best, slot) = (facts.pcie_link_max.last()?, facts.pcie_slot.last());
    let widths = [
        facts.pcie_link.highest().map(|link| link.width),
        card.catalogue().and_then(|model| model.pcie_lanes),
        slot.map(|slot| slot.width.min(best.width)),
    ];
    let generations = [
        pcie.was_at_full_speed.then_some(best.generation),
        Some(OLDEST_GENERATION.min(best.generation)),
        slot.map(|slot| slot.generation.min(best.generation)),
    ];
    let (cause, message) = if let Some(width) =
        widths.into_iter().flatten().max().filter(|&it| own.width < it)
    {
        ("pcie-width", format!("its PCIe link has {} of its {width} lanes", own.width))
    } else if generations.into_iter().flatten().any(|generation| own.generation < generation) {
        ("pcie-generation", format!("its PCIe link stayed at {own} under load, and can do {best}"))
    } else if own != peers {
        let cause = if own.width < peers.width { "pcie-width" } else { "pcie-generation" };
        (cause, format!("its PCIe link is {own}, against {peers} on like GPUs"))
    } else {
        return None;
    };
    Some(
        Finding::new(message)
            .text("cause", cause)
            .text("link", own.to_string())
            .text("link_max", best.to_string()),
    )
}
