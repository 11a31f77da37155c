//! What a run saw: plain data of bounded size, which is stored with the run.

mod burn;
mod collectives;
mod counters;
mod ports;
mod timing;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use serde::{Deserialize, Serialize};

pub use self::{
    burn::{TestEvidence, TestTimes},
    collectives::{Collectives, Left, Trial, With},
    counters::{Capped, PcieEvidence, Replays, Slowdowns},
    ports::PortEvidence,
    timing::{
        Clock, DeviceTimes, Episode, Excess, LaneEvidence, Latency, Mean, SUSTAINED_WINDOWS,
        ServerSpeed, Shortfall, Slowness, Task, Throttling, WINDOW, Work,
    },
};
use crate::{
    Facts, Finding, Kind, Test,
    catalogue::{self, Model},
    facts::{Readings, Switch, TestState},
    lanes::ByLane,
};

/// NVIDIA's Xids are all lower than this, so as many higher ones are plenty to keep.
const MAX_XIDS: u32 = 256;
const MAX_PEERS: usize = 128;

/// The evidence of one or more runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fleet {
    /// Every worker that was to take part, whether or not it came.
    pub hosts: Vec<Host>,
    /// Every GPU that was used.
    pub cards: Vec<Evidence>,
    /// Cards that passed in another run. They count as peers, and are not judged.
    #[serde(default)]
    pub baseline: Vec<Evidence>,
    /// What the controller's own checks found as they watched the run. No peer can change these.
    pub findings: Vec<Finding>,
    /// Some load, Infer or answer succeeded in the measured period.
    pub has_worked: bool,
    /// The run ended before its time.
    pub is_cut_short: bool,
    /// The cards are from several runs, and so were not compared window by window.
    pub is_joined: bool,
    /// The run's counts and rates are of only the workers that were retested.
    #[serde(default)]
    pub has_partial_totals: bool,
}

impl Fleet {
    /// Adds the evidence of a run that had other workers.
    pub fn join(&mut self, other: Self) {
        self.hosts.extend(other.hosts);
        self.cards.extend(other.cards);
        if self.baseline.is_empty() {
            self.baseline = other.baseline;
        }
        self.findings.extend(other.findings);
        self.has_worked |= other.has_worked;
        self.is_cut_short |= other.is_cut_short;
        self.is_joined = true;
    }
}

/// What was seen of one worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Host {
    /// Its address, as it was spelled.
    pub worker: String,
    /// How many GPUs it should have, if the user said.
    pub expected_gpus: Option<u32>,
    /// The longest list of GPUs' numbers that it gave, in order.
    pub listed_gpus: Vec<u32>,
    /// The shortest, if it gave any.
    pub fewest_gpus: Option<Vec<u32>>,
    /// The GPUs that it listed, and later left out.
    #[serde(default)]
    pub dropped_gpus: BTreeSet<u32>,
}

impl Host {
    /// Takes in a list of its GPUs' numbers, in order.
    pub fn lists(&mut self, gpus: &[u32]) {
        let dropped = self.listed_gpus.iter().filter(|number| gpus.binary_search(number).is_err());
        self.dropped_gpus.extend(dropped);
        if self.fewest_gpus.as_ref().is_none_or(|fewest| gpus.len() < fewest.len()) {
            self.fewest_gpus = Some(gpus.into());
        }
        if gpus.len() >= self.listed_gpus.len() {
            self.listed_gpus = gpus.into();
        }
    }
}

/// What all the checks of one kind said of one GPU. The greatest counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Outcome {
    #[default]
    NotApplicable,
    Passed,
    NotTested(Cow<'static, str>),
    Incomplete(Cow<'static, str>),
    Found,
}

/// What was seen of one GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// Its worker's address, as it was spelled.
    pub worker: String,
    /// Its number on that worker.
    pub gpu: u32,
    /// How many GPUs that worker lists.
    pub machine_gpus: usize,
    /// Its facts over the run.
    pub facts: Readings,
    /// When they were first and last read.
    pub read_ns: Option<[u64; 2]>,
    /// The latest reading came after the measured period began.
    pub was_read_since_start: bool,
    /// Every Xid that was reported, also by a worker that has been restarted since.
    pub xids: BTreeSet<u32>,
    /// What its readings said of a lowered clock.
    pub slowdowns: Slowdowns,
    /// What its readings said of its PCIe link.
    pub pcie: PcieEvidence,
    /// The burn-in tests that the run set out to make.
    pub tests: BTreeMap<Test, TestEvidence>,
    /// The lowest rate of copies from each of its worker's other GPUs, while no others shared the links.
    pub peer_gb_s: BTreeMap<u32, f64>,
    /// Its machine's InfiniBand and RoCE ports. Only a worker's first card has these.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ports: BTreeMap<String, PortEvidence>,
    /// Its node in the tests that join cards, if it is the first that took part.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub collectives: BTreeMap<Test, Collectives>,
    /// How much work each lane got done.
    pub lanes: ByLane<LaneEvidence>,
    /// Its device times for each kind of work.
    pub device_times: Vec<DeviceTimes>,
    /// The clock that its Infers' results carried.
    pub clock: Clock,
    /// If it is a server, its speed for each model.
    pub server_speeds: Vec<ServerSpeed>,
    /// Its run ended before its time, or has yet to end.
    pub is_cut_short: bool,
    /// One of its actions failed or timed out.
    pub has_failed_work: bool,
    /// How many of its outputs were compared with another.
    pub outputs_checked: u64,
    /// What the controller's own checks concluded of it.
    pub concluded: BTreeMap<Kind, Outcome>,
    /// The kinds for which its run stored conclusions and no readings, so that no rule can be run.
    pub unrecorded: Vec<Kind>,
}

/// When a card's facts were read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// On the run's clock.
    pub at_ns: u64,
    /// The measured period had begun.
    pub is_measured: bool,
    /// The card had completed work since the reading before.
    pub has_worked: bool,
    /// A burn-in test was running, or had only just ended.
    pub is_burning: bool,
    /// The test that had been running for long enough that the reading is of it alone.
    pub settled_test: Option<Test>,
    /// Its Infers' clock has been low since the reading before.
    pub was_clock_low: bool,
    /// Since then it has also copied from its peers, with the links to itself.
    pub has_copied_alone: bool,
}

impl Evidence {
    /// Takes in a reading.
    pub fn read(&mut self, facts: Facts, moment: Moment) {
        self.was_read_since_start = moment.is_measured;
        self.read_ns.get_or_insert([moment.at_ns; 2])[1] = moment.at_ns;
        self.slowdowns.read(&facts, moment);
        self.pcie.read(&facts, moment);
        self.read_ports(&facts);
        for &code in facts.xids.iter().flat_map(|xids| &xids.items) {
            if code < MAX_XIDS || self.xids.len() < MAX_XIDS as usize {
                self.xids.insert(code);
            }
        }
        for rate in facts
            .peer_gb_s
            .iter()
            .filter(|_| moment.has_copied_alone)
            .flat_map(|all| &all.items)
            .filter(|it| it.gb_s > 0.0)
        {
            if self.peer_gb_s.len() < MAX_PEERS || self.peer_gb_s.contains_key(&rate.gpu) {
                let lowest = self.peer_gb_s.entry(rate.gpu).or_insert(rate.gb_s);
                *lowest = lowest.min(rate.gb_s);
            }
        }
        for (test, evidence) in &mut self.tests {
            if let Some(watts) = facts.power_w.filter(|_| moment.settled_test == Some(*test)) {
                let (highest, readings) = evidence.power_w.unwrap_or_default();
                evidence.power_w = Some((highest.max(watts), readings.saturating_add(1)));
            }
            match facts.tests.get(test) {
                Some(TestState::Skipped(why)) => evidence.skipped = Some(why.clone()),
                Some(&TestState::Work(work @ 1..)) => {
                    (evidence.work, evidence.skipped) = (Some(work), None)
                }
                _ => {}
            }
        }
        self.facts.add(facts);
    }

    /// Its model. Like cards have the same one, and it is empty if the card gave none.
    pub fn model(&self) -> &str {
        // `""` points at no memory, which makes each comparison with it slow under AVX-512.
        self.facts.name.last().map_or(&" "[..0], String::as_str)
    }

    /// What is known of its model.
    pub(crate) fn catalogue(&self) -> Option<&'static Model> {
        catalogue::find(self.model())
    }

    pub(crate) fn is_mig(&self) -> bool {
        self.facts.mig_mode.last() == Some(&Switch::On)
    }

    /// Why it was given no work, if that was on purpose.
    pub(crate) fn why_left_alone(&self) -> Option<&str> {
        let was_busy =
            self.facts.other_processes.first() > Some(&0) && self.lanes.load.successes == 0;
        let busy = "another program is using it: end that program, or add --include-busy";
        let why = self.facts.left_alone.last().map(String::as_str).or(was_busy.then_some(busy));
        why.filter(|_| !self.has_failed_work)
    }

    /// Whether another program used it at some time in the run.
    pub fn is_busy(&self) -> bool {
        self.facts.other_processes.highest() > Some(&0)
    }

    /// Whether it ran burn-in tests, and too few Infers apart from them to be timed.
    pub fn has_only_burned(&self) -> bool {
        let is_timed = |it: &DeviceTimes| it.task.is_infer && it.times.is_some();
        self.has_burned() && !self.device_times.iter().any(is_timed)
    }

    pub(crate) fn has_burned(&self) -> bool {
        self.tests.values().any(TestEvidence::has_run)
    }
}
