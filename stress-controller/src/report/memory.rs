use serde::{Deserialize, Serialize};

/// One measure of one inference server's memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// The server's URL, as it was spelled.
    pub worker: String,
    /// `process-tree`, or the name of a Prometheus metric.
    pub source: String,
    /// Its growth over the later half of the cycles, for each reload of any model.
    pub bytes_per_reload: Option<f64>,
    /// One after each unload. A long run keeps from 512 to 1,024, evenly spaced.
    pub samples: Vec<MemorySample>,
}

/// A server's memory after an unload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemorySample {
    /// Which of the server's unloads it was, from 1.
    pub unload: u64,
    /// When, counted from the first connection attempt.
    pub at_ns: u64,
    /// The model that was unloaded.
    pub model: String,
    /// What the server then held.
    pub bytes: u64,
}
