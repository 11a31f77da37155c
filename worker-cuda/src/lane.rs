//! A lane's two threads: one puts jobs on the GPU's streams, and one waits for them to finish.
//!
//! So the next job is already queued when one ends, and a GPU that hangs stalls nothing else.

use std::{io, sync::Arc, thread};

use clockwork_io::Clock;
use clockwork_proto::Timing;
use crossbeam_channel::{Sender, bounded, unbounded};
use worker_core::{Done, Failure};

use crate::{
    card::Card,
    driver::{self, Event},
    model::Model,
};

pub type Outcome = Result<Done<Arc<Model>>, Failure>;

/// What a lane does.
pub trait Work: Send + 'static {
    type Job: Send;
    /// The events and buffers that one job holds from submission to its outcome.
    type Slot: Send;

    /// Queues the job without waiting for the device.
    fn submit(&mut self, card: &Card, job: &Self::Job, slot: &mut Self::Slot)
    -> driver::Result<()>;

    /// Waits for a job that was queued.
    fn finish(card: &Card, job: &Self::Job, slot: &Self::Slot, timeline: &mut Timeline) -> Outcome;

    /// What a job comes to when the GPU has failed.
    fn refuse(_job: &Self::Job, failure: Failure, _timeline: &mut Timeline) -> Outcome {
        Err(failure)
    }
}

type Reply = Box<dyn FnOnce(Outcome) + Send>;

/// Takes a lane's jobs, and gives their outcomes in the same order.
pub struct Queue<W: Work>(Sender<(W::Job, Reply)>);

impl<W: Work> Queue<W> {
    pub fn spawn(
        name: &str,
        card: &Arc<Card>,
        mut work: W,
        slots: Vec<W::Slot>,
        clock: Clock,
    ) -> io::Result<Self> {
        // The worker's depth, and two jobs from the profiler, bound this.
        let (jobs, waiting) = unbounded::<(W::Job, Reply)>();
        let (submitted, running) = bounded(slots.len());
        let (release, free) = bounded(slots.len());
        for slot in slots {
            let _ = release.send(slot);
        }
        let thread = |role| thread::Builder::new().name(format!("gpu{}-{name}-{role}", card.id));

        let card_of_submitter = card.clone();
        thread("in").spawn(move || {
            let card = card_of_submitter;
            for ((job, reply), mut slot) in waiting.into_iter().zip(free) {
                let queued = card.attempt(|| work.submit(&card, &job, &mut slot));
                let _ = submitted.send((job, reply, slot, queued));
            }
        })?;
        let card_of_waiter = card.clone();
        thread("out").spawn(move || {
            let mut timeline = Timeline { clock, busy_until_ns: 0 };
            for (job, reply, slot, queued) in running {
                let outcome = match queued {
                    Ok(()) => W::finish(&card_of_waiter, &job, &slot, &mut timeline),
                    Err(failure) => W::refuse(&job, failure, &mut timeline),
                };
                let _ = release.send(slot);
                reply(outcome);
            }
        })?;
        Ok(Self(jobs))
    }

    pub fn push(&self, job: W::Job, reply: impl FnOnce(Outcome) + Send + 'static) {
        // The threads run for as long as the process does.
        let _ = self.0.send((job, Box::new(reply)));
    }
}

/// Places a lane's events on the worker's clock.
pub struct Timeline {
    clock: Clock,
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
    pub fn timing(&self, begin: &Event, end: &Event) -> driver::Result<Timing> {
        let began_ns = self.seen_ns.saturating_sub(self.event.ns_since(begin)?);
        // A duration of 0 would read as unknown.
        Ok(Timing::lasting(began_ns, end.ns_since(begin)?.max(1)))
    }
}

impl Timeline {
    pub fn wait<'a>(&self, event: &'a Event) -> driver::Result<Ending<'a>> {
        event.wait().map(|()| Ending { event, seen_ns: self.clock.now_ns() })
    }

    /// Keeps a job from seeming to overlap the one before, which was noticed later.
    pub fn after_previous(&mut self, timing: Timing) -> Timing {
        let begin = timing.begin.max(self.busy_until_ns);
        self.busy_until_ns = timing.end.max(begin);
        Timing { begin, end: self.busy_until_ns, ..timing }
    }

    /// For a job that takes no device time.
    pub fn instant(&self) -> Timing {
        Timing::lasting(self.clock.now_ns(), 0)
    }
}
