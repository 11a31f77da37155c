use serde::{Deserialize, Serialize};

/// What one GPU reached in one burn-in test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// What it reached, if the test ran.
    pub value: Option<f64>,
    /// Such as `TFLOP/s` or `GB/s`.
    pub unit: String,
    /// The least that a sound card of its kind reaches, if that is known.
    pub floor: Option<f64>,
}
