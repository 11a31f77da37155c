use std::time::Duration;

use crate::types::ConfigError;

/// How far a GPU or the controller may stray. The numbers are shares: 0.1 is 10%.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Thresholds {
    /// Device time over that of like GPUs or over the profile: 10%.
    pub slow: f64,
    /// A steady rise in device time: 5%.
    pub drift: f64,
    /// The clock under its settled value or its peers': 15%, which is more than a boost clock's range.
    pub throttle: f64,
    /// Infers beside a load over Infers alone: 10%.
    pub interference: f64,
    /// The time for which the workers may be kept waiting by the controller: 20%.
    pub idle: f64,
    /// The time for which a lane may complete nothing while work waits, device time aside: 2 s.
    pub stall: Duration,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            slow: 0.1,
            drift: 0.05,
            throttle: 0.15,
            interference: 0.1,
            idle: 0.2,
            stall: Duration::from_secs(2),
        }
    }
}

impl Thresholds {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.stall < Duration::from_secs(1) {
            return Err(ConfigError::new("stall-threshold", "stall-threshold must be at least 1s"));
        }
        for (setting, share, under) in [
            ("slow-threshold", self.slow, 1e4),
            ("drift-threshold", self.drift, 1e4),
            ("throttle-threshold", self.throttle, 1.0),
            ("interference-threshold", self.interference, 1e4),
            ("idle-threshold", self.idle, 1.0),
        ] {
            if !(share > 0.0 && share < under) {
                return Err(ConfigError::new(
                    setting,
                    format!(
                        "{setting} must be over 0% and under {}%, not {}%",
                        under * 100.0,
                        share * 100.0
                    ),
                ));
            }
        }
        Ok(())
    }
}

/// How to verify outputs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verify {
    /// The input that the whole fleet may be sent for checking: 500 MB a second. Every Infer is
    /// checked while that fits, and beyond it an even sample of each GPU's.
    pub bytes_per_second: u64,
    /// Outputs are f32, and NaN is always wrong. `None` compares bit for bit. Otherwise two agree if no element differs
    /// by more than this share of the largest magnitude in either. Infinity never agrees.
    pub tolerance: Option<f64>,
}

impl Default for Verify {
    fn default() -> Self {
        Self { bytes_per_second: 500_000_000, tolerance: None }
    }
}

impl Verify {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.bytes_per_second == 0 {
            return Err(ConfigError::new(
                "verify-budget",
                "the budget for verifying must be over 0",
            ));
        }
        if self.tolerance.is_some_and(|tolerance| !(0.0..1.0).contains(&tolerance)) {
            return Err(ConfigError::new(
                "verify-tolerance",
                "the tolerance must be at least 0 and under 1",
            ));
        }
        Ok(())
    }
}
