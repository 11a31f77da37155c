//! How reports reach whoever prints or stores them.

use std::sync::Arc;

use super::{ActionRecord, Fleet, GpuInterval, GpuSummary, Interval, RequestRecord, Summary};

/// The last state that [`Observer::starting`] gives a worker.
pub const READY: &str = "ready";

/// Prints or stores a run's reports, on a thread of its own, where it may block.
///
/// One that falls 64 MiB behind misses reports, and is told. Every hook has a default that does
/// nothing.
#[allow(unused_variables)]
pub trait Observer: Send + 'static {
    /// A worker's state has changed, before the run starts. It is `connecting`, `registering its
    /// models`, `ready`, or what went wrong.
    fn starting(&mut self, worker: &str, state: &str) {}

    /// Every worker is ready, and the warm-up begins.
    fn started(&mut self, fleet: &Fleet) {}

    /// The controller or the policy has something to tell the user.
    fn note(&mut self, text: &str) {}

    /// An interval of the measured period ended.
    fn interval(&mut self, interval: &Interval) {}

    /// The summary so far: after 5, 10, 20, 40 and 80 s of measuring, and then about once a minute.
    fn checkpoint(&mut self, summary: &Summary) {}

    /// Actions ended, in this order. Called only if [`wants_actions`](Self::wants_actions), and
    /// possibly before [`started`](Self::started).
    fn actions(&mut self, records: &[ActionRecord]) {}

    /// This many intervals and action records were dropped because the observer was behind.
    fn missed(&mut self, intervals: u64, actions: u64) {}

    /// The run is over. Not called if it could not start.
    fn finished(&mut self, summary: &Summary) {}

    /// The run could not start without these workers, each given with its last failure.
    fn unreachable(&mut self, workers: &[(String, String)]) {}

    /// Whether it wants a record of every action, which has a cost. Asked once, before the run.
    fn wants_actions(&self) -> bool {
        false
    }

    /// Whether it wants each Infer's [`request`](ActionRecord::request) in those records too.
    fn wants_requests(&self) -> bool {
        false
    }

    /// Whether the run may end without it. If so it gets 3 s to finish, which suits a terminal or
    /// a pipe that nobody may be reading. Otherwise the run waits for it. Asked once, before the run.
    fn is_expendable(&self) -> bool {
        false
    }
}

#[derive(Debug)]
pub(crate) enum Report {
    Starting(String, String),
    Started(Fleet),
    Note(String),
    Interval(Box<Interval>),
    Checkpoint(Box<Summary>),
    Actions(Vec<ActionRecord>),
    Missed { intervals: u64, actions: u64 },
    Finished(Arc<Summary>),
    Unreachable(Vec<(String, String)>),
}

impl Report {
    /// Roughly what it holds. Those of which a run has only a few count as nothing, and always go.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Interval(interval) => {
                size_of::<Interval>() + interval.gpus.len() * size_of::<GpuInterval>()
            }
            Self::Checkpoint(summary) => {
                size_of::<Summary>() + summary.gpus.len() * 4 * size_of::<GpuSummary>()
            }
            Self::Actions(records) => {
                let requests = records.iter().filter(|it| it.request.is_some()).count();
                records.capacity() * size_of::<ActionRecord>()
                    + requests * size_of::<RequestRecord>()
            }
            _ => 0,
        }
    }

    pub fn show(&self, observer: &mut dyn Observer) {
        match self {
            Self::Starting(worker, state) => observer.starting(worker, state),
            Self::Started(fleet) => observer.started(fleet),
            Self::Note(text) => observer.note(text),
            Self::Interval(interval) => observer.interval(interval),
            Self::Checkpoint(summary) => observer.checkpoint(summary),
            Self::Actions(records) => observer.actions(records),
            Self::Missed { intervals, actions } => observer.missed(*intervals, *actions),
            Self::Finished(summary) => observer.finished(summary),
            Self::Unreachable(workers) => observer.unreachable(workers),
        }
    }
}

/// Which reports are worth making.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub intervals: bool,
    pub actions: bool,
    pub requests: bool,
}
