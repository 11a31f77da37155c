//! Hands reports to threads that print or store them, so that the run never waits for I/O.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::report::{ActionRecord, Fleet, GpuInterval, GpuSummary, Interval, Summary};

/// An observer that is this far behind misses reports until it catches up.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const PATIENCE_WITH_EXPENDABLE: Duration = Duration::from_secs(3);

/// Prints or stores a run's reports, on a thread of its own, where it may block.
///
/// One that falls 64 MiB behind misses reports, and is told. Every hook has a default that does
/// nothing.
#[allow(unused_variables)]
pub trait Observer: Send + 'static {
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

    /// Whether it wants a record of every action, which has a cost. Asked once, before the run.
    fn wants_actions(&self) -> bool {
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
    Started(Fleet),
    Note(String),
    Interval(Box<Interval>),
    Checkpoint(Box<Summary>),
    Actions(Vec<ActionRecord>),
    Missed { intervals: u64, actions: u64 },
    Finished(Box<Summary>),
}

impl Report {
    /// Roughly what it holds. Those of which a run has only a few count as nothing, and always go.
    fn bytes(&self) -> usize {
        match self {
            Self::Interval(interval) => {
                size_of::<Interval>() + interval.gpus.len() * size_of::<GpuInterval>()
            }
            Self::Checkpoint(summary) => {
                size_of::<Summary>() + summary.gpus.len() * 4 * size_of::<GpuSummary>()
            }
            Self::Actions(records) => records.capacity() * size_of::<ActionRecord>(),
            _ => 0,
        }
    }

    pub fn show(&self, observer: &mut dyn Observer) {
        match self {
            Self::Started(fleet) => observer.started(fleet),
            Self::Note(text) => observer.note(text),
            Self::Interval(interval) => observer.interval(interval),
            Self::Checkpoint(summary) => observer.checkpoint(summary),
            Self::Actions(records) => observer.actions(records),
            Self::Missed { intervals, actions } => observer.missed(*intervals, *actions),
            Self::Finished(summary) => observer.finished(summary),
        }
    }
}

/// Which reports are worth making.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub intervals: bool,
    pub actions: bool,
}

impl Wanted {
    pub fn by(observers: &[Box<dyn Observer>]) -> Self {
        Self {
            intervals: !observers.is_empty(),
            actions: observers.iter().any(|observer| observer.wants_actions()),
        }
    }
}

/// The sending end of one observer's thread.
pub(crate) struct ObserverThread {
    reports: Sender<Arc<Report>>,
    backlog_bytes: Arc<AtomicUsize>,
    /// Disconnects when the thread ends, even by a panic.
    ended: Receiver<()>,
    wants_actions: bool,
    is_expendable: bool,
    missed: (u64, u64),
}

impl ObserverThread {
    pub fn spawn(mut observer: Box<dyn Observer>) -> io::Result<Self> {
        // Bounded by `backlog_bytes`, since reports differ in size a thousandfold.
        let (reports, incoming) = crossbeam_channel::unbounded::<Arc<Report>>();
        let (alive, ended) = crossbeam_channel::bounded(0);
        let backlog_bytes = Arc::new(AtomicUsize::new(0));
        let (wants_actions, is_expendable, backlog) =
            (observer.wants_actions(), observer.is_expendable(), backlog_bytes.clone());
        std::thread::Builder::new().name("observer".into()).spawn(move || {
            for report in incoming {
                report.show(&mut *observer);
                backlog.fetch_sub(report.bytes(), Ordering::Relaxed);
            }
            drop((observer, alive));
        })?;
        Ok(Self { reports, backlog_bytes, ended, wants_actions, is_expendable, missed: (0, 0) })
    }

    pub fn offer(&mut self, report: &Arc<Report>) {
        let bytes = report.bytes();
        match &**report {
            Report::Actions(_) if !self.wants_actions => {}
            dropped
                if bytes > 0 && self.backlog_bytes.load(Ordering::Relaxed) > MAX_BACKLOG_BYTES =>
            {
                match dropped {
                    Report::Interval(_) => self.missed.0 += 1,
                    Report::Actions(records) => self.missed.1 += records.len() as u64,
                    _ => {}
                }
            }
            _ => {
                // Sending fails only if the observer panicked, which need not end the run.
                if let (intervals @ 1.., actions) | (intervals, actions @ 1..) =
                    std::mem::take(&mut self.missed)
                {
                    let _ = self.reports.send(Arc::new(Report::Missed { intervals, actions }));
                }
                self.backlog_bytes.fetch_add(bytes, Ordering::Relaxed);
                let _ = self.reports.send(report.clone());
            }
        }
    }

    /// Blocks until the observer has seen everything.
    pub fn join(self) {
        drop(self.reports);
        while self.ended.recv_timeout(PATIENCE_WITH_EXPENDABLE) == Err(RecvTimeoutError::Timeout)
            && !self.is_expendable
        {}
    }
}
