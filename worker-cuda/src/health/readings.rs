//! NVML's answers, spelled as facts.

use nvml_wrapper::{
    Device,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor},
    enums::device::SampleValue,
    structs::device::FieldId,
};
use nvml_wrapper_sys::bindings::{NVML_NVLINK_MAX_LINKS, field_id};

use super::unwrapped;

/// A key, and the value if it could be read.
pub type Reading = (&'static str, Option<String>);

/// By their numbers in NVML.
const RECOVERY_ACTIONS: [&str; 5] = ["none", "reset", "reboot", "drain-p2p", "drain-and-reset"];

/// As nvidia-smi names them. Being idle is left out: it holds no work back.
const THROTTLE_REASONS: [(ThrottleReasons, &str); 8] = [
    (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, "applications_clocks_setting"),
    (ThrottleReasons::SW_POWER_CAP, "sw_power_cap"),
    (ThrottleReasons::HW_SLOWDOWN, "hw_slowdown"),
    (ThrottleReasons::SYNC_BOOST, "sync_boost"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "sw_thermal_slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "hw_thermal_slowdown"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "hw_power_brake_slowdown"),
    (ThrottleReasons::DISPLAY_CLOCK_SETTING, "display_clock_setting"),
];

/// What never changes.
pub fn identity(device: &Device<'_>) -> Vec<Reading> {
    let address = device.pci_info().ok();
    let capability = device.cuda_compute_capability().ok();
    vec![
        ("name", device.name().ok()),
        ("uuid", device.uuid().ok()),
        ("serial", device.serial().ok()),
        // As CUDA spells it.
        (
            "pci_address",
            address.map(|at| format!("{:04X}:{:02X}:{:02X}.0", at.domain, at.bus, at.device)),
        ),
        ("driver", device.nvml().sys_driver_version().ok()),
        ("vbios", device.vbios_version().ok()),
        ("compute_capability", capability.map(|it| format!("{}.{}", it.major, it.minor))),
        ("clock_max_mhz", text(device.max_clock_info(Clock::SM).ok())),
        ("memory_clock_mhz", text(device.max_clock_info(Clock::Memory).ok())),
        ("memory_bus_bits", text(device.memory_bus_width().ok())),
        ("memory_mib", text(device.memory_info().ok().map(|memory| memory.total >> 20))),
        ("pcie_link_max", link(device.max_pcie_link_gen().ok(), device.max_pcie_link_width().ok())),
        ("power_limit_default_w", watts(device.power_management_limit_default().ok())),
        (
            "ecc_mode",
            device
                .is_ecc_enabled()
                .ok()
                .map(|ecc| if ecc.currently_enabled { "on" } else { "off" }.into()),
        ),
    ]
}

/// What follows the load.
pub fn frequent(device: &Device<'_>) -> Vec<Reading> {
    let ecc = |kind| text(device.total_ecc_errors(kind, EccCounter::Volatile).ok());
    // A card with no such sensor may say 0.
    let memory_degrees =
        field(device, field_id::NVML_FI_DEV_MEMORY_TEMP).filter(|&degrees| degrees > 0);
    vec![
        (
            "pcie_link",
            link(device.current_pcie_link_gen().ok(), device.current_pcie_link_width().ok()),
        ),
        ("temperature_c", text(device.temperature(TemperatureSensor::Gpu).ok())),
        ("memory_temperature_c", text(memory_degrees)),
        ("power_w", watts(device.power_usage().ok())),
        ("clock_mhz", text(device.clock_info(Clock::SM).ok())),
        ("utilization_pct", text(device.utilization_rates().ok().map(|busy| busy.gpu))),
        ("throttle_reasons", device.current_throttle_reasons().ok().map(throttle_reasons)),
        ("ecc_corrected", ecc(MemoryError::Corrected)),
        ("ecc_uncorrected", ecc(MemoryError::Uncorrected)),
        ("pcie_replays", text(device.pcie_replay_counter().ok())),
    ]
}

/// What seldom changes, and takes many calls.
pub fn occasional(device: &Device<'_>) -> Vec<Reading> {
    let state = |link| device.link_wrapper_for(link).is_active().ok();
    let links: Vec<_> = (0..NVML_NVLINK_MAX_LINKS).filter_map(state).collect();
    let links = Some(links).filter(|links| !links.is_empty());
    let remaps = unwrapped::remaps(device);
    let recovery = field(device, field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
    vec![
        ("nvlinks", text(links.as_ref().map(Vec::len))),
        ("nvlinks_up", text(links.map(|links| links.into_iter().filter(|&is_up| is_up).count()))),
        ("remap_pending", text(remaps.map(|remaps| u8::from(remaps.is_pending)))),
        ("remap_failed", text(remaps.map(|remaps| u8::from(remaps.has_failed)))),
        ("sram_threshold_exceeded", text(unwrapped::sram_threshold_exceeded(device).map(u8::from))),
        (
            "recovery_action",
            text(recovery.and_then(|action| RECOVERY_ACTIONS.get(action as usize))),
        ),
        ("power_limit_w", watts(device.enforced_power_limit().ok())),
    ]
}

/// How many processes compute on the card, besides the worker's `own` one.
pub fn other_processes(device: &Device<'_>, own: Option<u32>, siblings: &[u32]) -> Reading {
    let count = device.running_compute_processes().ok().map(|processes| {
        let ids: Vec<_> = processes.iter().map(|process| process.pid).collect();
        // In a container NVML may give the host's ids, and then one of these is ours.
        let is_disguised = own.is_some_and(|own| !ids.contains(&own));
        let unknown = ids.iter().filter(|&&id| Some(id) != own && !siblings.contains(&id));
        unknown.count().saturating_sub(is_disguised.into())
    });
    ("other_processes", text(count))
}

fn field(device: &Device<'_>, id: u32) -> Option<u64> {
    match device.field_values_for(&[FieldId(id)]).ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(value) => Some(value.into()),
        SampleValue::U64(value) => Some(value),
        SampleValue::I64(value) => value.try_into().ok(),
        SampleValue::F64(value) => Some(value as u64),
    }
}

fn text(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
}

fn watts(milliwatts: Option<u32>) -> Option<String> {
    milliwatts.map(|milliwatts| format!("{:.1}", f64::from(milliwatts) / 1e3))
}

fn link(generation: Option<u32>, width: Option<u32>) -> Option<String> {
    Some(format!("Gen{} x{}", generation?, width?))
}

fn throttle_reasons(active: ThrottleReasons) -> String {
    let reasons = THROTTLE_REASONS.iter().filter(|(reason, _)| active.contains(*reason));
    let names: Vec<_> = reasons.map(|&(_, name)| name).collect();
    if names.is_empty() { "none".into() } else { names.join(",") }
}
