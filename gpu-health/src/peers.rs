//! Holds a GPU to the best of those like it, since most of a fleet can be sick at once.

use std::collections::BTreeMap;

/// A large fleet has a few outliers, so the best one in this many is passed over.
const OUTLIERS_ONE_IN: usize = 50;

/// For each group of at least two, nearly its lowest value.
pub fn lowest<K: Ord>(values: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    let mut groups = BTreeMap::<K, Vec<f64>>::new();
    for (key, value) in values {
        groups.entry(key).or_default().push(value);
    }
    let best = |(key, mut values): (K, Vec<f64>)| {
        let rank = values.len() / OUTLIERS_ONE_IN;
        (values.len() >= 2).then(|| (key, *values.select_nth_unstable_by(rank, f64::total_cmp).1))
    };
    groups.into_iter().filter_map(best).collect()
}

/// For each group of at least two, nearly its highest value.
pub fn highest<K: Ord>(values: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    let mut best = lowest(values.map(|(key, value)| (key, -value)));
    best.values_mut().for_each(|value| *value = -*value);
    best
}
