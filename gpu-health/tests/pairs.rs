//! Measures the pairing and the blame on made-up fleets. `-- --nocapture` prints the table.

use std::collections::BTreeSet;

use gpu_health::collective::{
    blame::{Blame, Meeting},
    pairing::{FIRST_ROUNDS, MOST_ROUNDS, pairs},
};

const SIZES: [usize; 10] = [3, 4, 5, 8, 10, 17, 32, 100, 333, 1000];

/// Plays the rounds, and gives each node's meetings and the number of rounds.
fn play(
    nodes: usize,
    mut is_good: impl FnMut([usize; 2], usize) -> bool,
) -> (Vec<Vec<Meeting>>, usize) {
    let (mut meetings, present) = (vec![Vec::new(); nodes], Vec::from_iter(0..nodes));
    for round in 0.. {
        let pairs = pairs(&meetings, &present, round);
        assert_eq!(BTreeSet::from_iter(pairs.iter().flatten()).len(), 2 * pairs.len(), "{pairs:?}");
        if pairs.is_empty() {
            return (meetings, round);
        }
        for pair @ [first, second] in pairs {
            let is_good = is_good(pair, round);
            meetings[first].push(Meeting { partner: second, is_good });
            meetings[second].push(Meeting { partner: first, is_good });
        }
    }
    unreachable!()
}

/// SplitMix64's mixer, as a number that follows from its arguments alone.
fn chance(seed: usize, node: usize, round: usize) -> usize {
    let mix = |x: u64, by: u64| (x ^ (x >> 30)).wrapping_mul(by);
    let start = ((seed << 40 | node << 8 | round) as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
    (mix(mix(start, 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb) >> 33) as usize
}

#[derive(Debug, Default)]
struct Tally {
    fleets: usize,
    bad: usize,
    named: usize,
    /// Bad nodes that were bad in none of their trials.
    never_showed: usize,
    sound_blamed: usize,
    most_rounds: usize,
}

/// Up to a tenth of each fleet is bad, and at least one node. `shows` says in which rounds.
fn measure(sizes: &[usize], shows: impl Fn(usize, usize, usize) -> bool) -> Tally {
    let mut tally = Tally::default();
    for (&nodes, seed) in sizes.iter().flat_map(|nodes| (0..40).map(move |seed| (nodes, seed))) {
        let count = 1 + chance(seed, nodes, 99) % (nodes / 10).max(1);
        // In every fourth fleet they are neighbours.
        let place = |index| if seed % 4 == 0 { seed + index } else { chance(seed, index, 98) };
        let bad = BTreeSet::from_iter((0..count).map(|index| place(index) % nodes));
        let mut showed = BTreeSet::new();
        let (meetings, rounds) = play(nodes, |pair, round| {
            let causes = pair.into_iter().filter(|&it| bad.contains(&it) && shows(seed, it, round));
            causes.map(|node| showed.insert(node)).count() == 0
        });
        let blame = Blame::of(&meetings);
        let named = BTreeSet::from_iter((0..nodes).filter(|&node| blame.is_at_fault(node)));
        tally.fleets += 1;
        tally.bad += bad.len();
        tally.named += named.intersection(&bad).count();
        tally.never_showed += bad.len() - showed.len();
        tally.sound_blamed += named.difference(&bad).count();
        tally.most_rounds = tally.most_rounds.max(rounds);
    }
    tally
}

#[test]
fn a_sound_fleet_takes_three_rounds_whatever_its_size() {
    for nodes in [2].into_iter().chain(SIZES) {
        let (meetings, rounds) = play(nodes, |_, _| true);
        assert!(rounds == FIRST_ROUNDS && meetings.iter().all(|own| own.len() >= 2), "{nodes}");
    }
}

/// To the pairing, a node that is slow, hangs or corrupts is the same: bad in every pair.
#[test]
fn every_node_that_is_always_bad_is_named_and_no_other() {
    let tally = measure(&SIZES, |_, _, _| true);
    println!("always bad: {tally:?}");
    assert_eq!((tally.named, tally.sound_blamed), (tally.bad, 0));
    assert!(tally.most_rounds <= MOST_ROUNDS);
}

#[test]
fn a_node_that_flaps_is_named_and_its_partners_never_are() {
    let regular = measure(&SIZES[3..], |_, node, round| (node + round) % 2 == 0);
    let random = measure(&SIZES, |seed, node, round| chance(seed, node, round).is_multiple_of(2));
    println!("bad in every other round: {regular:?}\nbad in half of them, at random: {random:?}");
    assert_eq!((regular.sound_blamed, random.sound_blamed), (0, 0));
    assert_eq!(regular.named, regular.bad - regular.never_showed);
    assert!(10 * random.named >= 9 * (random.bad - random.never_showed));
}

#[test]
fn of_two_nodes_neither_is_blamed() {
    let (meetings, rounds) = play(2, |_, _| false);
    let blame = Blame::of(&meetings);
    assert!(rounds == FIRST_ROUNDS && !blame.is_at_fault(0) && !blame.is_at_fault(1));
    assert!(blame.unexplained(0).eq([1]));
}

#[test]
fn a_slow_switch_divides_the_fleet_and_blames_no_node() {
    type Side = fn(usize, usize) -> usize;
    let layouts: [Side; 4] = [
        |node, nodes| 2 * node / nodes,
        |node, _| usize::from(node < 2),
        |node, nodes| 4 * node / nodes.max(8),
        |node, _| usize::from(node % 16 < 4),
    ];
    for (nodes, side) in
        [8, 17, 32, 100, 1000].into_iter().flat_map(|it| layouts.map(|side| (it, side)))
    {
        let (meetings, _) = play(nodes, |[a, b], _| side(a, nodes) == side(b, nodes));
        let (blame, all) = (Blame::of(&meetings), 0..nodes);
        assert_eq!(all.filter(|&node| blame.is_at_fault(node)).count(), 0, "{nodes}");
        let groups = blame.divided_groups();
        let is_one_side =
            |group: &Vec<usize>| group.iter().all(|&it| side(it, nodes) == side(group[0], nodes));
        assert!(groups.len() >= 2 && groups.iter().all(is_one_side), "{groups:?}");
    }
}
