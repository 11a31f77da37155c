//! What a simulated card says of itself.

use clockwork_proto::Fact;

use crate::{device::SimulatedDevice, fault::Kind};

const IDLE_C: f64 = 32.0;
const DEGREES_PER_WATT: f64 = 0.15;
/// The time in which the temperature goes most of the way to where the power would hold it.
const HEATING_NS: f64 = 20e9;
const POWER_LIMIT_W: f64 = 300.0;
/// The link and the clock stay up this long after the last action.
const AWAKE_FOR_NS: u64 = 200_000_000;
const ACTIONS_PER_MEMORY_PASS: u64 = 8;
const REPLAY_EVERY_NS: u64 = 100_000_000;

#[derive(Default)]
struct Facts(Vec<Fact>);

impl Facts {
    fn add(&mut self, key: &str, value: impl ToString) {
        self.0.push(Fact { key: key.into(), value: value.to_string() });
    }
}

impl SimulatedDevice {
    pub fn read_facts(&mut self, gpu: u32, now_ns: u64) -> Vec<Fact> {
        let mut facts = Facts::default();
        facts.add("name", "Simulated V100");
        facts.add("serial", format_args!("SIM-{}-{gpu}", self.worker));
        self.add_tests(&mut facts, gpu, now_ns);
        if self.planted.is_active(Kind::NoFacts, gpu, now_ns) {
            return facts.0;
        }
        facts.add("uuid", format_args!("GPU-sim-{}-{gpu}", self.worker));
        facts.add("pci_address", format_args!("{:04x}:{:02x}:00.0", gpu / 128, 16 + gpu % 128));
        if self.planted.is_active(Kind::Lost, gpu, now_ns) {
            facts.add("lost", "it has fallen off the bus");
            return facts.0;
        }
        self.add_setup(&mut facts, gpu, now_ns);
        self.add_errors(&mut facts, gpu, now_ns);
        self.add_sensors(&mut facts, gpu, now_ns);
        facts.0
    }

    fn add_tests(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        for &test in &self.tests {
            let key = format!("test_{}", test.name);
            match self.why_skipped(test, gpu, now_ns) {
                Some(why) => facts.add(&key, format_args!("skipped: {why}")),
                None => facts.add(&key, test.work()),
            }
        }
        let card = &self.cards[gpu as usize];
        if card.memory_actions > 0 {
            facts.add("memory_tested_mib", 10_240);
            facts.add("memory_passes", card.memory_actions / ACTIONS_PER_MEMORY_PASS);
        }
        if card.has_copied_to_peers {
            let rates = self.peer_rates(gpu, now_ns).map(|(peer, gb)| format!("{peer}:{gb:.1}"));
            facts.add("peer_gb_s", Vec::from_iter(rates).join(","));
            facts.add("peer_link", "nvlink");
        }
    }

    fn add_setup(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        let has = |kind| self.planted.is_active(kind, gpu, now_ns);
        facts.add("driver", if has(Kind::OtherDriver) { "535.0" } else { "570.0" });
        facts.add("vbios", if has(Kind::OtherVbios) { "88.00.01" } else { "88.00.02" });
        facts.add("ecc_mode", if has(Kind::EccOff) { "off" } else { "on" });
        facts.add("pcie_link_max", "Gen3 x16");
        facts.add("nvlinks", 6);
        facts.add("nvlinks_up", if has(Kind::NvlinkDown) { 4 } else { 6 });
        facts.add("other_processes", u8::from(has(Kind::Busy)));
    }

    fn add_errors(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        let active = |kind| self.planted.active(kind, gpu, now_ns);
        let has = |kind| self.planted.is_active(kind, gpu, now_ns);
        if !has(Kind::EccOff) {
            facts.add("ecc_uncorrected", active(Kind::Ecc).count());
        }
        facts.add("remap_pending", u8::from(has(Kind::RemapPending)));
        facts.add("remap_failed", u8::from(has(Kind::RemapFailed)));
        facts.add("sram_threshold_exceeded", u8::from(has(Kind::SramErrors)));
        facts.add("recovery_action", if has(Kind::NeedsReset) { "reset" } else { "none" });
        let xids = Vec::from_iter(active(Kind::Xid).map(|fault| fault.code.to_string())).join(",");
        facts.add("xids", if xids.is_empty() { "none" } else { &xids });
        let replaying_ns = self.planted.longest_active_ns(Kind::PcieReplays, gpu, now_ns);
        facts.add("pcie_replays", replaying_ns / REPLAY_EVERY_NS);
    }

    fn add_sensors(&mut self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        let has = |kind| self.planted.is_active(kind, gpu, now_ns);
        let card = &self.cards[gpu as usize];
        let is_awake = now_ns < card.working_until_ns.saturating_add(AWAKE_FOR_NS);
        let is_capped = now_ns < card.capped_until_ns;
        let lowered = self.planted.active(Kind::PowerLimit, gpu, now_ns);
        let limit_w = lowered.fold(POWER_LIMIT_W, |watts, fault| watts * (1.0 - fault.by));
        let wanted_w = if is_awake { 170.0 } else { 45.0 };
        let power_w = if is_capped { limit_w } else { limit_w.min(wanted_w) };
        let generation = if is_awake && !has(Kind::SlowPcie) { 3 } else { 1 };
        let width = if has(Kind::NarrowPcie) { 8 } else { 16 };
        let reasons = match is_capped {
            _ if self.clock_share(gpu, now_ns) < 1.0 => "hw_thermal_slowdown",
            _ if has(Kind::PowerBrake) => "hw_slowdown,hw_power_brake_slowdown",
            true => "sw_power_cap",
            false => "none",
        };
        facts.add("throttle_reasons", reasons);
        facts.add("pcie_link", format_args!("Gen{generation} x{width}"));
        facts.add("utilization_pct", if is_awake { 100 } else { 0 });
        facts.add("clock_mhz", self.clock_mhz(gpu, now_ns));
        facts.add("power_w", format_args!("{power_w:.1}"));
        facts.add("power_limit_w", format_args!("{limit_w:.0}"));
        facts.add("power_limit_default_w", POWER_LIMIT_W);

        let card = &mut self.cards[gpu as usize];
        let since_ns = now_ns.saturating_sub(std::mem::replace(&mut card.read_at_ns, now_ns));
        let settled = 1.0 - (-(since_ns as f64) / HEATING_NS).exp();
        card.degrees_over_idle += (power_w * DEGREES_PER_WATT - card.degrees_over_idle) * settled;
        facts.add("temperature_c", format_args!("{:.0}", IDLE_C + card.degrees_over_idle));
    }
}
