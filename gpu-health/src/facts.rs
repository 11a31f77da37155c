//! Everything that a worker can say of a card, with its type.
//!
//! On the wire and in stored files, a fact is a key and some text. One that is missing or malformed
//! is `None`, and is never taken for sound.

mod port;
mod track;
mod value;

use std::collections::BTreeMap;

use clockwork_proto::Fact;
use serde::{Deserialize, Serialize};

pub use self::{
    port::{GpuDirect, Iommu, MAX_PORTS, Port, PortState},
    track::Track,
    value::{
        Capability, CommonAnswer, FabricState, Link, List, PeerLink, PeerRate, Recovery, Slowdown,
        Switch, TensorPath, TestState, Value,
    },
};
use crate::Test;

macro_rules! facts {
    ($(#[doc = $doc:literal] $constant:ident $key:ident: $type:ty,)*) => {
        /// Each fact's key, for reading the text that a summary stores.
        pub mod key {
            $(#[doc = $doc] pub const $constant: &str = stringify!($key);)*
            /// Those above.
            pub const ALL: &[&str] = &[$($constant),*];
        }

        /// One reading of a card.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Facts {
            $(#[doc = $doc] pub $key: Option<$type>,)*
            /// The tests that have been registered. Each has the key `test_NAME`.
            pub tests: BTreeMap<Test, TestState>,
            /// Its machine's ports, with `rdma_ports`. Each has the key `port_NAME`.
            pub ports: BTreeMap<String, Port>,
        }

        /// Every reading of a card so far.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Readings {
            $(
                #[doc = $doc]
                #[serde(skip_serializing_if = "Track::is_empty")]
                pub $key: Track<$type>,
            )*
        }

        impl Facts {
            /// Sets a fact from its text. An unknown key is ignored, since workers may add their own.
            pub fn set(&mut self, key: &str, text: &str) {
                match key {
                    $(key::$constant => self.$key = Value::parse(text.trim()),)*
                    _ if let Some(name) = key.strip_prefix("port_") => {
                        self.ports.extend(Port::parse(text.trim()).map(|port| (name.into(), port)));
                    }
                    _ => {
                        let test = key.strip_prefix("test_").and_then(|name| name.parse().ok());
                        self.tests.extend(test.zip(Value::parse(text.trim())));
                    }
                }
            }

            /// Those that are known, as they are sent.
            pub fn to_wire(&self) -> Vec<Fact> {
                let mut all = Vec::new();
                $(all.extend(self.$key.as_ref().map(|value| spelled(key::$constant.into(), value)));)*
                all.extend(self.tests.iter().map(|(&test, it)| spelled(TestState::key(test), it)));
                all.extend(self.ports.iter().map(|(name, it)| spelled(format!("port_{name}"), it)));
                all
            }

            /// Replaces facts with those that `other` knows.
            pub fn update(&mut self, other: Self) {
                $(self.$key = other.$key.or(self.$key.take());)*
                self.tests.extend(other.tests);
                self.ports.extend(other.ports);
            }
        }

        impl Readings {
            pub(crate) fn add(&mut self, facts: Facts) {
                $(self.$key.add(facts.$key);)*
            }
        }
    };
}

facts! {
    /// The machine's name for itself.
    HOST host: String,
    /// The card's model. Cards with the same name are like cards.
    NAME name: String,
    /// Its UUID.
    UUID uuid: String,
    /// Its serial number.
    SERIAL serial: String,
    /// If it is simulated: what tells its simulator from others, whose cards have the same UUIDs.
    SIMULATOR simulator: String,
    /// Its PCI address.
    PCI_ADDRESS pci_address: String,
    /// The driver's version.
    DRIVER driver: String,
    /// The version of its VBIOS.
    VBIOS vbios: String,
    /// Its CUDA compute capability.
    COMPUTE_CAPABILITY compute_capability: Capability,
    /// How many SMs it has.
    SM_COUNT sm_count: u64,
    /// Its SMs' highest clock.
    CLOCK_MAX_MHZ clock_max_mhz: f64,
    /// How much memory it has.
    MEMORY_MIB memory_mib: u64,
    /// Its memory is the host's, so most of it must be left alone.
    SHARES_HOST_MEMORY shares_host_memory: bool,
    /// Its memory's highest clock.
    MEMORY_CLOCK_MHZ memory_clock_mhz: f64,
    /// The width of its memory's bus.
    MEMORY_BUS_BITS memory_bus_bits: f64,
    /// Whether ECC is on.
    ECC_MODE ecc_mode: Switch,
    /// Why it has dropped out.
    LOST lost: String,
    /// How many other programs compute on it.
    OTHER_PROCESSES other_processes: u64,
    /// Their ids and names.
    PROGRAMS programs: List<String>,
    /// Why the worker does no work on it, though it may be sound.
    LEFT_ALONE left_alone: String,
    /// Whether it is divided into MIG slices.
    MIG_MODE mig_mode: Switch,
    /// The worker may have been shown only some of its machine's cards, as in a container.
    PARTIAL_VIEW partial_view: bool,

    /// Its SMs' clock.
    CLOCK_MHZ clock_mhz: f64,
    /// The share of the time for which a kernel was running.
    UTILIZATION_PCT utilization_pct: f64,
    /// Its chip's temperature.
    TEMPERATURE_C temperature_c: f64,
    /// Its memory's temperature.
    MEMORY_TEMPERATURE_C memory_temperature_c: f64,
    /// The highest temperature at which its chip is meant to run.
    TEMPERATURE_LIMIT_C temperature_limit_c: f64,
    /// Likewise for its memory.
    MEMORY_TEMPERATURE_LIMIT_C memory_temperature_limit_c: f64,
    /// The power that it draws.
    POWER_W power_w: f64,
    /// The power that it may draw.
    POWER_LIMIT_W power_limit_w: f64,
    /// That limit's default.
    POWER_LIMIT_DEFAULT_W power_limit_default_w: f64,
    /// What holds its clock down.
    THROTTLE_REASONS throttle_reasons: List<Slowdown>,
    /// For how long heat has held its clock down since the driver was loaded.
    THERMAL_SLOWDOWN_US thermal_slowdown_us: u64,
    /// For how long its power supply has.
    POWER_BRAKE_US power_brake_us: u64,

    /// Corrected ECC errors since the driver was loaded.
    ECC_CORRECTED ecc_corrected: u64,
    /// Uncorrected ECC errors since the driver was loaded.
    ECC_UNCORRECTED ecc_uncorrected: u64,
    /// How many rows of memory have been remapped in its life.
    REMAPPED_ROWS remapped_rows: u64,
    /// A bad row of memory waits to be remapped.
    REMAP_PENDING remap_pending: bool,
    /// A bad row of memory could not be remapped.
    REMAP_FAILED remap_failed: bool,
    /// Its SRAM errors are over the vendor's threshold.
    SRAM_THRESHOLD_EXCEEDED sram_threshold_exceeded: bool,
    /// Pages of memory that are no longer used, on cards before Ampere.
    RETIRED_PAGES retired_pages: u64,
    /// A bad page waits to be retired.
    RETIREMENT_PENDING retirement_pending: bool,
    /// The Xids that the driver has reported since the worker started.
    XIDS xids: List<u32>,
    /// Those from before that, in the kernel's log.
    EARLIER_XIDS earlier_xids: List<u32>,
    /// Those that the kernel's log calls fatal.
    FATAL_XIDS fatal_xids: List<u32>,
    /// What the driver says that it needs.
    RECOVERY_ACTION recovery_action: Recovery,

    /// Its PCIe link.
    PCIE_LINK pcie_link: Link,
    /// The best that its PCIe link can be.
    PCIE_LINK_MAX pcie_link_max: Link,
    /// The best that its slot can do, where the system shows that.
    PCIE_SLOT pcie_slot: Link,
    /// Whether an IOMMU translates its addresses, which PCIe peer copies do not survive.
    IOMMU_TRANSLATES iommu_translates: bool,
    /// PCIe packets that were sent again since the driver was loaded.
    PCIE_REPLAYS pcie_replays: u64,
    /// How many NVLinks it has.
    NVLINKS nvlinks: u64,
    /// How many of them are up.
    NVLINKS_UP nvlinks_up: u64,
    /// Replays and recoveries on its NVLinks since the driver was loaded.
    NVLINK_ERRORS nvlink_errors: u64,
    /// How far it has come in joining the NVSwitches, if there are any.
    FABRIC_STATE fabric_state: FabricState,
    /// How many InfiniBand and RoCE ports its machine has. Only a worker's first card says.
    RDMA_PORTS rdma_ports: u64,
    /// The mode of its machine's IOMMU, which that card says too.
    IOMMU iommu: Iommu,
    /// How those ports could reach a card's memory.
    GPUDIRECT gpudirect: GpuDirect,
    /// The version of NCCL that the worker found.
    NCCL nccl: String,

    /// The instructions with which the tests reach its tensor cores.
    TENSOR_PATH tensor_path: TensorPath,
    /// The fewest SMs that took part in any test that runs on each.
    SMS_TESTED sms_tested: u64,
    /// What it made of the problems that every card works.
    COMMON_ANSWERS common_answers: List<CommonAnswer>,
    /// How much of its memory the memory test covers.
    MEMORY_TESTED_MIB memory_tested_mib: u64,
    /// How many whole passes the memory test has made.
    MEMORY_PASSES memory_passes: u64,
    /// The rate of the latest copies from the host.
    PCIE_TO_DEVICE_GB_S pcie_to_device_gb_s: f64,
    /// The rate of the latest copies to the host.
    PCIE_TO_HOST_GB_S pcie_to_host_gb_s: f64,
    /// The rate of the latest copies from each other card.
    PEER_GB_S peer_gb_s: List<PeerRate>,
    /// What those copies crossed.
    PEER_LINK peer_link: PeerLink,
}

impl Facts {
    /// What no other card has. There is nothing such for a MIG slice, which gives its card's UUID.
    pub fn identity(&self) -> Option<(String, Option<String>)> {
        let is_ambiguous = self.mig_mode == Some(Switch::On)
            || (self.simulator.is_none() && self.name.as_deref().is_some_and(is_simulated));
        Some((self.uuid.clone().filter(|_| !is_ambiguous)?, self.simulator.clone()))
    }
}

/// Whether a card of this name is one of `worker-sim`'s.
pub fn is_simulated(name: &str) -> bool {
    name.starts_with("Simulated ")
}

fn spelled(key: String, value: &impl Value) -> Fact {
    Fact { key, value: value.spell() }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Facts {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut facts = Self::default();
        pairs.into_iter().for_each(|(key, text)| facts.set(key.as_ref(), text.as_ref()));
        facts
    }
}
