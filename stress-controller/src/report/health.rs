use serde::{Deserialize, Serialize};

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
