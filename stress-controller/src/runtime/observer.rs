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
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use procfs::process::Process;

use crate::{
    report::{
        Summary, Usage,
        observer::{Observer, Report, Wanted},
    },
    types::StartError,
};

/// An observer that is this far behind misses reports until it catches up.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const PATIENCE_WITH_EXPENDABLE: Duration = Duration::from_secs(3);

/// Clones of a builder share its observers.
pub(crate) type SharedObserver = Arc<Mutex<dyn Observer>>;

pub(crate) fn wanted_by(observers: &[SharedObserver]) -> Wanted {
    Wanted {
        intervals: !observers.is_empty(),
        actions: observers.iter().any(|observer| observer.lock().wants_actions()),
        requests: observers.iter().any(|observer| observer.lock().wants_requests()),
    }
}

/// A run's observers. Summaries gain the controller's use of CPU and memory on their way to them.
pub(super) struct Observers {
    observers: Vec<ObserverThread>,
    usage_before: Option<Usage>,
}

impl Observers {
    pub fn new() -> Self {
        Self { observers: Vec::new(), usage_before: usage_since(Some(&Usage::default())) }
    }

    pub fn start(&mut self, observers: Vec<SharedObserver>) -> io::Result<()> {
        self.observers =
            observers.into_iter().map(ObserverThread::spawn).collect::<Result<_, _>>()?;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.observers.is_empty()
    }

    pub fn publish(&mut self, mut report: Report) {
        if let Report::Checkpoint(summary) = &mut report {
            summary.controller = usage_since(self.usage_before.as_ref());
        }
        let report = Arc::new(report);
        self.observers.iter_mut().for_each(|observer| observer.offer(&report));
    }

    /// A large fleet's summary is worth sharing. After [`join`](Self::join) it can be unwrapped.
    pub fn finish(
        &mut self,
        outcome: Result<Summary, StartError>,
    ) -> Result<Arc<Summary>, StartError> {
        if let Err(StartError::Unreachable { workers }) = &outcome {
            self.publish(Report::Unreachable(workers.clone()));
        }
        let controller = usage_since(self.usage_before.as_ref());
        let summary = Arc::new(Summary { controller, ..outcome? });
        self.publish(Report::Finished(summary.clone()));
        Ok(summary)
    }

    /// Blocks until they have seen everything.
    pub fn join(self) {
        self.observers.into_iter().for_each(ObserverThread::join);
    }
}

fn usage_since(before: Option<&Usage>) -> Option<Usage> {
    let (before, now) = (before?, getrusage(UsageWho::RUSAGE_SELF).ok()?);
    Some(Usage {
        cpu_user_ns: (now.user_time().num_nanoseconds() as u64).saturating_sub(before.cpu_user_ns),
        cpu_system_ns: (now.system_time().num_nanoseconds() as u64)
            .saturating_sub(before.cpu_system_ns),
        max_rss_bytes: peak_rss_bytes().unwrap_or(now.max_rss() as u64 * 1024),
    })
}

/// `getrusage` counts the parent's memory before `exec` too, which can be far more than ours.
fn peak_rss_bytes() -> Option<u64> {
    Some(Process::myself().ok()?.status().ok()?.vmhwm? * 1024)
}

/// The sending end of one observer's thread.
struct ObserverThread {
    reports: Sender<Arc<Report>>,
    backlog_bytes: Arc<AtomicUsize>,
    /// Disconnects when the thread ends, even by a panic.
    ended: Receiver<()>,
    wants_actions: bool,
    is_expendable: bool,
    missed: (u64, u64),
}

impl ObserverThread {
    fn spawn(observer: SharedObserver) -> io::Result<Self> {
        // Bounded by `backlog_bytes`, since reports differ in size a thousandfold.
        let (reports, incoming) = crossbeam_channel::unbounded::<Arc<Report>>();
        let (alive, ended) = crossbeam_channel::bounded(0);
        let backlog_bytes = Arc::new(AtomicUsize::new(0));
        let wants_actions = observer.lock().wants_actions();
        let (is_expendable, backlog) = (observer.lock().is_expendable(), backlog_bytes.clone());
        std::thread::Builder::new().name("observer".into()).spawn(move || {
            for report in incoming {
                report.show(&mut *observer.lock());
                backlog.fetch_sub(report.bytes(), Ordering::Relaxed);
            }
            drop((observer, alive));
        })?;
        Ok(Self { reports, backlog_bytes, ended, wants_actions, is_expendable, missed: (0, 0) })
    }

    fn offer(&mut self, report: &Arc<Report>) {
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

    fn join(self) {
        drop(self.reports);
        while self.ended.recv_timeout(PATIENCE_WITH_EXPENDABLE) == Err(RecvTimeoutError::Timeout)
            && !self.is_expendable
        {}
    }
}
