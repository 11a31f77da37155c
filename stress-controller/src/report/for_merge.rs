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
#[derive(Serialize, Deserialize)]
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

#[derive(Serialize, Deserialize)]
pub(crate) struct ActionTimes {
    pub profiled: u64,
    pub cache_hits: u64,
    pub exec: Times,
    pub e2e: Times,
}

/// TTFT, ITL and TPOT.
pub(crate) type TokenTimes = [Times; 3];

#[derive(Serialize, Deserialize)]
pub(crate) struct Times {
    pub count: u64,
    /// Each bucket's highest value, and its count.
    pub histogram: Vec<(u64, u64)>,
}
