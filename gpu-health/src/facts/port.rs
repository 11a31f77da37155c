//! What a worker says of its machine's InfiniBand and RoCE ports, and of the way to them.

use strum::{Display, EnumString};

use super::{Link, Value};

/// A worker reports no more, so that a card's facts stay within their limit.
pub const MAX_PORTS: usize = 40;

/// One reading of a port, spelled like `state=active,gbit_s=400,pcie=Gen5 x16`.
#[derive(Clone, Debug, Default, PartialEq, PartialOrd)]
pub struct Port {
    /// Whether it carries traffic.
    pub state: Option<PortState>,
    /// Its rate in Gb/s.
    pub gbit_s: Option<f64>,
    /// Its adapter's PCI vendor and device.
    pub adapter: Option<String>,
    /// Its adapter's PCIe link.
    pub pcie: Option<Link>,
    /// Errors on its cable since its counters were cleared.
    pub errors: Option<u64>,
    /// How often its link has gone down since then.
    pub downs: Option<u64>,
}

impl Value for Port {
    fn parse(text: &str) -> Option<Self> {
        fn field<T: Value>(text: &str, key: &str) -> Option<T> {
            text.split(',').find_map(|pair| T::parse(pair.strip_prefix(key)?.strip_prefix('=')?))
        }
        Some(Self {
            state: Some(field(text, "state")?),
            gbit_s: field(text, "gbit_s"),
            adapter: field(text, "adapter"),
            pcie: field(text, "pcie"),
            errors: field(text, "errors"),
            downs: field(text, "downs"),
        })
    }

    fn spell(&self) -> String {
        fn field(key: &str, value: &Option<impl Value>) -> Option<String> {
            value.as_ref().map(|value| format!("{key}={}", value.spell()))
        }
        let fields = [
            field("state", &self.state),
            field("gbit_s", &self.gbit_s),
            field("adapter", &self.adapter),
            field("pcie", &self.pcie),
            field("errors", &self.errors),
            field("downs", &self.downs),
        ];
        Vec::from_iter(fields.into_iter().flatten()).join(",")
    }
}

/// A port's logical state. In `init` and `armed` its link is up, and waits for a subnet manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum PortState {
    Down,
    Init,
    Armed,
    Active,
}

/// What the IOMMU does with a card's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Iommu {
    Off,
    Passthrough,
    Translated,
}

/// The means by which a port can reach a card's memory, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[allow(missing_docs)]
pub enum GpuDirect {
    Unavailable,
    DmaBuf,
    Peermem,
}
