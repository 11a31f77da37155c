//! A simulated machine's ports. Each of its first cards has one, and the others share those.

use gpu_health::{
    Facts,
    facts::{GpuDirect, Iommu, Link, Port, PortState},
};

use crate::{device::SimulatedDevice, fault::Kind};

const MOST_PORTS: u32 = 8;
const ERROR_EVERY_NS: u64 = 100_000_000;
const FLAP_EVERY_NS: u64 = 5_000_000_000;

pub(crate) fn name(gpu: u32) -> String {
    format!("mlx5_{}", gpu % MOST_PORTS)
}

impl SimulatedDevice {
    pub fn add_ports(&self, facts: &mut Facts, now_ns: u64) {
        for gpu in 0..MOST_PORTS.min(self.cards.len() as u32) {
            let has = |kind| self.planted.is_active(kind, gpu, now_ns);
            let count =
                |kind, every_ns| Some(self.planted.longest_active_ns(kind, gpu, now_ns) / every_ns);
            let port = Port {
                state: Some(if has(Kind::PortDown) { PortState::Down } else { PortState::Active }),
                gbit_s: Some(if has(Kind::SlowPort) { 100.0 } else { 400.0 }),
                adapter: Some("simulated".into()),
                pcie: Some(Link {
                    generation: 5,
                    width: if has(Kind::NarrowPort) { 8 } else { 16 },
                }),
                errors: count(Kind::PortErrors, ERROR_EVERY_NS),
                downs: count(Kind::PortFlaps, FLAP_EVERY_NS),
            };
            facts.ports.insert(name(gpu), port);
        }
        let has = |kind| self.planted.is_active(kind, 0, now_ns);
        facts.rdma_ports = Some(facts.ports.len() as u64);
        facts.iommu = Some(if has(Kind::Iommu) { Iommu::Translated } else { Iommu::Passthrough });
        facts.gpudirect =
            Some(if has(Kind::NoGpudirect) { GpuDirect::Unavailable } else { GpuDirect::Peermem });
    }
}
