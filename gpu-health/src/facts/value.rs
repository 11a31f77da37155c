//! The types of facts, and how each is spelled.

use std::{collections::BTreeMap, fmt};

use strum::{Display, EnumString};

use super::{GpuDirect, Iommu, PortState};
use crate::Test;

/// The value of a fact.
pub trait Value: Clone + PartialOrd {
    /// `None` if the text is malformed.
    fn parse(text: &str) -> Option<Self>;

    /// The text that [`parse`](Self::parse) reads.
    fn spell(&self) -> String;
}

macro_rules! spelled_as_displayed {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok().filter(|_| !text.is_empty())
            }

            fn spell(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
spelled_as_displayed!(
    String,
    u32,
    u64,
    Switch,
    FabricState,
    Slowdown,
    Recovery,
    TensorPath,
    PeerLink,
    PortState,
    Iommu,
    GpuDirect
);

impl Value for f64 {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|number| (0.0..1e12).contains(number))
    }

    fn spell(&self) -> String {
        ((self * 10.0).round() / 10.0).to_string()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        u64::parse(text).map(|count| count > 0)
    }

    fn spell(&self) -> String {
        u8::from(*self).to_string()
    }
}

/// A mode of the card's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Switch {
    Off,
    On,
}

impl From<bool> for Switch {
    fn from(is_on: bool) -> Self {
        if is_on { Self::On } else { Self::Off }
    }
}

/// A reason for a lowered clock, as nvidia-smi names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Slowdown {
    ApplicationsClocksSetting,
    SwPowerCap,
    HwSlowdown,
    SyncBoost,
    SwThermalSlowdown,
    HwThermalSlowdown,
    HwPowerBrakeSlowdown,
    DisplayClockSetting,
    #[strum(default)]
    Other(String),
}

/// What the driver asks for, from the mildest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Recovery {
    None,
    #[strum(default)]
    Other(String),
    RecoverImexDomain,
    DrainAndReset,
    #[strum(serialize = "drain-p2p")]
    DrainP2p,
    Reset,
    BusReset,
    Reboot,
    SystemReboot,
}

/// A card's registration with the fabric manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum FabricState {
    Failed,
    NotStarted,
    InProgress,
    Completed,
}

/// PTX's instructions for tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum TensorPath {
    Mma,
    Wgmma,
}

/// What joins a card to its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum PeerLink {
    Pcie,
    Nvlink,
}

/// A compute capability's major and minor number, spelled like `9.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capability(pub u32, pub u32);

impl Value for Capability {
    fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        Some(Self(major.parse().ok()?, minor.parse().ok()?))
    }

    fn spell(&self) -> String {
        format!("{}.{}", self.0, self.1)
    }
}

/// A PCIe link, spelled like `Gen5 x16`. The narrower of two is the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Link {
    pub width: u32,
    pub generation: u32,
}

impl Link {
    /// Its raw bits in a nanosecond, one way.
    pub(crate) fn gigabits(self) -> f64 {
        let by_generation = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
        by_generation[(self.generation as usize).clamp(1, by_generation.len()) - 1]
            * f64::from(self.width)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gen{} x{}", self.generation, self.width)
    }
}

impl Value for Link {
    fn parse(text: &str) -> Option<Self> {
        let (generation, width) = text.strip_prefix("Gen")?.split_once(" x")?;
        let link = Self { generation: generation.parse().ok()?, width: width.parse().ok()? };
        (link.generation > 0 && link.width > 0).then_some(link)
    }

    fn spell(&self) -> String {
        self.to_string()
    }
}

/// The rate of copies from another of the worker's cards, spelled like `3:371.5`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[allow(missing_docs)]
pub struct PeerRate {
    pub gpu: u32,
    pub gb_s: f64,
}

impl Value for PeerRate {
    fn parse(text: &str) -> Option<Self> {
        let (gpu, gb_s) = text.split_once(':')?;
        Some(Self { gpu: Value::parse(gpu.trim())?, gb_s: Value::parse(gb_s.trim())? })
    }

    fn spell(&self) -> String {
        format!("{}:{:.1}", self.gpu, self.gb_s)
    }
}

/// Hashes of a test's kernel and operands, and of its results, spelled like `bf16:1a2b3c4d:5e6f7a8b`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[allow(missing_docs)]
pub struct CommonAnswer {
    pub test: Test,
    pub question: u32,
    pub answer: u32,
}

impl Value for CommonAnswer {
    fn parse(text: &str) -> Option<Self> {
        let (test, hashes) = text.split_once(':')?;
        let (question, answer) = hashes.split_once(':')?;
        let hash = |text| u32::from_str_radix(text, 16).ok();
        Some(Self { test: test.parse().ok()?, question: hash(question)?, answer: hash(answer)? })
    }

    fn spell(&self) -> String {
        format!("{}:{:08x}:{:08x}", self.test, self.question, self.answer)
    }
}

/// What a worker says of a test that has been registered.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum TestState {
    /// The operations or bytes in one Infer.
    Work(u64),
    /// Why the card cannot run it.
    Skipped(String),
}

impl TestState {
    pub(super) fn key(test: Test) -> String {
        format!("test_{test}")
    }

    /// Whether these facts, as text, say that the card cannot run the test.
    pub fn is_skipped(test: Test, facts: &BTreeMap<String, String>) -> bool {
        matches!(
            facts.get(&Self::key(test)).and_then(|text| Self::parse(text)),
            Some(Self::Skipped(_))
        )
    }
}

impl Value for TestState {
    fn parse(text: &str) -> Option<Self> {
        let skipped = text.strip_prefix("skipped:").map(|why| Self::Skipped(why.trim().into()));
        skipped.or_else(|| Value::parse(text).map(Self::Work))
    }

    fn spell(&self) -> String {
        match self {
            Self::Work(work) => work.to_string(),
            Self::Skipped(why) => format!("skipped: {why}"),
        }
    }
}

/// Values with commas between them, or `none`.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub struct List<T> {
    /// Those that could be read.
    pub items: Vec<T>,
    /// Whether that was all of them.
    pub is_whole: bool,
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self { items: items.into_iter().collect(), is_whole: true }
    }
}

impl<T: Value> Value for List<T> {
    fn parse(text: &str) -> Option<Self> {
        let parts = text.split(',').filter(|_| text != "none");
        let items = Vec::from_iter(parts.clone().filter_map(|part| T::parse(part.trim())));
        (!text.is_empty()).then(|| Self { is_whole: items.len() == parts.count(), items })
    }

    fn spell(&self) -> String {
        let unread = (!self.is_whole).then(|| "?".into());
        let parts = self.items.iter().map(T::spell).chain(unread);
        parts.reduce(|all, one| all + "," + &one).unwrap_or_else(|| "none".into())
    }
}
