use serde::{Deserialize, Serialize};

/// What one GPU reached in one burn-in test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// What it reached, if the test ran.
    pub value: Option<f64>,
    /// Such as `TFLOP/s` or `GB/s`.
    pub unit: String,
    /// The least that a sound card of its kind reaches, if that is known and applies to this run.
    pub floor: Option<f64>,
    /// Why the worker skipped the test, if it did.
    pub skipped: Option<String>,
}

/// A card's sensors over one or more readings in a row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reading {
    /// When the last was taken, counted from the first connection attempt.
    pub at_ns: u64,
    /// The lowest.
    pub clock_mhz: Option<f64>,
    /// The highest.
    pub power_w: Option<f64>,
    /// The highest.
    pub temperature_c: Option<f64>,
}
