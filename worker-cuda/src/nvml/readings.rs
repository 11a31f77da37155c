//! NVML's answers, as facts.

use gpu_health::{
    Facts,
    facts::{Capability, Link, Recovery, Slowdown},
};
use nvml_wrapper::{
    Device,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{
        Clock, EccCounter, GpuVirtualizationMode, MemoryError, TemperatureSensor,
        TemperatureThreshold,
    },
    enums::device::SampleValue,
    error::NvmlError,
    struct_wrappers::device::FieldValueSample,
    structs::device::FieldId,
};
use nvml_wrapper_sys::bindings::field_id;

use super::unwrapped;
use crate::machine;

/// By their numbers in NVML.
const RECOVERY_ACTIONS: [Recovery; 8] = [
    Recovery::None,
    Recovery::Reset,
    Recovery::Reboot,
    Recovery::DrainP2p,
    Recovery::DrainAndReset,
    Recovery::RecoverImexDomain,
    Recovery::BusReset,
    Recovery::SystemReboot,
];
/// As in `nvml.h` 13.5.
const MAX_NVLINKS: u32 = 36;
/// Of each link. A card has the first two or, from Blackwell on, the last.
const NVLINK_ERRORS: [u32; 3] = [
    field_id::NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
    field_id::NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
    field_id::NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
];
const NAME_BYTES: usize = 4096;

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
    // As CUDA spells it.
    let pci_address =
        address.map(|at| format!("{:04X}:{:02X}:{:02X}.0", at.domain, at.bus, at.device));
    let is_bare_metal = matches!(device.virtualization_mode(), Ok(GpuVirtualizationMode::Bare));
    Facts {
        name: device.name().ok(),
        uuid: device.uuid().ok(),
        serial: device.serial().ok(),
        pcie_slot: pci_address.as_deref().filter(|_| is_bare_metal).and_then(machine::slot),
        iommu_translates: pci_address.as_deref().and_then(machine::iommu_translates),
        pci_address,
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
        mig_mode: device.mig_mode().ok().map(|mode| (mode.current != 0).into()),
        temperature_limit_c: temperature_limit(device),
        memory_temperature_limit_c: threshold(device, TemperatureThreshold::MemoryMax),
        ..Default::default()
    }
}

/// Newer cards give a margin in place of degrees. It is the least of any sensor's, so once the
/// memory is the hotter it says too little.
fn temperature_limit(device: &Device<'_>) -> Option<f64> {
    threshold(device, TemperatureThreshold::GpuMax).or_else(|| {
        let degrees: f64 = number(device.temperature(TemperatureSensor::Gpu))?;
        Some(degrees + f64::from(unwrapped::temperature_margin(device)?))
    })
}

fn threshold(device: &Device<'_>, kind: TemperatureThreshold) -> Option<f64> {
    number(device.temperature_threshold(kind)).filter(|degrees| (50.0..150.0).contains(degrees))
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
    let time_us = |id| field(device, id).map(|ns| ns / 1000);
    let thermal = [
        field_id::NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
        field_id::NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
    ];
    facts.thermal_slowdown_us = thermal.into_iter().map(time_us).sum();
    facts.power_brake_us =
        time_us(field_id::NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN);
    facts.ecc_corrected = ecc(MemoryError::Corrected);
    facts.ecc_uncorrected = ecc(MemoryError::Uncorrected);
    facts.pcie_replays = number(device.pcie_replay_counter());
}

/// What seldom changes, and takes many calls.
pub fn occasional(device: &Device<'_>, facts: &mut Facts) {
    let state = |link| Some((link, device.link_wrapper_for(link).is_active().ok()?));
    let links: Vec<_> = (0..MAX_NVLINKS).filter_map(state).collect();
    facts.nvlinks = Some(links.len() as u64).filter(|&count| count > 0);
    facts.nvlinks_up =
        facts.nvlinks.and(Some(links.iter().map(|&(_, is_up)| u64::from(is_up)).sum()));
    let errors = links.iter().flat_map(|&(link, _)| {
        NVLINK_ERRORS
            .into_iter()
            .filter_map(move |id| value(unwrapped::link_field(device, id, link)?))
    });
    facts.nvlink_errors = errors.reduce(u64::saturating_add);
    facts.fabric_state = unwrapped::fabric_state(device);
    let retired = [field_id::NVML_FI_DEV_RETIRED_SBE, field_id::NVML_FI_DEV_RETIRED_DBE];
    facts.retired_pages = retired.into_iter().map(|id| field(device, id)).sum();
    facts.retirement_pending = device.are_pages_pending_retired().ok();
    let remaps = unwrapped::remaps(device);
    facts.remapped_rows = remaps.map(|remaps| remaps.rows);
    facts.remap_pending = remaps.map(|remaps| remaps.is_pending);
    facts.remap_failed = remaps.map(|remaps| remaps.has_failed);
    facts.sram_threshold_exceeded = unwrapped::sram_threshold_exceeded(device);
    let recovery = field(device, field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
    facts.recovery_action = recovery.map(|action| {
        RECOVERY_ACTIONS
            .into_iter()
            .nth(action as usize)
            .unwrap_or(Recovery::Other(action.to_string()))
    });
    facts.power_limit_w = watts(device.enforced_power_limit());
}

/// The processes that compute on the card, besides the worker's `own` one.
pub fn programs(device: &Device<'_>, own: Option<u32>, siblings: &[u32], facts: &mut Facts) {
    (facts.other_processes, facts.programs) = (None, None);
    let Ok(all) = device.running_compute_processes() else { return };
    // In a container NVML may give the host's ids, and then one of these is ours.
    let is_disguised = own.is_some_and(|own| all.iter().all(|it| it.pid != own));
    let unknown =
        all.iter().map(|it| it.pid).filter(|&id| Some(id) != own && !siblings.contains(&id));
    let count = unknown.clone().count().saturating_sub(is_disguised.into());
    let named = |id| {
        // The arguments may hold secrets.
        let command = device.nvml().sys_process_name(id, NAME_BYTES).unwrap_or_default();
        let program = command.split([' ', ',']).next().and_then(|path| path.rsplit('/').next());
        format!("{id} {}", program.unwrap_or_default()).trim().to_owned()
    };
    facts.other_processes = Some(count as u64);
    facts.programs = Some(unknown.filter(|_| count > 0).map(named).collect());
}

fn field(device: &Device<'_>, id: u32) -> Option<u64> {
    value(device.field_values_for(&[FieldId(id)]).ok()?.pop()?.ok()?)
}

fn value(sample: FieldValueSample) -> Option<u64> {
    match sample.value.ok()? {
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
