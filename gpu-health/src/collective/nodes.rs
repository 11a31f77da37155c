//! Sorts a fleet's nodes into those that can be compared, and says what their trials must reach.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{blame::Meeting, pairing::FIRST_ROUNDS};
use crate::{
    Evidence, Fleet, Standard, Test,
    evidence::{Collectives, Trial, With},
    peers::highest,
};

/// Half of a link's lanes make half of its rate, and sound nodes differ by far less.
pub(crate) const LEAST_SHARE: f64 = 0.7;

/// A node in one test.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    /// The card with which its evidence is kept.
    pub card: &'a Evidence,
    pub seen: &'a Collectives,
}

impl<'a> Node<'a> {
    pub fn name(self) -> &'a str {
        &self.card.worker
    }

    /// Its trials with all of its cards, alone or in a pair.
    pub fn trials(self) -> impl Iterator<Item = &'a Trial> + Clone {
        self.seen.trials.iter().filter(|it| matches!(it.with, With::Itself | With::Partner(_)))
    }

    /// Its trials with one card, each with that card.
    pub fn rails(self) -> impl Iterator<Item = (u32, &'a Trial)> + Clone {
        self.seen.trials.iter().filter_map(|trial| match trial.with {
            With::Rail { gpu, .. } => Some((gpu, trial)),
            _ => None,
        })
    }
}

/// Nodes with the same cards, as many of them, and for the network the same kinds of adapter.
pub(crate) struct LikeNodes<'a> {
    pub nodes: Vec<Node<'a>>,
    /// Nearly the best rate among them and the baseline's.
    pub usual: Option<f64>,
    pub floor: Option<f64>,
    /// The baseline has such a node.
    pub has_baseline: bool,
}

impl<'a> LikeNodes<'a> {
    pub fn all(fleet: &'a Fleet, standard: &Standard, test: Test) -> Vec<Self> {
        let (mut kinds, mut rates) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let mut in_baseline = BTreeSet::new();
        for (cards, is_baseline) in [(&fleet.cards, false), (&fleet.baseline, true)] {
            let with_ports =
                cards.iter().filter(|card| !card.ports.is_empty() && test == Test::Network);
            let ports: HashMap<_, _> = with_ports.map(|card| (&card.worker, &card.ports)).collect();
            let hosts: HashMap<_, _> =
                cards.iter().filter_map(|it| Some((&*it.worker, it.facts.host.last()?))).collect();
            for card in cards {
                let Some(seen) = card.collectives.get(&test) else { continue };
                let (node, ports) = (Node { card, seen }, ports.get(&card.worker));
                let ports = ports.into_iter().flat_map(|ports| ports.values());
                let adapters = BTreeSet::from_iter(ports.filter_map(|port| port.adapter.last()));
                let kind = (card.model(), seen.gpus.len(), adapters);
                // Two workers on one machine do not need the network to reach each other.
                let is_remote = |trial: &&Trial| {
                    let theirs = trial.partner().and_then(|partner| hosts.get(partner));
                    theirs.is_none() || theirs != hosts.get(node.name())
                };
                let own = node.trials().filter(is_remote).filter_map(|trial| trial.gb_s);
                rates.extend(own.map(|rate| (kind.clone(), rate)));
                if is_baseline {
                    in_baseline.insert(kind);
                } else {
                    // Two versions of NCCL may be unable to join each other.
                    let version = card.facts.nccl.last().filter(|_| test == Test::Network);
                    kinds.entry((kind, version)).or_default().push(node);
                }
            }
        }
        let usual = highest(rates.into_iter());
        let like = |((kind, _), nodes): ((_, _), Vec<Node<'a>>)| {
            let Node { card, seen } = nodes[0];
            // A floor is for a whole machine.
            let floor =
                standard.floors.of(test, card).filter(|_| seen.gpus.len() == card.machine_gpus);
            Self {
                usual: usual.get(&kind).copied(),
                floor,
                has_baseline: in_baseline.contains(&kind),
                nodes,
            }
        };
        kinds.into_iter().map(like).collect()
    }

    /// The rate under which a trial is slow.
    pub fn least(&self) -> f64 {
        (LEAST_SHARE * self.usual.unwrap_or(0.0)).max(self.floor.unwrap_or(0.0))
    }

    pub fn places(&self) -> HashMap<&'a str, usize> {
        self.nodes.iter().map(|node| node.name()).zip(0..).collect()
    }

    /// Each node's pairs, by the partners' places in `nodes`.
    pub fn meetings(&self) -> Vec<Vec<Meeting>> {
        let (places, least) = (self.places(), self.least());
        let meeting = |trial: &Trial| {
            Some(Meeting { partner: *places.get(trial.partner()?)?, is_good: trial.reaches(least) })
        };
        self.nodes.iter().map(|node| node.trials().filter_map(meeting).collect()).collect()
    }
}

/// Each worker and partner whose trial of the network was slow, wrong or failed.
pub fn bad_pairs<'a>(fleet: &'a Fleet, standard: &Standard) -> BTreeSet<(&'a str, &'a str)> {
    let mut pairs = BTreeSet::new();
    for like in LikeNodes::all(fleet, standard, Test::Network) {
        for node in &like.nodes {
            let bad = node.trials().filter(|trial| !trial.reaches(like.least()));
            pairs.extend(bad.filter_map(|trial| Some((node.name(), trial.partner()?))));
        }
    }
    pairs
}

/// For each kind of node that is to be retested, a few like nodes that passed. A node that never
/// came may be of any kind.
pub fn partners_for<'a>(
    fleet: &'a Fleet,
    standard: &Standard,
    retested: &HashSet<&str>,
    passed: &HashSet<&str>,
) -> Vec<&'a str> {
    let all = LikeNodes::all(fleet, standard, Test::Network);
    let with_partner = all.iter().filter(|like| like.nodes.len() > 1);
    let known = HashSet::<_>::from_iter(with_partner.flat_map(|like| like.places().into_keys()));
    let partners = |like: &LikeNodes<'a>| {
        let names = like.nodes.iter().map(|node| node.name());
        let is_wanted =
            !retested.is_subset(&known) || names.clone().any(|it| retested.contains(it));
        let sound =
            names.filter(|name| is_wanted && passed.contains(name) && !retested.contains(name));
        Vec::from_iter(sound.take(FIRST_ROUNDS))
    };
    all.iter().flat_map(partners).collect()
}
