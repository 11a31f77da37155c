//! What a simulated card says of itself.

use gpu_health::{
    Facts, Test,
    facts::{CommonAnswer, FabricState, Link, PeerLink, PeerRate, Recovery, Slowdown, TestState},
};

use crate::{burn, device::SimulatedDevice, fault::Kind};

const IDLE_C: f64 = 32.0;
const DEGREES_PER_WATT: f64 = 0.15;
/// The time in which the temperature goes most of the way to where the power would hold it.
const HEATING_NS: f64 = 20e9;
const MEMORY_MIB: u64 = 16_384;
const CORRECTED_EVERY_NS: u64 = 1_000_000_000 / 17_000;
const POWER_LIMIT_W: f64 = 300.0;
/// The link and the clock stay up this long after the last action.
const AWAKE_FOR_NS: u64 = 200_000_000;
const ACTIONS_PER_MEMORY_PASS: u64 = 8;
const SM_COUNT: u64 = 80;
const REPLAY_EVERY_NS: u64 = 100_000_000;

impl SimulatedDevice {
    pub fn read_facts(&mut self, gpu: u32, now_ns: u64) -> Facts {
        let mut facts = Facts {
            name: Some("Simulated V100".into()),
            serial: Some(format!("SIM-{}-{gpu}", self.worker)),
            simulator: self.id.clone(),
            ..Default::default()
        };
        self.add_tests(&mut facts, gpu, now_ns);
        if self.planted.is_active(Kind::NoFacts, gpu, now_ns) {
            return facts;
        }
        if gpu == 0 {
            self.add_ports(&mut facts, now_ns);
        }
        facts.uuid = Some(format!("GPU-sim-{}-{gpu}", self.worker));
        facts.pci_address = Some(format!("{:04x}:{:02x}:00.0", gpu / 128, 16 + gpu % 128));
        if self.planted.is_active(Kind::Lost, gpu, now_ns) {
            return Facts { lost: Some("it has fallen off the bus".into()), ..facts };
        }
        self.add_setup(&mut facts, gpu, now_ns);
        self.add_errors(&mut facts, gpu, now_ns);
        self.add_sensors(&mut facts, gpu, now_ns);
        facts
    }

    fn add_tests(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        for &test in &self.tests {
            let skipped =
                self.why_skipped(test, gpu, now_ns).map(|why| TestState::Skipped(why.into()));
            facts.tests.insert(test, skipped.unwrap_or(TestState::Work(burn::work(test))));
        }
        let card = &self.cards[gpu as usize];
        if card.capped_until_ns > 0 {
            let answer = |&test: &Test| {
                let mut faults = self.planted.active(Kind::OtherBits, gpu, now_ns);
                CommonAnswer {
                    test,
                    question: 0,
                    answer: faults.any(|it| it.strikes_test(test)).into(),
                }
            };
            let voted =
                self.tests.iter().filter(|it| it.has_tensor_paths() || **it == Test::Functions);
            facts.common_answers = Some(voted.map(answer).collect());
            facts.sms_tested =
                Some(SM_COUNT - u64::from(self.planted.is_active(Kind::UnusedSm, gpu, now_ns)));
        }
        if card.memory_actions > 0 {
            facts.memory_tested_mib =
                Some(if self.planted.is_active(Kind::MemoryHeld, gpu, now_ns) {
                    MEMORY_MIB / 20
                } else {
                    MEMORY_MIB - 1024
                });
            facts.memory_passes = Some(card.memory_actions / ACTIONS_PER_MEMORY_PASS);
        }
        if card.has_copied_to_peers {
            let rates = self.peer_rates(gpu, now_ns).map(|(gpu, gb_s)| PeerRate { gpu, gb_s });
            (facts.peer_gb_s, facts.peer_link) = (Some(rates.collect()), Some(PeerLink::Nvlink));
        }
    }

    fn add_setup(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        let has = |kind| self.planted.is_active(kind, gpu, now_ns);
        facts.driver = Some(if has(Kind::OtherDriver) { "535.0" } else { "570.0" }.into());
        facts.vbios = Some(if has(Kind::OtherVbios) { "88.00.01" } else { "88.00.02" }.into());
        facts.ecc_mode = Some((!has(Kind::EccOff)).into());
        facts.pcie_link_max = Some(Link { generation: 3, width: 16 });
        facts.sm_count = Some(SM_COUNT);
        facts.nvlinks = Some(6);
        facts.nvlinks_up = Some(if has(Kind::NvlinkDown) { 4 } else { 6 });
        facts.fabric_state =
            self.planted.of_kind(Kind::NoFabric).next().map(|_| match has(Kind::NoFabric) {
                true => FabricState::InProgress,
                false => FabricState::Completed,
            });
        facts.memory_mib = Some(if has(Kind::SmallMemory) { MEMORY_MIB / 2 } else { MEMORY_MIB });
        facts.other_processes = Some(has(Kind::Busy).into());
        facts.programs = Some(has(Kind::Busy).then(|| "4242 python".into()).into_iter().collect());
    }

    fn add_errors(&self, facts: &mut Facts, gpu: u32, now_ns: u64) {
        let active = |kind| self.planted.active(kind, gpu, now_ns);
        let has = |kind| self.planted.is_active(kind, gpu, now_ns);
        facts.ecc_uncorrected = (!has(Kind::EccOff)).then(|| active(Kind::Ecc).count() as u64);
        facts.remap_pending = Some(has(Kind::RemapPending));
        facts.remap_failed = Some(has(Kind::RemapFailed));
        facts.sram_threshold_exceeded = Some(has(Kind::SramErrors));
        facts.recovery_action =
            Some(if has(Kind::NeedsReset) { Recovery::Reset } else { Recovery::None });
        facts.xids = Some(active(Kind::Xid).map(|fault| fault.code).collect());
        let count =
            |kind, every_ns| Some(self.planted.longest_active_ns(kind, gpu, now_ns) / every_ns);
        facts.pcie_replays = count(Kind::PcieReplays, REPLAY_EVERY_NS);
        facts.nvlink_errors = count(Kind::NvlinkErrors, REPLAY_EVERY_NS);
        facts.ecc_corrected =
            count(Kind::CorrectedErrors, CORRECTED_EVERY_NS).filter(|_| !has(Kind::EccOff));
        facts.retired_pages = Some(if has(Kind::RetiredPages) { 63 } else { 0 });
        facts.retirement_pending = Some(has(Kind::RetirementPending));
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
        let cooler = self.planted.active(Kind::LowPower, gpu, now_ns);
        let power_w = cooler.fold(power_w, |watts, fault| watts * (1.0 - fault.by));
        let generation = if is_awake && !has(Kind::SlowPcie) { 3 } else { 1 };
        let reasons: &[_] = match is_capped {
            _ if has(Kind::Throttle) => &[Slowdown::HwThermalSlowdown],
            _ if has(Kind::PowerBrake) => &[Slowdown::HwSlowdown, Slowdown::HwPowerBrakeSlowdown],
            _ if has(Kind::HwSlowdown) => &[Slowdown::HwSlowdown],
            _ if has(Kind::PowerCap) => &[Slowdown::SwPowerCap],
            true => &[Slowdown::SwPowerCap],
            false => &[],
        };
        facts.throttle_reasons = Some(reasons.iter().cloned().collect());
        facts.pcie_link =
            Some(Link { generation, width: if has(Kind::NarrowPcie) { 8 } else { 16 } });
        facts.utilization_pct = Some(if is_awake { 100.0 } else { 0.0 });
        facts.clock_mhz = Some(self.clock_mhz(gpu, now_ns).into());
        facts.power_w = Some(power_w);
        facts.power_limit_w = Some(limit_w.round());
        facts.power_limit_default_w = Some(POWER_LIMIT_W);

        facts.memory_temperature_c = has(Kind::HotMemory).then_some(115.0);
        let overheated = has(Kind::Overheat).then_some(104.0);

        let card = &mut self.cards[gpu as usize];
        let since_ns = now_ns.saturating_sub(std::mem::replace(&mut card.read_at_ns, now_ns));
        let settled = 1.0 - (-(since_ns as f64) / HEATING_NS).exp();
        card.degrees_over_idle += (power_w * DEGREES_PER_WATT - card.degrees_over_idle) * settled;
        facts.temperature_c = overheated.or(Some((IDLE_C + card.degrees_over_idle).round()));
    }
}
