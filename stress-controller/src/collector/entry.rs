//! What an engine writes for the collector. Workers have the run's indexes, and GPUs the engine's ids.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use bytes::Bytes;
use gpu_health::WorkerKind;

use crate::{
    detectors::{ControllerTime, Incident, Place, Served, Unload},
    report::{ActionCounts, ActionRecord},
    stats::{Accumulated, Sample},
    types::{
        ActionKind, ByLane, Completion, Counted, Digest, GpuId, Outcome, Probed, QueueReading, Time,
    },
};

const MAX_NOTES: usize = 100;

pub(crate) type Facts = Arc<BTreeMap<String, String>>;

pub(crate) enum Entry {
    Mark(Mark),
    /// It has the engine's next id.
    NewGpu {
        worker: u32,
        number: u32,
    },
    Gpu(GpuId, GpuEntry),
    Sums(Box<Accumulated>),
    /// For the window that is closing, one for each of the engine's GPUs.
    Waits(Vec<Waits>, ControllerTime),
    Totals(Box<Totals>),
    /// The numbers of the GPUs that a worker lists, in order.
    Listed {
        worker: u32,
        gpus: Vec<u32>,
    },
    /// With what happened.
    Incident(Place, Incident, String),
    WokeLate(Duration),
    IsLlm(WorkerKind),
    UnloadsFreeNothing,
    CutShort(String),
    Note(String),
    /// A note that the summary leaves out.
    Progress(&'static str),
    Starting {
        worker: u32,
        state: String,
    },
    Actions(Vec<ActionRecord>),
}

/// A point in the schedule that every engine passes. Those of one time come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mark {
    Start,
    MeasuringBegins,
    Window,
    Interval,
    Checkpoint,
    /// The drain begins. Engines that are told to stop reach this one at different times.
    End {
        was_measuring: bool,
    },
}

/// `entry` is which of the settings' models.
pub(crate) enum GpuEntry {
    Ready {
        cache_pages: u32,
        longest_ns: ByLane<u64>,
    },
    /// The checks get only what is current. Reports keep the last that was said of each.
    Facts {
        current: Facts,
        kept: Facts,
    },
    Lost,
    CacheWasFull(Time),
    CacheShrank {
        held: u32,
        total: u32,
    },
    /// For the statistics.
    Error {
        entry: u32,
        kind: ActionKind,
        outcome: Outcome,
    },
    /// For the checks: an action that had waited `since` failed.
    Failed {
        kind: ActionKind,
        since: Time,
    },
    /// The first success of that kind since then.
    Recovered(ActionKind),
    /// A burn-in test's Infer.
    Burned {
        sample: Sample,
        is_measured: bool,
    },
    Collectives(gpu_health::Test, Box<gpu_health::evidence::Collectives>),
    Output {
        question: (u32, u32, u8),
        output: Bytes,
    },
    Digest {
        entry: u32,
        batch: u32,
        digest: Digest,
    },
    Probed(Probed),
    Served {
        served: Served,
        measured: RangeInclusive<Time>,
    },
    Counted {
        entry: u32,
        counted: Counted,
    },
    Shed {
        entry: u32,
    },
    LoadEnded {
        entry: u32,
    },
    Unloaded(Box<Unload>),
    Abandoned {
        entry: u32,
    },
    QueueReading {
        reading: QueueReading,
        is_measured: bool,
    },
    /// Only for users' detectors.
    Completed(Completion),
}

pub(crate) struct Waits {
    /// For how long each lane had anything outstanding; 0 if it was the controller that held it up.
    pub wanted: ByLane<Duration>,
    pub is_backlogged: bool,
}

/// One engine's, over the run so far.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    pub counts: ActionCounts,
    pub figures: BTreeMap<String, f64>,
}

/// What the user has been told.
#[derive(Default)]
pub(crate) struct Notes(pub(super) Vec<String>);

impl Notes {
    /// Gives the text back if it is new, and there is room.
    pub fn add(&mut self, text: String) -> Option<String> {
        let is_kept = self.0.len() < MAX_NOTES && !self.0.contains(&text);
        is_kept.then(|| self.0.push_mut(text).clone())
    }
}
