//! Chooses each round's disjoint pairs among like nodes, which are numbered from 0.

use std::{cmp::Reverse, collections::VecDeque};

use super::blame::{Blame, Meeting};

/// The rounds in which every node takes part.
pub const FIRST_ROUNDS: usize = 3;
/// With those for suspects. It does not depend on the size of the fleet.
pub const MOST_ROUNDS: usize = 9;
/// One more than blame needs, since two partners that fail now and then can meet a sound node.
const WITNESSES: usize = 3;
const MOST_MEETINGS: usize = 3;

/// The pairs for that round, counted from 0, among the nodes that are `present`. There are none once
/// nothing is left to learn.
pub fn pairs(meetings: &[Vec<Meeting>], present: &[usize], round: usize) -> Vec<[usize; 2]> {
    let has_any_passed = meetings.iter().flatten().any(|it| it.is_good);
    match round {
        _ if present.len() < 2 => Vec::new(),
        ..FIRST_ROUNDS => everyone(present, round),
        _ if round < MOST_ROUNDS && (has_any_passed || round == FIRST_ROUNDS) => {
            suspects(meetings, present, round)
        }
        _ => Vec::new(),
    }
}

/// Each node meets both of its neighbours, which as a rule share its switch, and then a far node.
fn everyone(nodes: &[usize], round: usize) -> Vec<[usize; 2]> {
    let count = nodes.len();
    let pair = |index: usize| match round {
        0 | 1 => [2 * index + round, (2 * index + round + 1) % count],
        _ => [index, index + count.div_ceil(2)],
    };
    (0..count / 2).map(|index| pair(index).map(|place| nodes[place])).collect()
}

fn suspects(meetings: &[Vec<Meeting>], present: &[usize], round: usize) -> Vec<[usize; 2]> {
    let blame = Blame::by_witnesses(meetings, WITNESSES.min(meetings.len() - 1).max(2));
    let with = |node: usize, other| meetings[node].iter().filter(move |it| it.partner == other);
    let bad_count = |node: usize| meetings[node].iter().filter(|it| !it.is_good).count();
    let doubts = Vec::from_iter((0..meetings.len()).map(|node| blame.unexplained(node).count()));
    let mut round_pairs = Round { is_free: vec![false; meetings.len()], pairs: Vec::new() };
    present.iter().for_each(|&node| round_pairs.is_free[node] = true);
    let present = || present.iter().copied();

    // Nodes that fail with the rest and pass with each other are behind one switch.
    if round.is_multiple_of(2) {
        let is_outside = |node| !blame.is_in_largest_group(node);
        let has_met_one = |node: usize| meetings[node].iter().any(|it| is_outside(it.partner));
        let mut outside = VecDeque::from_iter(present().filter(|&node| is_outside(node)));
        for node in outside.clone() {
            if blame.has_passed(node) || !has_met_one(node) {
                let is_new = |other| with(node, other).count() == 0;
                round_pairs.pair(node, &mut outside, |it| {
                    is_new(it) && blame.group(it) != blame.group(node)
                });
            }
        }
    }
    // A pair that was bad once, between nodes that are otherwise sound, may have met other traffic.
    for node in present().filter(|&node| bad_count(node) == 1 && blame.has_passed(node)) {
        let is_alike = |other| bad_count(other) == 1 && blame.has_passed(other);
        let is_due = |other| is_alike(other) && with(node, other).count() == 1;
        round_pairs.pair(node, &mut blame.unexplained(node).collect(), is_due);
    }

    let mut partners = Vec::from_iter(present().filter(|&node| !blame.is_at_fault(node)));
    let mut suspects = partners.clone();
    // A trial with a bad partner said nothing of this node, so it gets another.
    let is_owed =
        |node: usize| bad_count(node) > 0 && meetings[node].len() - bad_count(node) < FIRST_ROUNDS;
    suspects.retain(|&node| doubts[node] > 0 || is_owed(node) || !blame.is_in_largest_group(node));
    suspects.sort_by_key(|&node| (blame.has_passed(node), Reverse(doubts[node])));
    partners.sort_by_key(|&node| (!blame.is_in_largest_group(node), doubts[node], bad_count(node)));
    let mut partners = VecDeque::from(partners);
    for node in suspects {
        round_pairs.pair(node, &mut partners, |other| with(node, other).count() == 0);
        // In a small fleet it has met them all.
        let may_tell = |other| {
            with(node, other).all(|it| it.is_good) && with(node, other).count() < MOST_MEETINGS
        };
        round_pairs.pair(node, &mut partners, may_tell);
    }
    round_pairs.pairs
}

struct Round {
    is_free: Vec<bool>,
    pairs: Vec<[usize; 2]>,
}

impl Round {
    /// Gives a node that is still free the first of the others that is free and suits it.
    fn pair(&mut self, node: usize, others: &mut VecDeque<usize>, suits: impl Fn(usize) -> bool) {
        let is_fit = |&other: &usize| other != node && self.is_free[other] && suits(other);
        let place = self.is_free[node].then(|| others.iter().position(is_fit)).flatten();
        if let Some(other) = place.and_then(|place| others.remove(place)) {
            (self.is_free[node], self.is_free[other]) = (false, false);
            self.pairs.push([node, other]);
        }
    }
}
