//! `missing-gpu`: a worker lists fewer GPUs than it did, than was expected, or than its board or its
//! peers have, or says that one has dropped out.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Host, Kind, facts::key};

pub(super) const RULE: Rule = Rule::new(Kind::MissingGpu, Needs::Nothing, judge);

/// More than any machine has, and few enough to name one by one.
const MAX_NAMED: usize = 4096;

/// The first `count` numbers that are not listed.
fn absent(listed: &[u32], count: usize) -> impl Iterator<Item = u32> {
    (0..).filter(|number| listed.binary_search(number).is_err()).take(count.min(MAX_NAMED))
}

fn judge(case: &Case) -> Ruling {
    let mut cards_of = HashMap::<_, Vec<_>>::new();
    case.cards().for_each(|card| cards_of.entry(&card.worker).or_default().push(card));
    // A container may be shown any number of cards.
    let sees_all = |card: &&Evidence| card.facts.partial_view.last() != Some(&true);
    let card_of = |host: &Host| cards_of.get(&host.worker)?.last().copied().filter(sees_all);
    // By model: how many workers list each number of GPUs.
    let mut counts = BTreeMap::<_, BTreeMap<usize, usize>>::new();
    for host in &case.fleet.hosts {
        *counts
            .entry(card_of(host).map(Evidence::model))
            .or_default()
            .entry(host.listed_gpus.len())
            .or_default() += 1;
    }
    let baseline = case.fleet.baseline.iter().filter(sees_all);
    for (_, model, gpus) in
        HashSet::<_>::from_iter(baseline.map(|it| (&it.worker, it.model(), it.machine_gpus)))
    {
        *counts.entry(Some(model)).or_default().entry(gpus).or_default() += 1;
    }

    let (mut findings, mut tested) = (Vec::new(), HashSet::new());
    let is_server = case.standard.workers.is_server();
    for host in &case.fleet.hosts {
        findings.extend(gone(host, cards_of.get(&host.worker).map_or(&[], Vec::as_slice)));
        let card = card_of(host).filter(|_| !is_server && host.expected_gpus.is_none());
        let by_peers = card.and_then(|card| usual_count(host, card, &counts[&Some(card.model())]));
        if host.expected_gpus.is_some() || by_peers.is_some() {
            tested.insert(&host.worker);
        }
        findings.extend(by_peers.into_iter().flat_map(|usual| too_few(host, usual, case)));
    }
    let why_not = "nothing says how many GPUs there should be: add --expect-gpus";
    let ruling = case.each(|card| match tested.contains(&card.worker) {
        false if is_server || case.standard.is_check() => Conclusion::NotApplicable,
        is_tested => Conclusion::of(None, is_tested, why_not),
    });
    Ruling { findings, ..ruling }
}

/// The GPUs that are lost, were dropped from the list, or were expected and never listed.
fn gone(host: &Host, cards: &[&Evidence]) -> Vec<Finding> {
    let mut messages = BTreeMap::new();
    if let Some((expected, listed)) = host.expected_gpus.zip(host.fewest_gpus.as_ref()) {
        let message = format!("the worker lists {} of the {expected} GPUs expected", listed.len());
        let numbers = absent(listed, (expected as usize).saturating_sub(listed.len()));
        messages.extend(numbers.map(|number| (number, message.clone())));
    }
    let dropped = "the worker listed this GPU earlier, and no longer does";
    messages.extend(host.dropped_gpus.iter().map(|&number| (number, dropped.into())));
    let lost = |card: &&Evidence| {
        Some((card.gpu, format!("it dropped out: {}", card.facts.lost.first()?)))
    };
    messages.extend(cards.iter().filter_map(lost));
    let finding = |(number, message)| {
        let finding = Finding::new(message).at(&host.worker, Some(number));
        let card = cards.iter().find(|card| card.gpu == number);
        card.into_iter().fold(finding, |finding, card| name(finding, displaced_by(card, cards)))
    };
    messages.into_iter().map(finding).collect()
}

/// Numbers can shift when a card drops out. If this one has only moved to another number, this
/// follows those that it pushed out, to the one that is really gone.
fn displaced_by<'a>(card: &'a Evidence, cards: &[&'a Evidence]) -> &'a Evidence {
    let next = |from: &&Evidence| {
        let mut moved = cards.iter().filter(|it| it.facts.uuid.first() != it.facts.uuid.last());
        moved.find(|it| it.facts.uuid.last() == from.facts.uuid.first()).copied()
    };
    // More than any machine has; a worker that makes up UUIDs could go round for ever.
    std::iter::successors(Some(card), next).take(64).last().unwrap_or(card)
}

/// Names the card that first had that number.
fn name(mut finding: Finding, Evidence { gpu, facts, .. }: &Evidence) -> Finding {
    let mut names = Vec::new();
    for (key, fact) in [
        (key::UUID, &facts.uuid),
        (key::SERIAL, &facts.serial),
        (key::PCI_ADDRESS, &facts.pci_address),
    ] {
        let Some(name) = fact.first() else { continue };
        names.push(format!("{} {name}", key.replace('_', " ")));
        finding = finding.text(key, name);
    }
    if !names.is_empty() {
        finding.message += &format!(" ({})", names.join(", "));
    }
    Finding { gpu: Some(*gpu), ..finding }
}

/// How many GPUs the worker should have, and what says so. `None` if nothing can tell.
///
/// Fleets mix machines of 8, 4 and 2, so a count is odd only if few share it or none is built so.
fn usual_count(
    host: &Host,
    card: &Evidence,
    counts: &BTreeMap<usize, usize>,
) -> Option<(usize, &'static str)> {
    let count = host.listed_gpus.len();
    let sizes = card.catalogue().map_or(&[][..], |model| &model.board);
    let of_board = sizes.iter().find(|&&size| size >= count).map(|&size| (size, "its board has"));
    let larger = counts.range(count + 1..).max_by_key(|&(&gpus, workers)| (workers, Reverse(gpus)));
    let of_peers = match larger {
        Some((&usual, &workers)) => {
            (workers >= counts[&count] || !count.is_power_of_two()).then_some(usual)
        }
        None => (counts.values().sum::<usize>() > 1).then_some(count),
    };
    // A count that a board has is the builder's choice.
    of_board.or(of_peers.map(|usual| (usual, "others like it have")))
}

fn too_few(host: &Host, (usual, whose): (usize, &str), case: &Case) -> Vec<Finding> {
    let count = host.listed_gpus.len();
    let remedy = Kind::MissingGpu.remedy().to_owned()
        + " If it is meant to have fewer, give the counts with --expect-gpus.";
    let finding = |number| {
        let finding = Finding::new(format!("the worker lists {count} GPUs, and {whose} {usual}"))
            .at(&host.worker, Some(number))
            .remedy(&remedy)
            .text("cause", "peers");
        if case.standard.is_check() && !count.is_power_of_two() { finding } else { finding.minor() }
    };
    absent(&host.listed_gpus, usual - count).map(finding).collect()
}
