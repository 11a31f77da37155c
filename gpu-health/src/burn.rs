//! The burn-in tests, their statuses and their rates, and the levels of a health check.

use std::fmt;

use clockwork_proto::Status;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::ParseError;

/// A burn-in test's result was wrong.
pub const WRONG_RESULT: Status = Status(200);
/// It was wrong on every SM alike, on a family of cards on which its kernel has never run.
pub const WRONG_ON_EVERY_SM: Status = Status(201);

/// What a wrong result's message says if none of a copy came over PCIe, which an IOMMU can cause.
pub const LOST_COPY: &str = "never arrived over PCIe";

/// How far a health check goes. It parses from and prints as its name in lower case.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", parse_err_ty = ParseError, parse_err_fn = unknown_level)]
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

fn unknown_level(_: &str) -> ParseError {
    ParseError("it must be passive, quick, standard or long".into())
}

/// A burn-in test. A worker offers each as the model `burn/NAME`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", prefix = "burn/")]
#[allow(missing_docs)]
pub enum Test {
    Bf16,
    Fp16,
    Fp8,
    Tf32,
    Fp32,
    Fp64,
    Fp64Tensor,
    Int8,
    Functions,
    OnChip,
    Memory,
    Pcie,
    Nvlink,
    HostCopies,
    Allreduce,
    Network,
}

impl Test {
    /// In the order in which they run, and in which tables show them.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The test that a model's path names, if it names one.
    pub fn of_model(path: &str) -> Option<Self> {
        path.strip_prefix("burn/")?.parse().ok()
    }

    /// Its model's path.
    pub fn model(self) -> &'static str {
        self.into()
    }

    /// Such as `bf16`.
    pub fn name(self) -> &'static str {
        &self.model()["burn/".len()..]
    }

    /// Its unit, and how much work in a nanosecond that is.
    pub fn unit(self) -> (&'static str, f64) {
        match self {
            _ if matches!(self, Self::OnChip | Self::Memory) || self.is_copy() => ("GB/s", 1.0),
            Self::Functions => ("GOP/s", 1.0),
            Self::Int8 => ("TOP/s", 1e3),
            _ => ("TFLOP/s", 1e3),
        }
    }

    /// Cards share switches, so these give a card's own rate only while its neighbours are idle.
    pub fn is_link(self) -> bool {
        matches!(self, Self::Pcie | Self::Nvlink)
    }

    /// These move data out of the card, so the machine sets their rates.
    pub fn is_copy(self) -> bool {
        self.is_link() || self.is_collective() || self == Self::HostCopies
    }

    /// These run on several cards as one, so a whole node has one result.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Allreduce | Self::Network)
    }

    /// Whether it can reach the tensor cores by either [`TensorPath`](crate::facts::TensorPath).
    pub fn has_tensor_paths(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp16 | Self::Fp8 | Self::Tf32 | Self::Int8)
    }

    /// No vendor publishes a peak for the others, so only like cards can show one to be slow.
    pub(crate) fn needs_a_floor(self) -> bool {
        !self.is_copy() && !matches!(self, Self::Functions | Self::OnChip)
    }

    /// A test that is never faster, and whose floor it takes if it has none.
    pub(crate) fn floor_lender(self) -> Option<Self> {
        match self {
            Self::Fp16 => Some(Self::Bf16),
            Self::Fp64Tensor => Some(Self::Fp64),
            _ => None,
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What one GPU reached in one burn-in test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// What it reached, if the test ran.
    pub value: Option<f64>,
    /// The lowest that it stayed at for half a second, if that was lower.
    pub lowest: Option<f64>,
    /// Such as `TFLOP/s` or `GB/s`.
    pub unit: String,
    /// The least that a sound card of its kind reaches, if that is known and applies to this run.
    pub floor: Option<f64>,
    /// The most power that it drew, if the test ran for long enough to tell.
    pub power_w: Option<f64>,
    /// Why the worker skipped the test, if it did.
    pub skipped: Option<String>,
    /// For an all-reduce, the time that 8 bytes take.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency_ns: Option<u64>,
    /// For an all-reduce, the transport that NCCL chose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    /// For `network`, each trial of the node with another. Only its first card has these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<Pair>,
}

/// One all-reduce between two nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pair {
    /// The other node's worker.
    pub partner: String,
    /// Its bus bandwidth, if it came to its end.
    pub value: Option<f64>,
    /// `passed`, `slow`, `failed` or `wrong`.
    pub result: String,
}

impl Rate {
    pub(crate) fn unknown(test: Test) -> Self {
        let (value, lowest, floor, power_w, skipped, latency_ns, transport, pairs) =
            Default::default();
        let unit = test.unit().0.into();
        Self { value, lowest, unit, floor, power_w, skipped, latency_ns, transport, pairs }
    }

    /// Whether it was under its floor at any time.
    pub fn is_low(&self) -> bool {
        self.lowest.or(self.value).zip(self.floor).is_some_and(|(rate, floor)| rate < floor)
    }

    /// Its value, or what it fell to if that was under its floor.
    pub fn reached(&self) -> Option<f64> {
        self.lowest.filter(|_| self.is_low()).or(self.value)
    }

    /// A rate to three figures or more, without its unit.
    pub fn spell(figure: f64) -> String {
        // A slow network would otherwise read 0.0.
        let decimals =
            if (0.0005..0.0995).contains(&figure) { 3 } else { usize::from(figure < 99.95) };
        format!("{figure:.decimals$}")
    }
}

/// Such as `812 > 494`, `12.1 (not judged)` or `skipped`, without the unit.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = Self::spell;
        match (self.reached(), self.floor) {
            (None, _) if self.skipped.is_some() => f.write_str("skipped"),
            (None, _) => f.write_str("no result"),
            (Some(value), None) => write!(f, "{} (not judged)", shown(value)),
            (Some(value), Some(floor)) if value < floor => {
                write!(f, "{} < {} LOW", shown(value), shown(floor))
            }
            (Some(value), Some(floor)) => write!(f, "{} > {}", shown(value), shown(floor)),
        }
    }
}
