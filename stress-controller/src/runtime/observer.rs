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
use parking_lot::Mutex;

use crate::report::observer::{Observer, Report, Wanted};

/// An observer that is this far behind misses reports until it catches up.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const PATIENCE_WITH_EXPENDABLE: Duration = Duration::from_secs(3);

/// Clones of a builder share its observers.
pub(crate) type SharedObserver = Arc<Mutex<dyn Observer>>;

pub(crate) fn wanted_by(observers: &[SharedObserver]) -> Wanted {
    Wanted {
        intervals: !observers.is_empty(),
        actions: observers.iter().any(|observer| observer.lock().wants_actions()),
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
    pub fn spawn(observer: SharedObserver) -> io::Result<Self> {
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
