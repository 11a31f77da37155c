//! NVML's answers, as facts.

use gpu_health::{
    Facts,
    facts::{Capability, Link, Recovery, Slowdown},
};
use nvml_wrapper::{
    Device,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor},
    enums::device::SampleValue,
    error::NvmlError,
    structs::device::FieldId,
};
use nvml_wrapper_sys::bindings::{NVML_NVLINK_MAX_LINKS, field_id};

use super::unwrapped;

/// By their numbers in NVML.
const RECOVERY_ACTIONS: [Recovery; 5] = [
    Recovery::None,
    Recovery::Reset,
    Recovery::Reboot,
    Recovery::DrainP2p,
    Recovery::DrainAndReset,
];

/// Being idle is left out: it holds no work back.
const THROTTLE_REASONS: [(ThrottleReasons, Slowdown); 8] = [
    (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, Slowdown::ApplicationsClocksSetting),
    (ThrottleReasons::SW_POWER_CAP, Slowdown::SwPowerCap),
    (ThrottleReasons::HW_SLOWDOWN, Slowdown::HwSlowdown),
    (ThrottleReasons::SYNC_BOOST, Slowdown::SyncBoost),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, Slowdown::SwThermalSlowdown),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, Slowdown::HwThermalSlowdown),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, Slowdown::HwPowerBrakeSlowdown),
    (ThrottleReasons::DISPLAY_CLOCK_SETTING, Slowdown::DisplayClockSetting),
];

/// What never changes.
pub fn identity(device: &Device<'_>) -> Facts {
    let (address, capability) = (device.pci_info().ok(), device.cuda_compute_capability().ok());
    Facts {
        name: device.name().ok(),
        uuid: device.uuid().ok(),
        serial: device.serial().ok(),
        // As CUDA spells it.
        pci_address: address
            .map(|at| format!("{:04X}:{:02X}:{:02X}.0", at.domain, at.bus, at.device)),
        driver: device.nvml().sys_driver_version().ok(),
        vbios: device.vbios_version().ok(),
        compute_capability: capability.map(|it| Capability(it.major as u32, it.minor as u32)),
        clock_max_mhz: number(device.max_clock_info(Clock::SM)),
        memory_clock_mhz: number(device.max_clock_info(Clock::Memory)),
        memory_bus_bits: number(device.memory_bus_width()),
        memory_mib: device.memory_info().ok().map(|memory| memory.total >> 20),
        pcie_link_max: link(device.max_pcie_link_gen(), device.max_pcie_link_width()),
        power_limit_default_w: watts(device.power_management_limit_default()),
        ecc_mode: device.is_ecc_enabled().ok().map(|ecc| ecc.currently_enabled.into()),
        ..Default::default()
    }
}

/// What follows the load.
pub fn frequent(device: &Device<'_>, facts: &mut Facts) {
    let ecc = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let reasons = |active: ThrottleReasons| {
        THROTTLE_REASONS.into_iter().filter(|it| active.contains(it.0)).map(|it| it.1).collect()
    };
    facts.pcie_link = link(device.current_pcie_link_gen(), device.current_pcie_link_width());
    facts.temperature_c = number(device.temperature(TemperatureSensor::Gpu));
    // A card with no such sensor may say 0.
    facts.memory_temperature_c =
        field(device, field_id::NVML_FI_DEV_MEMORY_TEMP).filter(|&it| it > 0).map(|it| it as f64);
    facts.power_w = watts(device.power_usage());
    facts.clock_mhz = number(device.clock_info(Clock::SM));
    facts.utilization_pct = number(device.utilization_rates().map(|busy| busy.gpu));
    facts.throttle_reasons = device.current_throttle_reasons().ok().map(reasons);
    facts.ecc_corrected = ecc(MemoryError::Corrected);
    facts.ecc_uncorrected = ecc(MemoryError::Uncorrected);
    facts.pcie_replays = number(device.pcie_replay_counter());
}

/// What seldom changes, and takes many calls.
pub fn occasional(device: &Device<'_>, facts: &mut Facts) {
    let state = |link| device.link_wrapper_for(link).is_active().ok();
    let links: Vec<_> = (0..NVML_NVLINK_MAX_LINKS).filter_map(state).collect();
    facts.nvlinks = Some(links.len() as u64).filter(|&count| count > 0);
    facts.nvlinks_up = facts.nvlinks.and(Some(links.into_iter().map(u64::from).sum()));
    let remaps = unwrapped::remaps(device);
    facts.remap_pending = remaps.map(|remaps| remaps.is_pending);
    facts.remap_failed = remaps.map(|remaps| remaps.has_failed);
    facts.sram_threshold_exceeded = unwrapped::sram_threshold_exceeded(device);
    let recovery = field(device, field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
    facts.recovery_action =
        recovery.and_then(|action| RECOVERY_ACTIONS.into_iter().nth(action as usize));
    facts.power_limit_w = watts(device.enforced_power_limit());
}

/// How many processes compute on the card, besides the worker's `own` one.
pub fn other_processes(device: &Device<'_>, own: Option<u32>, siblings: &[u32]) -> Option<u64> {
    let ids = Vec::from_iter(device.running_compute_processes().ok()?.iter().map(|it| it.pid));
    // In a container NVML may give the host's ids, and then one of these is ours.
    let is_disguised = own.is_some_and(|own| !ids.contains(&own));
    let unknown = ids.iter().filter(|&&id| Some(id) != own && !siblings.contains(&id));
    Some(unknown.count().saturating_sub(is_disguised.into()) as u64)
}

fn field(device: &Device<'_>, id: u32) -> Option<u64> {
    match device.field_values_for(&[FieldId(id)]).ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(value) => Some(value.into()),
        SampleValue::U64(value) => Some(value),
        SampleValue::I64(value) => value.try_into().ok(),
        SampleValue::F64(value) => Some(value as u64),
    }
}

fn number<T: From<u32>>(answer: Result<u32, NvmlError>) -> Option<T> {
    answer.ok().map(T::from)
}

fn watts(milliwatts: Result<u32, NvmlError>) -> Option<f64> {
    number(milliwatts).map(|milliwatts: f64| milliwatts / 1e3)
}

fn link(generation: Result<u32, NvmlError>, width: Result<u32, NvmlError>) -> Option<Link> {
    Some(Link { generation: generation.ok()?, width: width.ok()? })
}
