//! The settings of one run that would have done what several did.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value};
use stress_controller::print::printable;

use crate::StoredRun;

/// `INDEX/COUNT`, in a run that took its part of a whole fleet's workers and load.
const SHARE: &str = "share";
/// In a retest, all of the workers or nodes that its results cover.
const FLEET: &str = "fleet";
const EXPECT_GPUS: &str = "expect-gpus";
/// These have an item for each worker.
const JOINED: [&str; 4] = ["workers", "nodes", "metrics", "pid"];
/// These are over the fleet.
const SUMMED: [&str; 2] = ["rate", "verify-budget"];
/// These say how a controller reaches its workers, and not what it does with them.
const FREE: [&str; 8] = [
    "secret-file",
    "no-secret",
    "connect-timeout",
    "start-timeout",
    "ignore-worker-errors",
    "partition",
    "srun",
    "threads",
];
const SHOWN_CHARS: usize = 200;

pub(super) struct Whole {
    pub settings: Map<String, Value>,
    /// Those of every run, whether or not it is here.
    pub workers: Vec<String>,
    /// How many runs there should be.
    pub runs: usize,
    /// Says which are not here.
    pub missing: Option<String>,
}

impl Whole {
    /// There is at least one run.
    pub fn of(runs: &[StoredRun]) -> Result<Self, String> {
        let shares = shares(runs)?;
        let mut settings = Map::new();
        for key in runs.iter().filter_map(|run| run.settings.as_object()).flat_map(Map::keys) {
            if key != SHARE && !settings.contains_key(key) {
                settings.insert(key.clone(), setting(key, runs, shares.is_some())?);
            }
        }
        let listed = runs.iter().flat_map(|run| &run.fleet.workers).map(|it| it.worker.as_str());
        let planned =
            settings.get("workers").and_then(Value::as_array).filter(|_| shares.is_some());
        let planned = planned.into_iter().flatten().filter_map(Value::as_str);
        let mut seen = HashSet::new();
        let workers = planned.chain(listed).filter(|&it| seen.insert(it)).map(Into::into).collect();
        let missing = shares.as_ref().and_then(|(count, given)| {
            let first = (0..*count).find(|index| !given.contains_key(index))?;
            let absent = count - given.len();
            Some(format!("{absent} of the {count} shares stored no run, such as share {first}"))
        });
        Ok(Self { settings, workers, runs: shares.map_or(runs.len(), |it| it.0), missing })
    }
}

/// How many there are, and the runs by their index.
type Shares<'a> = (usize, BTreeMap<usize, &'a StoredRun>);

/// `None` if the runs were not made as shares.
fn shares(runs: &[StoredRun]) -> Result<Option<Shares<'_>>, String> {
    let share = |run: &StoredRun| {
        let (index, count) = run.settings[SHARE].as_str()?.split_once('/')?;
        index.parse::<usize>().ok().zip(count.parse().ok()).filter(|(index, count)| index < count)
    };
    let (count, mut given) = (share(&runs[0]).map(|(_, count)| count), BTreeMap::new());
    for run in runs {
        let (index, own_count) = share(run).unzip();
        if own_count != count {
            return Err(unlike(SHARE, &runs[0], run));
        }
        if let Some(other) = index.and_then(|index| given.insert(index, run)) {
            return Err(format!("{} and {} are the same share", other.name(), run.name()));
        }
    }
    Ok(count.map(|count| (count, given)))
}

/// Shares have the whole fleet's settings. Other runs have those of their own workers.
fn setting(key: &str, runs: &[StoredRun], are_shares: bool) -> Result<Value, String> {
    let (first, values) = (&runs[0].settings[key], runs.iter().map(|run| &run.settings[key]));
    let other = runs.iter().find(|run| run.settings[key] != *first);
    let combined = match key {
        _ if FREE.contains(&key) => Some(if other.is_some() { Value::Null } else { first.clone() }),
        _ if are_shares => None,
        FLEET => Some(Value::from_iter(runs.iter().flat_map(|run| {
            let keys =
                if run.settings[FLEET].is_null() { &["nodes", "workers"][..] } else { &[FLEET] };
            keys.iter().filter_map(|key| run.settings[key].as_array()).flatten().cloned()
        }))),
        _ if JOINED.contains(&key) => {
            let lists: Option<Vec<_>> = values.map(Value::as_array).collect();
            lists.map(|lists| lists.into_iter().flatten().cloned().collect())
        }
        _ if SUMMED.contains(&key) && first.is_u64() => values
            .map(Value::as_u64)
            .try_fold(0, |all: u64, one| all.checked_add(one?))
            .map(Into::into),
        _ if SUMMED.contains(&key) => {
            values.map(Value::as_f64).sum::<Option<f64>>().map(Into::into)
        }
        EXPECT_GPUS if other.is_some() || first.is_array() => expected_gpus(runs),
        _ => None,
    };
    match (combined, other) {
        (Some(value), _) => Ok(value),
        (None, Some(other)) => Err(unlike(key, &runs[0], other)),
        (None, None) => Ok(first.clone()),
    }
}

/// One for each worker, if every run has counts.
fn expected_gpus(runs: &[StoredRun]) -> Option<Value> {
    let of_run = |run: &StoredRun| match &run.settings[EXPECT_GPUS] {
        Value::Null => None,
        Value::Array(counts) => Some(counts.clone()),
        count => Some(vec![count.clone(); run.fleet.workers.len()]),
    };
    Some(runs.iter().map(of_run).collect::<Option<Vec<_>>>()?.concat().into())
}

fn unlike(key: &str, first: &StoredRun, other: &StoredRun) -> String {
    let [usual, own] =
        [first, other].map(|it| printable(&it.settings[key].to_string(), SHOWN_CHARS));
    let key = printable(key, SHOWN_CHARS);
    format!("{key} is {usual} in {}, and {own} in {}", first.name(), other.name())
}
