//! Reads the cards through NVML. That can be slow or hang, so threads do it.

mod readings;
mod unwrapped;

use std::{
    collections::BTreeSet,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crossbeam_channel::Sender;
use gpu_health::{Facts, facts::PeerLink};
use nvml_wrapper::{
    Device, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::{Clock, P2pCapabilitiesIndex, P2pStatus},
    enums::event::XidError,
    error::NvmlError,
};
use parking_lot::Mutex;

use crate::supervisor::Monitor;

const CLOCK_PERIOD: Duration = Duration::from_millis(50);
const CLOCK_PERIODS_PER_FREQUENT: u32 = 10;
const CLOCK_PERIODS_PER_OCCASIONAL: u32 = 40;
const XID_WAIT: Duration = Duration::from_secs(1);
/// What NVML reports for an Xid that it has no number for.
const UNKNOWN_XID: u32 = 999;
/// As many as fit a fact.
const MAX_XIDS: usize = 40;
const FELL_OFF: &str = "NVML says that it has fallen off the bus";

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

pub struct NvmlCard {
    device: Option<Device<'static>>,
    /// The latest readings.
    read: Mutex<Facts>,
    /// What a later reading never takes back. These come first.
    settled: Mutex<Facts>,
    clock_mhz: AtomicU32,
    has_process_ended: AtomicBool,
}

/// Every card that NVML lets this user see, or has lost.
pub fn all_cards() -> Result<Vec<NvmlCard>, String> {
    let nvml = NVML.as_ref().map_err(|error| {
        format!("no NVIDIA driver: NVML cannot be started ({error}); worker-sim needs no GPU")
    })?;
    let count =
        nvml.device_count().map_err(|error| format!("the NVIDIA driver does not work: {error}"))?;
    let card = |index| match nvml.device_by_index(index) {
        Ok(device) => Some(NvmlCard::new(Some(device), Facts::default(), 1)),
        Err(NvmlError::NoPermission) => None,
        Err(error) => {
            let lost = Some(format!("NVML cannot open its card {index}: {error}"));
            Some(NvmlCard::new(None, Facts { lost, ..Default::default() }, 1))
        }
    };
    Ok((0..count).filter_map(card).collect())
}

/// Whether the thread runs. Without it, facts are left out.
fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    spawned.inspect_err(|error| tracing::warn!("cannot start the {name} thread: {error}")).is_ok()
}

impl NvmlCard {
    fn new(device: Option<Device<'static>>, settled: Facts, clock_mhz: u32) -> Self {
        let (read, has_process_ended) = Default::default();
        let (settled, clock_mhz) = (settled.into(), clock_mhz.max(1).into());
        Self { device, read, settled, clock_mhz, has_process_ended }
    }

    /// The card of which CUDA knows these facts. CUDA and NVML number the cards differently.
    pub fn by_uuid(known: Facts, clock_mhz: u32) -> Self {
        let uuid = known.uuid.as_deref().unwrap_or_default();
        let device = NVML.as_ref().map_err(ToString::to_string);
        let device = device.and_then(|nvml| nvml.device_by_uuid(uuid).map_err(|it| it.to_string()));
        let warn = |cause: &_| {
            tracing::warn!("{uuid}: no clock, ECC or other readings from NVML: {cause}")
        };
        Self::new(device.inspect_err(warn).ok(), known, clock_mhz)
    }

    /// Collects Xids from now on. Where that cannot be done, there is no `xids` fact.
    pub fn watch_xids(self: &Arc<Self>) {
        let Some(device) = &self.device else { return };
        let register = |set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
        let Some(events) = device.nvml().create_event_set().ok().and_then(register) else { return };
        let (card, mut seen) = (self.clone(), BTreeSet::new());
        let collect = move || {
            while seen.len() < MAX_XIDS {
                match events.wait(XID_WAIT.as_millis() as u32).map(|event| event.event_data) {
                    Ok(Some(xid)) => {
                        seen.insert(if let XidError::Value(code) = xid {
                            code as u32
                        } else {
                            UNKNOWN_XID
                        });
                        card.settled.lock().xids = Some(seen.iter().copied().collect());
                    }
                    Ok(None) | Err(NvmlError::Timeout) => {}
                    Err(_) => {
                        // Nobody can say any longer that there was none.
                        card.settled.lock().xids.take_if(|_| seen.is_empty());
                        thread::sleep(XID_WAIT);
                    }
                }
            }
        };
        self.settled.lock().xids = Some([].into_iter().collect());
        if !spawn("xids", collect) {
            self.settled.lock().xids = None;
        }
    }

    fn keep_reading(&self, own: Option<u32>, all: &[u32], unread: Sender<()>) {
        let Some(device) = &self.device else { return };
        // Read once, so that a card that has fallen off the bus can still be named.
        let (mut facts, mut unread) = (readings::identity(device), Some(unread));
        for period in (0..CLOCK_PERIODS_PER_OCCASIONAL).cycle() {
            self.read.lock().clone_from(&facts);
            match device.clock_info(Clock::SM) {
                Ok(mhz @ 1..) => self.clock_mhz.store(mhz, Relaxed),
                Err(NvmlError::GpuLost) => facts.lost = Some(FELL_OFF.into()),
                _ => {}
            }
            if period == 0 {
                readings::occasional(device, &mut facts);
            }
            if period % CLOCK_PERIODS_PER_FREQUENT == 0 {
                let own = own.filter(|_| !self.has_process_ended.load(Relaxed));
                facts.other_processes = readings::other_processes(device, own, all);
                readings::frequent(device, &mut facts);
                self.read.lock().clone_from(&facts);
            }
            unread.take();
            thread::sleep(CLOCK_PERIOD);
        }
    }
}

impl Monitor for NvmlCard {
    fn watch(self: Arc<Self>, own: Option<u32>, all: Vec<u32>, unread: Sender<()>) {
        spawn("health", move || self.keep_reading(own, &all, unread));
    }

    fn facts(&self) -> Facts {
        let mut facts = self.read.lock().clone();
        facts.update(self.settled.lock().clone());
        facts
    }

    fn clock_mhz(&self) -> u32 {
        self.clock_mhz.load(Relaxed)
    }

    fn nearest_cpus(&self) -> Vec<usize> {
        const WORDS: usize = 16;
        let words = self.device.as_ref().and_then(|device| device.cpu_affinity(WORDS).ok());
        let is_near = |&cpu: &usize| {
            words.as_ref().is_some_and(|words| words[cpu / 64] >> (cpu % 64) & 1 == 1)
        };
        (0..WORDS * 64).filter(is_near).collect()
    }

    fn link_to(&self, uuid: &str) -> Option<PeerLink> {
        let own = self.device.as_ref()?;
        let status =
            own.p2p_status(&own.nvml().device_by_uuid(uuid).ok()?, P2pCapabilitiesIndex::NvLink);
        Some(if status.ok()? == P2pStatus::Ok { PeerLink::Nvlink } else { PeerLink::Pcie })
    }

    fn process_ended(&self) {
        self.has_process_ended.store(true, Relaxed);
    }
}
