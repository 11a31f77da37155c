//! The burn-in tests, and the levels of a health check.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::types::ConfigError;

/// How far a [`HealthCheck`](crate::policies::HealthCheck) goes. It parses from and prints as its
/// name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Level {
    /// Reads the cards' facts, and starts no work.
    Passive,
    /// A minute: each test briefly, and then churn with checked outputs.
    Quick,
    /// Ten minutes: all of the memory, and long enough at full power to heat up.
    Standard,
    /// An hour: also all tests at once, and sharp steps in power.
    Long,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Level {
    type Err = ConfigError;

    fn from_str(name: &str) -> Result<Self, ConfigError> {
        let mut all = [Self::Passive, Self::Quick, Self::Standard, Self::Long].into_iter();
        all.find(|level| level.to_string() == name)
            .ok_or_else(|| ConfigError::new("level", "it must be passive, quick, standard or long"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Test {
    Bf16,
    Fp8,
    Tf32,
    Fp32,
    Fp64,
    Int8,
    Memory,
    Pcie,
    Nvlink,
}

impl Test {
    pub const ALL: [Self; 9] = {
        use Test::*;
        [Bf16, Fp8, Tf32, Fp32, Fp64, Int8, Memory, Pcie, Nvlink]
    };

    pub fn of_model(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|test| test.model() == path)
    }

    pub fn model(self) -> &'static str {
        self.spellings().0
    }

    /// The fact that gives the work in one Infer, or why it is skipped.
    pub fn fact(self) -> &'static str {
        self.spellings().1
    }

    pub fn name(self) -> &'static str {
        &self.model()["burn/".len()..]
    }

    fn spellings(self) -> (&'static str, &'static str) {
        match self {
            Self::Bf16 => ("burn/bf16", "test_bf16"),
            Self::Fp8 => ("burn/fp8", "test_fp8"),
            Self::Tf32 => ("burn/tf32", "test_tf32"),
            Self::Fp32 => ("burn/fp32", "test_fp32"),
            Self::Fp64 => ("burn/fp64", "test_fp64"),
            Self::Int8 => ("burn/int8", "test_int8"),
            Self::Memory => ("burn/memory", "test_memory"),
            Self::Pcie => ("burn/pcie", "test_pcie"),
            Self::Nvlink => ("burn/nvlink", "test_nvlink"),
        }
    }

    /// Its unit, and how much work in a nanosecond that is.
    pub fn unit(self) -> (&'static str, f64) {
        match self {
            Self::Memory | Self::Pcie | Self::Nvlink => ("GB/s", 1.0),
            Self::Int8 => ("TOP/s", 1e3),
            _ => ("TFLOP/s", 1e3),
        }
    }

    /// Cards share switches, so these give a card's own rate only while its neighbours' rest.
    pub fn is_link(self) -> bool {
        matches!(self, Self::Pcie | Self::Nvlink)
    }

    pub fn uses_tensor_cores(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp8 | Self::Tf32 | Self::Int8)
    }
}
