//! Finds the nodes that the bad pairs have in common. Nodes are numbered from 0.

use std::{cmp::Reverse, collections::BTreeSet};

/// One of a node's trials with a partner.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Meeting {
    pub partner: usize,
    pub is_good: bool,
}

/// What each node's meetings show.
#[derive(Debug)]
pub struct Blame<'a> {
    meetings: &'a [Vec<Meeting>],
    /// Nodes that good pairs connect have the same number here.
    groups: Vec<usize>,
    largest_group: usize,
    at_fault: Vec<bool>,
}

impl<'a> Blame<'a> {
    /// The last word, once no more pairs will be tried.
    pub fn of(meetings: &'a [Vec<Meeting>]) -> Self {
        let mut blame = Self::by_witnesses(meetings, 2);
        // In a small fleet the sound nodes have all met several bad ones, so none is a witness.
        let never_passed = (0..meetings.len()).filter(|&node| {
            let can_tell = |&partner: &usize| blame.has_passed(partner);
            !blame.has_passed(node) && blame.unexplained(node).filter(can_tell).count() >= 2
        });
        Vec::from_iter(never_passed).into_iter().for_each(|node| blame.at_fault[node] = true);
        blame.name_those_with(2);
        blame
    }

    /// Blames a node only if it was bad with that many partners that nothing else speaks against.
    pub(super) fn by_witnesses(meetings: &'a [Vec<Meeting>], least: usize) -> Self {
        let groups = groups(meetings);
        let mut sizes = vec![0; meetings.len()];
        groups.iter().for_each(|&group| sizes[group] += 1);
        let largest_group = (0..sizes.len()).min_by_key(|&it| Reverse(sizes[it])).unwrap_or(0);
        let at_fault = vec![false; meetings.len()];
        let mut blame = Self { meetings, groups, largest_group, at_fault };
        blame.name_those_with(least);
        blame
    }

    /// Each node that is named clears its partners, which can then be witnesses against others.
    fn name_those_with(&mut self, least: usize) {
        loop {
            let witnesses = |node| {
                let is_witness = |&partner: &usize| {
                    self.has_passed(partner)
                        && !self.are_apart(node, partner)
                        && self.unexplained(partner).all(|other| other == node)
                };
                self.unexplained(node).filter(is_witness).count()
            };
            let named = (0..self.meetings.len()).filter(|&node| witnesses(node) >= least);
            let named = Vec::from_iter(named);
            if named.is_empty() {
                return;
            }
            named.into_iter().for_each(|node| self.at_fault[node] = true);
        }
    }

    /// Whether it is the cause of its bad pairs.
    pub fn is_at_fault(&self, node: usize) -> bool {
        self.at_fault[node]
    }

    /// Whether any of its pairs was good.
    pub fn has_passed(&self, node: usize) -> bool {
        self.meetings[node].iter().any(|it| it.is_good)
    }

    /// Each partner with which it was bad, where neither is known to be the cause.
    pub fn unexplained(&self, node: usize) -> impl Iterator<Item = usize> + use<> {
        let is_open =
            |it: &&Meeting| !(it.is_good || self.at_fault[node] || self.at_fault[it.partner]);
        BTreeSet::from_iter(self.meetings[node].iter().filter(is_open).map(|it| it.partner))
            .into_iter()
    }

    /// Whether each passed within its own group, and no good pair connects the two groups.
    pub fn are_apart(&self, first: usize, second: usize) -> bool {
        self.has_passed(first)
            && self.has_passed(second)
            && self.groups[first] != self.groups[second]
    }

    pub(super) fn is_in_largest_group(&self, node: usize) -> bool {
        self.groups[node] == self.largest_group && self.has_passed(node)
    }

    pub(super) fn group(&self, node: usize) -> usize {
        self.groups[node]
    }

    /// The groups between which every pair was bad, from the smallest. That points to a switch.
    pub fn divided_groups(&self) -> Vec<Vec<usize>> {
        let nodes = 0..self.meetings.len();
        let is_cut_off = |&node: &usize| self.unexplained(node).any(|it| self.are_apart(node, it));
        let divided =
            BTreeSet::from_iter(nodes.clone().filter(is_cut_off).map(|it| self.groups[it]));
        let members = |group| Vec::from_iter(nodes.clone().filter(|&it| self.groups[it] == group));
        let mut groups = Vec::from_iter(divided.into_iter().map(members));
        groups.sort_by_key(Vec::len);
        groups
    }
}

/// For each node, the lowest that good pairs connect it to.
fn groups(meetings: &[Vec<Meeting>]) -> Vec<usize> {
    fn root(parents: &mut [usize], mut node: usize) -> usize {
        while parents[node] != node {
            parents[node] = parents[parents[node]];
            node = parents[node];
        }
        node
    }
    let mut parents = Vec::from_iter(0..meetings.len());
    for (node, own) in meetings.iter().enumerate() {
        for meeting in own.iter().filter(|it| it.is_good) {
            let [first, second] = [node, meeting.partner].map(|it| root(&mut parents, it));
            parents[first.max(second)] = first.min(second);
        }
    }
    (0..meetings.len()).map(|node| root(&mut parents, node)).collect()
}
