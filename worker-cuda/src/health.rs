//! What a card is and how it is doing. NVML can be slow or hang, so a thread reads it.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::Duration,
};

use clockwork_proto::Fact;
use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor},
    error::NvmlError,
};
use parking_lot::Mutex;

use crate::driver::Context;

const CLOCK_PERIOD: Duration = Duration::from_millis(50);
const CLOCK_READINGS_PER_FACTS: u32 = 10;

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

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

pub struct Health {
    /// Read once, so that a card that has fallen off the bus can still be named.
    identity: Vec<Fact>,
    latest: Arc<Readings>,
}

struct Readings {
    clock_mhz: AtomicU32,
    facts: Mutex<Vec<Fact>>,
}

impl Health {
    pub fn watch(gpu: u32, context: Context) -> io::Result<Self> {
        let uuid = context.uuid().ok();
        // CUDA and NVML number the cards differently.
        let device = (NVML.as_ref().map_err(ToString::to_string))
            .and_then(|nvml| {
                nvml.device_by_uuid(uuid.as_deref().unwrap_or("")).map_err(|e| e.to_string())
            })
            .inspect_err(|cause| {
                tracing::warn!("GPU {gpu}: no clock, ECC or other readings from NVML: {cause}");
            })
            .ok();
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
        let identity = known([
            ("host", host.map(|name| name.trim().to_owned())),
            ("name", context.name().ok()),
            ("uuid", uuid),
            ("serial", device.as_ref().and_then(|device| device.serial().ok())),
            ("pci_address", context.pci_address().ok()),
        ]);
        let clock_mhz = AtomicU32::new(context.nominal_clock_mhz().unwrap_or(0).max(1));
        let latest = Arc::new(Readings { clock_mhz, facts: Mutex::default() });

        if let Some(device) = device {
            latest.read_clock(&device);
            latest.read_facts(&device);
            let latest = latest.clone();
            thread::Builder::new().name(format!("gpu{gpu}-health")).spawn(move || {
                loop {
                    for _ in 0..CLOCK_READINGS_PER_FACTS {
                        thread::sleep(CLOCK_PERIOD);
                        latest.read_clock(&device);
                    }
                    latest.read_facts(&device);
                }
            })?;
        }
        Ok(Self { identity, latest })
    }

    /// The latest reading, or the nominal clock if there has been none. Never 0.
    pub fn clock_mhz(&self) -> u32 {
        self.latest.clock_mhz.load(Ordering::Relaxed)
    }

    pub fn facts(&self) -> Vec<Fact> {
        [&self.identity[..], &self.latest.facts.lock()].concat()
    }
}

impl Readings {
    fn read_clock(&self, device: &Device<'_>) {
        if let Ok(mhz @ 1..) = device.clock_info(Clock::SM) {
            self.clock_mhz.store(mhz, Ordering::Relaxed);
        }
    }

    fn read_facts(&self, device: &Device<'_>) {
        let ecc = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
        let link = device.current_pcie_link_gen().ok().zip(device.current_pcie_link_width().ok());
        let temperature = device.temperature(TemperatureSensor::Gpu).ok();
        let facts = known([
            ("pcie_link", link.map(|(generation, width)| format!("Gen{generation} x{width}"))),
            ("temperature_c", temperature.map(|degrees| degrees.to_string())),
            ("power_w", device.power_usage().ok().map(|mw| format!("{:.1}", f64::from(mw) / 1e3))),
            ("throttle_reasons", device.current_throttle_reasons().ok().map(throttle_reasons)),
            ("ecc_corrected", ecc(MemoryError::Corrected).map(|count| count.to_string())),
            ("ecc_uncorrected", ecc(MemoryError::Uncorrected).map(|count| count.to_string())),
        ]);
        *self.facts.lock() = facts;
    }
}

fn known<const N: usize>(facts: [(&str, Option<String>); N]) -> Vec<Fact> {
    facts
        .into_iter()
        .filter_map(|(key, value)| Some(Fact { key: key.into(), value: value? }))
        .collect()
}

fn throttle_reasons(active: ThrottleReasons) -> String {
    let reasons = THROTTLE_REASONS.iter().filter(|(reason, _)| active.contains(*reason));
    let names: Vec<_> = reasons.map(|&(_, name)| name).collect();
    if names.is_empty() { "none".into() } else { names.join(",") }
}
