//! Holds a GPU to the best of those like it, since most of a fleet can be sick at once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::checker::{SUSTAINED_WINDOWS, WINDOW};
use crate::{
    report::finding::Finding,
    types::{Nanos, Time},
};

/// A large fleet has a few freaks, so one in this many is passed over.
const FREAKS_IN: usize = 50;

/// For each group of at least two, nearly its lowest value.
pub(super) fn lowest<K: Ord>(values: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    let mut groups = BTreeMap::<K, Vec<f64>>::new();
    for (key, value) in values {
        groups.entry(key).or_default().push(value);
    }
    let best = |(key, mut values): (K, Vec<f64>)| {
        let rank = values.len() / FREAKS_IN;
        (values.len() >= 2).then(|| (key, *values.select_nth_unstable_by(rank, f64::total_cmp).1))
    };
    groups.into_iter().filter_map(best).collect()
}

pub(super) fn highest<K: Ord>(values: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    let mut best = lowest(values.map(|(key, value)| (key, -value)));
    best.values_mut().for_each(|value| *value = -*value);
    best
}

/// The worst of the trouble that was sustained, and when it was.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sustained<T> {
    /// The bad windows in a row so far: how many, and since when.
    streak: Option<(u32, Time)>,
    worst: Option<(f64, T)>,
    period: (Time, Time),
}

/// What a merge needs of trouble that was sustained.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Spell<T> {
    worst: T,
    from_ns: u64,
    until_ns: u64,
}

impl<T> Default for Sustained<T> {
    fn default() -> Self {
        Self { streak: None, worst: None, period: Default::default() }
    }
}

impl<T: Copy> Sustained<T> {
    /// Adds a window, with how bad it was if it was. Returns whether this is the first sign.
    pub fn add(&mut self, trouble: Option<(f64, T)>, now: Time) -> bool {
        let Some(trouble) = trouble else {
            self.streak = None;
            return false;
        };
        let (windows, since) = self.streak.get_or_insert((0, now - WINDOW));
        *windows += 1;
        if *windows < SUSTAINED_WINDOWS {
            return false;
        }
        let is_first = self.worst.is_none();
        self.period = (if is_first { *since } else { self.period.0 }, now);
        self.worst = self.worst.filter(|worst| worst.0 > trouble.0).or(Some(trouble));
        is_first
    }

    pub fn worst(&self) -> Option<T> {
        self.worst.map(|(_, trouble)| trouble)
    }

    pub fn save(&self) -> Option<Spell<T>> {
        Some(Spell { worst: self.worst()?, from_ns: self.period.0.0, until_ns: self.period.1.0 })
    }

    pub fn restored(spell: Option<Spell<T>>) -> Self {
        spell.map_or_else(Self::default, |Spell { worst, from_ns, until_ns }| Self {
            streak: None,
            worst: Some((0.0, worst)),
            period: (Time(from_ns), Time(until_ns)),
        })
    }

    /// Adds when it was, if it was sustained.
    pub fn date(&self, mut finding: Finding) -> Finding {
        if self.worst.is_none() {
            return finding;
        }
        let [from, until] = [self.period.0, self.period.1].map(|time| Nanos(time.0 as f64));
        finding.message += &format!(", between {from} and {until} into the run");
        finding.count("first_at_ns", self.period.0.0).count("last_at_ns", self.period.1.0)
    }
}
