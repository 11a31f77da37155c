//! What a card is, and how it is doing.

use std::{sync::Arc, thread, time::Duration};

use clockwork_proto::Fact;
use crossbeam_channel::Sender;
use gpu_health::{
    Facts, Test,
    facts::{PeerLink, TestState},
};
use parking_lot::Mutex;

const PORTS_PERIOD: Duration = Duration::from_millis(500);
/// A card whose driver hangs holds up the start for this long.
const FIRST_READING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FACT_BYTES: usize = 200;

/// Reads one card through its vendor's library, without doing any work on it.
pub trait Monitor: Send + Sync {
    /// Keeps the facts current from now on, and drops `unread` once they have all been read.
    /// `own` is the id of the card's process, and `all` those of all the worker's.
    fn watch(self: Arc<Self>, own: Option<u32>, all: Vec<u32>, unread: Sender<()>);

    /// The latest that were read. This never waits for the driver.
    fn facts(&self) -> Facts;

    /// The latest reading, or the nominal clock if there has been none. Never 0.
    fn clock_mhz(&self) -> u32;

    /// The CPUs of the card's NUMA node, if they are known.
    fn nearest_cpus(&self) -> Vec<usize>;

    /// Whether any program computes on it now. This waits for the driver.
    fn is_in_use(&self) -> bool;

    /// What joins it to the card with that UUID.
    fn link_to(&self, uuid: &str) -> Option<PeerLink>;

    /// What its whole machine has, such as its ports. This may wait for their drivers.
    fn read_machine(&self) -> Facts;

    /// The card's own process has ended.
    fn process_ended(&self);
}

pub struct Health {
    pub monitor: Arc<dyn Monitor>,
    /// What the card's process and the supervisor have said. These come before the monitor's.
    pub stated: Mutex<Facts>,
    /// For the first card, the latest reading of the whole machine.
    node: Mutex<Facts>,
}

impl Health {
    pub fn new(monitor: Arc<dyn Monitor>) -> Arc<Self> {
        let host = nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into_owned());
        Arc::new(Self {
            monitor,
            stated: Facts { host, ..Default::default() }.into(),
            node: Mutex::default(),
        })
    }

    pub fn facts(&self) -> Facts {
        let mut facts = self.monitor.facts();
        facts.update(self.stated.lock().clone());
        facts
    }

    pub fn to_wire(&self) -> Vec<Fact> {
        let mut facts = self.facts().to_wire();
        facts.extend(self.node.lock().to_wire());
        facts
            .iter_mut()
            .for_each(|it| it.value.truncate(it.value.floor_char_boundary(MAX_FACT_BYTES)));
        facts
    }

    /// Unless something has been said of that test already.
    pub fn skip(&self, test: Test, why: &str) {
        self.stated.lock().tests.entry(test).or_insert_with(|| TestState::Skipped(why.into()));
    }
}

/// Has each card watched, with its process's id, and returns once they have all been read.
pub fn watch<'a>(cards: impl Iterator<Item = (&'a Arc<Health>, Option<u32>)> + Clone) {
    let (unread, all_read) = crossbeam_channel::bounded(0);
    let all = Vec::from_iter(cards.clone().filter_map(|(_, own)| own));
    if let Some((first, _)) = cards.clone().next() {
        let (first, mut unread) = (first.clone(), Some(unread.clone()));
        let keep_reading = move || loop {
            let facts = first.monitor.read_machine();
            *first.node.lock() = facts;
            unread.take();
            thread::sleep(PORTS_PERIOD);
        };
        // Without the thread, those facts are left out.
        let _ = thread::Builder::new().name("ports".into()).spawn(keep_reading);
    }
    cards.for_each(|(health, own)| health.monitor.clone().watch(own, all.clone(), unread.clone()));
    drop(unread);
    let _ = all_read.recv_timeout(FIRST_READING_TIMEOUT);
}
