//! What a merge needs of a run, beyond its summary.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// The text of `merge.json`, on its way to whoever stores the run. It is no part of the summary's
/// value, so one that is read back equals the one that was written.
#[derive(Clone, Default)]
pub(crate) struct ForMerge(pub Option<Arc<String>>);

impl PartialEq for ForMerge {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for ForMerge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// The histograms behind a summary's percentiles, and the counts behind its means.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Histograms {
    /// LoadWeights, Infer and EvictWeights.
    pub fleet: [ActionTimes; 3],
    /// LoadWeights and Infer.
    pub models: Vec<[ActionTimes; 2]>,
    /// For LoadWeights and Infer, the samples of each part of the breakdown.
    pub breakdown: [[u64; 5]; 2],
    /// Latency and lag.
    pub requests: Option<[Times; 2]>,
    pub tokens: Option<TokenTimes>,
    pub model_tokens: Vec<TokenTimes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ActionTimes {
    pub profiled: u64,
    pub cache_hits: u64,
    pub exec: Times,
    pub e2e: Times,
}

/// TTFT, ITL and TPOT.
pub(crate) type TokenTimes = [Times; 3];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Times {
    pub count: u64,
    /// Each bucket's highest value, and its count.
    pub histogram: Vec<(u64, u64)>,
}

impl Histograms {
    /// Adds those of a run of the same models.
    pub fn add(&mut self, other: &Self) {
        let actions = self.fleet.iter_mut().chain(self.models.iter_mut().flatten());
        for (own, other) in actions.zip(other.fleet.iter().chain(other.models.iter().flatten())) {
            own.profiled = own.profiled.saturating_add(other.profiled);
            own.cache_hits = own.cache_hits.saturating_add(other.cache_hits);
            own.exec.add(&other.exec);
            own.e2e.add(&other.e2e);
        }
        for (own, other) in
            self.breakdown.as_flattened_mut().iter_mut().zip(other.breakdown.as_flattened())
        {
            *own = own.saturating_add(*other);
        }
        let requests = self.requests.iter_mut().flatten().zip(other.requests.iter().flatten());
        let own_tokens = self.tokens.iter_mut().chain(&mut self.model_tokens).flatten();
        let tokens = own_tokens.zip(other.tokens.iter().chain(&other.model_tokens).flatten());
        requests.chain(tokens).for_each(|(own, other)| own.add(other));
    }
}

impl Times {
    /// A value may then have several buckets.
    fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.histogram.extend(&other.histogram);
    }
}
