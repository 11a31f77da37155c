//! A lane's two threads: one puts jobs on the GPU's streams, and one waits for them to finish.
//!
//! So the next job is already queued when one ends.

use std::{io, thread};

use crossbeam_channel::{Sender, bounded, unbounded};

use crate::{
    driver::{self, Event},
    messages::{Fault, Interval, SharedClock},
};

/// A job that is on the device, as the way to wait for its outcome.
pub type Submitted<T> = Result<Box<dyn FnOnce(&mut Timeline) -> Result<T, Fault> + Send>, Fault>;

type Submit<T> = Box<dyn FnOnce(usize) -> Submitted<T> + Send>;
type Reply<T> = Box<dyn FnOnce(Result<T, Fault>) + Send>;

/// Takes jobs, and gives their outcomes in the same order.
pub struct Lane<T>(Sender<(Submit<T>, Reply<T>)>);

impl<T: 'static> Lane<T> {
    /// A job holds one of `depth` slots from its submission to its outcome.
    pub fn spawn(name: &str, depth: usize, clock: SharedClock) -> io::Result<Self> {
        // The worker's depth, and two jobs from the profiler, bound this.
        let (jobs, waiting) = unbounded::<(Submit<T>, Reply<T>)>();
        let (submitted, running) = bounded(depth);
        let (release, free) = bounded(depth);
        for slot in 0..depth {
            let _ = release.send(slot);
        }
        let thread = |role| thread::Builder::new().name(format!("{name}-{role}"));

        thread("in").spawn(move || {
            for ((submit, reply), slot) in waiting.into_iter().zip(free) {
                let _ = submitted.send((submit(slot), reply, slot));
            }
        })?;
        thread("out").spawn(move || {
            let mut timeline = Timeline { clock, busy_until_ns: 0 };
            for (submitted, reply, slot) in running {
                let outcome = submitted.and_then(|finish| finish(&mut timeline));
                let _ = release.send(slot);
                reply(outcome);
            }
        })?;
        Ok(Self(jobs))
    }

    pub fn push(
        &self,
        submit: impl FnOnce(usize) -> Submitted<T> + Send + 'static,
        reply: impl FnOnce(Result<T, Fault>) + Send + 'static,
    ) {
        // The threads run for as long as the process does.
        let _ = self.0.send((Box::new(submit), Box::new(reply)));
    }
}

/// Places a lane's events on the worker's clock.
pub struct Timeline {
    clock: SharedClock,
    busy_until_ns: u64,
}

/// A job's last event, and when the host saw it happen.
pub struct Ending<'a> {
    event: &'a Event,
    seen_ns: u64,
}

impl Ending<'_> {
    /// The duration is the device's. The timestamps are late by the time that the thread took to
    /// wake.
    pub fn timing(&self, begin: &Event, end: &Event) -> driver::Result<Interval> {
        let began_ns = self.seen_ns.saturating_sub(self.event.ns_since(begin)?);
        // A duration of 0 would read as unknown.
        Ok(Interval::lasting(began_ns, end.ns_since(begin)?.max(1)))
    }
}

impl Timeline {
    pub fn wait<'a>(&self, event: &'a Event) -> driver::Result<Ending<'a>> {
        event.wait().map(|()| Ending { event, seen_ns: self.clock.now_ns() })
    }

    /// Keeps a job from seeming to overlap the one before, which was noticed later.
    pub fn after_previous(&mut self, timing: Interval) -> Interval {
        let begin = timing.begin.max(self.busy_until_ns);
        self.busy_until_ns = timing.end.max(begin);
        Interval { begin, end: self.busy_until_ns, ..timing }
    }

    /// For a job that takes no device time.
    pub fn instant(&self) -> Interval {
        Interval::lasting(self.clock.now_ns(), 0)
    }
}
