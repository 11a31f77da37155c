//! Reads the cards through NVML. That can be slow or hang, so threads do it.

mod readings;
mod unwrapped;
mod xids;

use std::{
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
    enum_wrappers::device::{Clock, P2pCapabilitiesIndex, P2pStatus},
    error::NvmlError,
};
use parking_lot::Mutex;

pub use self::xids::watch_xids;
use crate::{
    machine::{KernelLog, node_facts},
    supervisor::{Monitor, has_ranks},
};

const CLOCK_PERIOD: Duration = Duration::from_millis(50);
const CLOCK_PERIODS_PER_FREQUENT: u32 = 10;
const CLOCK_PERIODS_PER_OCCASIONAL: u32 = 40;
const FELL_OFF: &str = "NVML says that it has fallen off the bus";

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

#[derive(Default)]
pub struct NvmlCard {
    device: Option<Device<'static>>,
    /// The latest readings.
    read: Mutex<Facts>,
    /// What a later reading never takes back. These come first.
    settled: Mutex<Facts>,
    clock_mhz: AtomicU32,
    has_process_ended: AtomicBool,
}

/// Every card that NVML lets this user see or has lost, and whether it keeps any from this user.
///
/// They are found by number, since a search by UUID may fail once any card is lost.
pub fn all_cards() -> Result<(Vec<NvmlCard>, bool), String> {
    let nvml = NVML.as_ref().map_err(|error| {
        format!("no NVIDIA driver: NVML cannot be started ({error}); worker-sim needs no GPU")
    })?;
    let count =
        nvml.device_count().map_err(|error| format!("the NVIDIA driver does not work: {error}"))?;
    let card = |index| match nvml.device_by_index(index) {
        // Read now, so that a card that falls off the bus can still be named.
        Ok(device) => Some(NvmlCard {
            read: readings::identity(&device).into(),
            device: Some(device),
            ..Default::default()
        }),
        Err(NvmlError::NoPermission) => None,
        Err(error) => {
            let lost = Some(format!("NVML cannot open its card {index}: {error}"));
            Some(NvmlCard::default().with(Facts { lost, ..Default::default() }))
        }
    };
    let cards = Vec::from_iter((0..count).filter_map(card));
    let was_refused_any = cards.len() < count as usize;
    Ok((cards, was_refused_any))
}

/// Whether the thread runs. Without it, facts are left out.
fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    spawned.inspect_err(|error| tracing::warn!("cannot start the {name} thread: {error}")).is_ok()
}

impl NvmlCard {
    /// These come before NVML's own readings.
    pub fn with(self, facts: Facts) -> Self {
        self.settled.lock().update(facts);
        self
    }

    /// The clock to give until one has been read.
    pub fn at(self, clock_mhz: u32) -> Self {
        Self { clock_mhz: clock_mhz.into(), ..self }
    }

    fn keep_reading(&self, own: Option<u32>, all: &[u32], unread: Sender<()>) {
        let Some(device) = &self.device else { return };
        let (mut facts, mut unread) = (self.read.lock().clone(), Some(unread));
        let mut log = facts.pci_address.as_deref().and_then(KernelLog::open);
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
                let (before, had_ranks) =
                    ((facts.other_processes, facts.programs.clone()), has_ranks());
                readings::programs(device, own, all, &mut facts);
                if had_ranks || has_ranks() {
                    (facts.other_processes, facts.programs) = before;
                }
                log.iter_mut().for_each(|log| log.read(&mut facts));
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
        self.clock_mhz.load(Relaxed).max(1)
    }

    fn nearest_cpus(&self) -> Vec<usize> {
        const WORDS: usize = 16;
        let words = self.device.as_ref().and_then(|device| device.cpu_affinity(WORDS).ok());
        let is_near = |&cpu: &usize| {
            words.as_ref().is_some_and(|words| words[cpu / 64] >> (cpu % 64) & 1 == 1)
        };
        (0..WORDS * 64).filter(is_near).collect()
    }

    fn is_in_use(&self) -> bool {
        let programs = self.device.as_ref().and_then(|it| it.running_compute_processes().ok());
        programs.is_some_and(|programs| !programs.is_empty())
    }

    fn link_to(&self, uuid: &str) -> Option<PeerLink> {
        let own = self.device.as_ref()?;
        let all = (0..own.nvml().device_count().ok()?)
            .filter_map(|it| own.nvml().device_by_index(it).ok());
        let peer = all.into_iter().find(|peer| peer.uuid().is_ok_and(|its| its == uuid))?;
        let status = own.p2p_status(&peer, P2pCapabilitiesIndex::NvLink).ok()?;
        Some(if status == P2pStatus::Ok { PeerLink::Nvlink } else { PeerLink::Pcie })
    }

    fn read_machine(&self) -> Facts {
        node_facts(self.facts().pci_address.as_deref())
    }

    fn process_ended(&self) {
        self.has_process_ended.store(true, Relaxed);
    }
}
