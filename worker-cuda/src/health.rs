//! What a card is and how it is doing. NVML can be slow or hang, so threads read it.

mod readings;
mod unwrapped;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::Duration,
};

use clockwork_proto::Fact;
use crossbeam_channel::Sender;
use nvml_wrapper::{
    Device, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{Clock, P2pCapabilitiesIndex, P2pStatus},
    enums::event::XidError,
    error::NvmlError,
};
use parking_lot::Mutex;

use self::readings::Reading;
use crate::driver;

const CLOCK_PERIOD: Duration = Duration::from_millis(50);
const CLOCK_PERIODS_PER_FREQUENT: u32 = 10;
const CLOCK_PERIODS_PER_OCCASIONAL: u32 = 40;
/// A card whose NVML calls hang holds up the start for this long.
const FIRST_READING_PATIENCE: Duration = Duration::from_secs(5);
const XID_WAIT: Duration = Duration::from_secs(1);
/// What NVML reports for an Xid that it has no number for.
const UNKNOWN_XID: u64 = 999;
/// As many as fit a fact.
const MAX_XIDS: usize = 40;
const MAX_FACT_BYTES: usize = 200;
const FELL_OFF: &str = "NVML says that it has fallen off the bus";

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

pub struct Health {
    nvml: Result<Device<'static>, String>,
    facts: Mutex<BTreeMap<String, String>>,
    clock_mhz: AtomicU32,
    /// The id of this card's process while it lives, and those of all the worker's.
    processes: Mutex<(Option<u32>, Vec<u32>)>,
}

/// Every card that NVML lets this user see, or has lost.
pub fn all_cards() -> Result<Vec<Arc<Health>>, String> {
    let nvml = NVML.as_ref().map_err(|error| {
        format!("no NVIDIA driver: NVML cannot be started ({error}); worker-sim needs no GPU")
    })?;
    let count =
        nvml.device_count().map_err(|error| format!("the NVIDIA driver does not work: {error}"))?;
    let card = |index| {
        let lost = match nvml.device_by_index(index) {
            Ok(device) => return Some(Health::new(Ok(device))),
            Err(NvmlError::NoPermission) => return None,
            Err(error) => format!("NVML cannot open its card {index}: {error}"),
        };
        let health = Health::new(Err(lost.clone()));
        health.set("lost", &lost);
        Some(health)
    };
    Ok((0..count).filter_map(card).collect())
}

/// Keeps the cards' facts current from now on, and returns once they have been read.
pub fn watch<'a>(cards: impl Iterator<Item = &'a Arc<Health>>) {
    let (unread, all_read) = crossbeam_channel::bounded(0);
    for health in cards {
        let (health, unread) = (health.clone(), unread.clone());
        spawn("health", move || health.keep_reading(unread));
    }
    drop(unread);
    let _ = all_read.recv_timeout(FIRST_READING_PATIENCE);
}

/// Whether the thread runs. Without it, facts are left out.
fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    spawned.inspect_err(|error| tracing::warn!("cannot start the {name} thread: {error}")).is_ok()
}

impl Health {
    fn new(nvml: Result<Device<'static>, String>) -> Arc<Self> {
        let (facts, processes) = Default::default();
        let health = Self { nvml, facts, clock_mhz: AtomicU32::new(1), processes };
        let host = nix::unistd::gethostname().ok();
        health.update([("host", host.map(|name| name.to_string_lossy().into_owned()))]);
        Arc::new(health)
    }

    pub fn of_cuda_device(device: driver::Device) -> Arc<Self> {
        let (uuid, attributes) = (device.uuid().ok(), device.attributes().ok());
        // CUDA and NVML number the cards differently.
        let nvml = NVML.as_ref().map_err(ToString::to_string).and_then(|nvml| {
            nvml.device_by_uuid(uuid.as_deref().unwrap_or("")).map_err(|error| error.to_string())
        });
        let health = Self::new(nvml);
        let capability = attributes.map(|attributes| attributes.compute_capability);
        health.update([
            ("name", device.name().ok()),
            ("uuid", uuid),
            ("pci_address", device.pci_address().ok()),
            ("compute_capability", capability.map(|(major, minor)| format!("{major}.{minor}"))),
            ("sm_count", attributes.map(|attributes| attributes.sm_count.to_string())),
        ]);
        health.clock_mhz.fetch_max(attributes.map_or(0, |it| it.clock_mhz), Ordering::Relaxed);
        health
    }

    pub fn nvml_device(&self) -> Result<&Device<'static>, &String> {
        self.nvml.as_ref()
    }

    /// The latest reading, or the nominal clock if there has been none. Never 0.
    pub fn clock_mhz(&self) -> u32 {
        self.clock_mhz.load(Ordering::Relaxed)
    }

    pub fn facts(&self) -> Vec<Fact> {
        self.facts.lock().clone().into_iter().map(|(key, value)| Fact { key, value }).collect()
    }

    pub fn fact(&self, key: &str) -> Option<String> {
        self.facts.lock().get(key).cloned()
    }

    pub fn set(&self, key: &str, value: &str) {
        let value = &value[..value.floor_char_boundary(MAX_FACT_BYTES)];
        self.facts.lock().insert(key.into(), value.into());
    }

    /// Sets a fact for good, unless it is known already.
    pub fn set_once(&self, key: &str, value: &str) {
        if self.fact(key).is_none() {
            self.set(key, value);
        }
    }

    pub fn set_processes(&self, own: Option<u32>, all: Vec<u32>) {
        *self.processes.lock() = (own, all);
    }

    pub fn process_ended(&self) {
        self.processes.lock().0 = None;
    }

    /// The CPUs of the card's NUMA node, if they are known.
    pub fn nearest_cpus(&self) -> Vec<usize> {
        const WORDS: usize = 16;
        let words = self.nvml.as_ref().ok().and_then(|device| device.cpu_affinity(WORDS).ok());
        let is_near = |&cpu: &usize| {
            words.as_ref().is_some_and(|words| words[cpu / 64] >> (cpu % 64) & 1 == 1)
        };
        (0..WORDS * 64).filter(is_near).collect()
    }

    pub fn has_nvlink_to(&self, peer: &Self) -> Option<bool> {
        let (own, peer) = self.nvml.as_ref().ok().zip(peer.nvml.as_ref().ok())?;
        Some(own.p2p_status(peer, P2pCapabilitiesIndex::NvLink).ok()? == P2pStatus::Ok)
    }

    /// Collects Xids from now on. Where that cannot be done, there is no `xids` fact.
    pub fn watch_xids(self: &Arc<Self>) {
        let Ok(device) = &self.nvml else { return };
        let register = |set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
        let Some(events) = device.nvml().create_event_set().ok().and_then(register) else { return };
        let (health, mut seen) = (self.clone(), BTreeSet::new());
        let collect = move || {
            while seen.len() < MAX_XIDS {
                match events.wait(XID_WAIT.as_millis() as u32).map(|event| event.event_data) {
                    Ok(Some(xid)) => {
                        seen.insert(if let XidError::Value(code) = xid {
                            code
                        } else {
                            UNKNOWN_XID
                        });
                        let codes: Vec<_> = seen.iter().map(u64::to_string).collect();
                        health.set("xids", &codes.join(","));
                    }
                    Ok(None) | Err(NvmlError::Timeout) => {}
                    Err(_) => {
                        // Nobody can say any longer that there was none.
                        if seen.is_empty() {
                            health.update([("xids", None)]);
                        }
                        thread::sleep(XID_WAIT);
                    }
                }
            }
        };
        self.set("xids", "none");
        if !spawn("xids", collect) {
            self.update([("xids", None)]);
        }
    }

    /// Drops `unread` once everything has been read.
    fn keep_reading(&self, unread: Sender<()>) {
        let Ok(device) = &self.nvml else { return };
        // Read once, so that a card that has fallen off the bus can still be named.
        for (key, value) in readings::identity(device) {
            value.inspect(|value| self.set_once(key, value));
        }
        let mut unread = Some(unread);
        for period in (0..CLOCK_PERIODS_PER_OCCASIONAL).cycle() {
            match device.clock_info(Clock::SM) {
                Ok(mhz @ 1..) => self.clock_mhz.store(mhz, Ordering::Relaxed),
                Err(NvmlError::GpuLost) => self.set_once("lost", FELL_OFF),
                _ => {}
            }
            if period == 0 {
                self.update(readings::occasional(device));
            }
            if period % CLOCK_PERIODS_PER_FREQUENT == 0 {
                let (own, all) = self.processes.lock().clone();
                self.update([readings::other_processes(device, own, &all)]);
                self.update(readings::frequent(device));
            }
            unread.take();
            thread::sleep(CLOCK_PERIOD);
        }
    }

    fn update(&self, readings: impl IntoIterator<Item = Reading>) {
        for (key, value) in readings {
            match value {
                Some(value) => self.set(key, &value),
                None => _ = self.facts.lock().remove(key),
            }
        }
    }
}
