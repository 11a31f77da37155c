//! `link-degraded`: fewer of a card's NVLinks are up than its model, its peers or its past call for.

use std::collections::HashMap;

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Evidence, Finding, Kind};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, judge);

fn judge(case: &Case) -> Ruling {
    // The same model is joined in other ways in machines of other sizes.
    let mut most = HashMap::<_, u64>::new();
    for card in case.peers() {
        let known = most.entry((card.model(), card.machine_gpus)).or_default();
        *known = card.facts.nvlinks_up.highest().map_or(*known, |&up| up.max(*known));
    }
    let of_peers = |card: &Evidence| most[&(card.model(), card.machine_gpus)];
    let ruling = case.each(|card| conclude(card, of_peers(card), case.stage));
    let is_off = |card: &Evidence| {
        card.facts.nvlinks_up.highest() == Some(&0) && expected(card, 0, of_peers(card)) == 0
    };
    let note = case.count(is_off).map(|gpus| format!(
        "no NVLink is up on {gpus}, which is right with no bridges, or in a virtual machine of one or two cards; --baseline with a known good machine would tell"
    ));
    Ruling { note, ..ruling }
}

/// How many should be up, where `up` are.
fn expected(card: &Evidence, up: u64, of_peers: u64) -> u64 {
    let model = card.catalogue().filter(|model| model.nvlinks > 0);
    let is_on_board = model.is_some_and(|model| !model.board.is_empty());
    let of_model = model.map_or(0, |model| match is_on_board {
        // On a board of four, a third of a card's links go to each other card.
        true if card.machine_gpus <= 2 && 3 * up <= model.nvlinks => 0,
        false if up == 0 => 0,
        _ => model.nvlinks,
    });
    // Bridges join pairs, so an odd card has none.
    let is_odd_one = up == 0 && !is_on_board && card.machine_gpus % 2 == 1 && card.machine_gpus > 1;
    if is_odd_one { 0 } else { of_model.max(of_peers) }
}

fn conclude(card @ Evidence { facts, .. }: &Evidence, of_peers: u64, stage: Stage) -> Conclusion {
    let track = &facts.nvlinks_up;
    let (Some(&first), Some(&last), Some(&lowest), false) =
        (track.first(), track.last(), track.lowest(), card.is_mig())
    else {
        return match expected(card, 0, of_peers) > 0 && !card.is_mig() {
            true => Conclusion::NotTested("NVLinks could not be read".into()),
            false => Conclusion::NotApplicable,
        };
    };
    // Links that were still training at the start have until the end to come up.
    let (has_dropped, up) = if lowest < first { (true, lowest) } else { (false, last) };
    let links = expected(card, up, of_peers).max(track.highest().copied().unwrap_or(0));
    if links == 0 {
        return Conclusion::NotApplicable;
    }
    let finding = (up < links && (has_dropped || stage > Stage::Interval)).then(|| {
        Finding::new(format!("only {up} of its {links} NVLinks were up"))
            .remedy("Check nvidia-smi nvlink -s, the fabric manager's log, and the card's seating or bridges.")
            .text("cause", "nvlinks-down")
            .count("nvlinks_up", up)
            .count("nvlinks", links)
    });
    Conclusion::found_or(finding, Conclusion::Passed)
}
