//! The engine: the records, and every decision that is not the policy's. It does no I/O, reads no
//! clock and knows no protocol.
//!
//! A driver sets the time, feeds it answers and link events, and calls [`Engine::tick`] by
//! [`Engine::next_deadline`]. It takes away `outbox`, `link_commands`, `events` and the reports.

mod connection;
mod context;
mod extras;
mod gpu;
mod handshake;
mod inputs;
mod lifecycle;
mod pending;
mod policy;
mod reporter;
mod residency;
mod results;
mod schedule;
mod session;
mod state_probe;
mod submit;
mod summary;
mod timeouts;
mod timers;
mod tokens;
mod worker;

use std::{collections::VecDeque, sync::Arc};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

pub(crate) use self::session::{Closure, Session};
pub use self::{context::Context, gpu::Gpu, policy::Policy, timers::TimerId};
use self::{
    inputs::Inputs,
    pending::PendingTable,
    reporter::Reporter,
    residency::GpuState,
    schedule::Schedule,
    timers::{Alarm, Timers},
    worker::WorkerSession,
};
use crate::{
    detectors::{Detector, Incident, Judge, Place, Records},
    report::observer::Wanted,
    settings::Settings,
    stats::{Recorder, Sample, TokenRecorder},
    types::{Capabilities, Completion, GpuId, LinkCommand, ModelId, Order, Time},
};

/// Who is told of a policy's action's end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sink {
    Policy,
    Callback(usize),
}

/// What the policy is to hear.
#[derive(Debug)]
pub(crate) enum Event {
    Started,
    GpuReady(GpuId),
    GpuLost(GpuId),
    Completed(Completion, Sink),
    ResidencyChanged(GpuId, ModelId),
    Timer(Alarm),
    Flushed,
    Stopping,
    Finished,
}

/// All that an engine starts from.
pub(crate) struct Setup {
    pub settings: Settings,
    pub workers: Vec<String>,
    pub capabilities: Capabilities,
    pub detectors: Vec<Box<dyn Detector>>,
    pub wanted: Wanted,
    /// [`Time::ZERO`] in Unix time.
    pub epoch_ns: u64,
}

pub(crate) struct Engine {
    pub settings: Arc<Settings>,
    pub now: Time,
    pub epoch_ns: u64,
    pub schedule: Schedule,
    workers: Vec<WorkerSession>,
    /// No worker's deadline is earlier.
    next_worker_deadline: Time,
    pub gpus: Vec<GpuState>,
    /// For each [`ModelId`], the index of its entry in `settings.models`.
    pub models: Arc<[u32]>,
    pending: PendingTable,
    timers: Timers,
    pub wants_flushed: bool,
    random: Xoshiro256PlusPlus,
    inputs: Inputs,

    /// Successes that `recorder` and `judge` have yet to see.
    samples: Vec<Sample>,
    recorder: Recorder,
    /// From when a link turns out to be to an LLM server.
    tokens: Option<Box<TokenRecorder>>,
    pub judge: Judge,
    pub reporter: Reporter,

    /// Each with its worker's index.
    pub outbox: Vec<(u32, Order)>,
    pub link_commands: Vec<(u32, LinkCommand)>,
    pub events: VecDeque<Event>,
}

impl Engine {
    pub fn new(
        Setup { settings, workers, capabilities, detectors, wanted, epoch_ns }: Setup,
    ) -> Self {
        // Copies take turns, so that any stretch of ids is a fair mix of the models.
        let mut copies: Vec<_> = (0..)
            .zip(&settings.models)
            .flat_map(|(entry, model)| (0..model.copies).map(move |copy| (copy, entry)))
            .collect();
        copies.sort_unstable();
        let models: Arc<[u32]> = copies.into_iter().map(|(_, entry)| entry).collect();
        let session = |name: &String| WorkerSession::new(name, models.clone(), capabilities);
        let settings = Arc::new(settings);
        Self {
            now: Time::ZERO,
            epoch_ns,
            schedule: Schedule::unstarted(),
            workers: workers.iter().map(session).collect(),
            next_worker_deadline: Time::ZERO,
            gpus: Vec::new(),
            models,
            // A worker may still owe results to an earlier run, whose ids should not be ours.
            pending: PendingTable::new(
                twox_hash::XxHash3_64::oneshot(&epoch_ns.to_le_bytes()) as u32
            ),
            timers: Timers::default(),
            wants_flushed: false,
            random: Xoshiro256PlusPlus::seed_from_u64(settings.seed),
            inputs: Inputs::new(settings.seed),
            samples: Vec::new(),
            recorder: Recorder::new(settings.models.len(), wanted.intervals),
            tokens: None,
            judge: Judge::new(Records::new(settings.clone(), capabilities, workers), detectors),
            reporter: Reporter::new(wanted),
            outbox: Vec::new(),
            link_commands: Vec::new(),
            events: VecDeque::new(),
            settings,
        }
    }

    /// Fires timers, timeouts and reconnects. Results that have arrived should be fed first, so
    /// that a stalled controller does not blame the workers.
    pub fn tick(&mut self) {
        if self.now >= self.pending.next_expiry {
            self.expire_actions();
        }
        if self.now >= self.next_worker_deadline {
            self.tend_workers();
        }
        while let Some((due, alarm)) = self.timers.pop_due(self.now) {
            self.judge.records.controller.timer_fired(self.now - due);
            self.events.push_back(Event::Timer(alarm));
        }
    }

    pub fn next_deadline(&self) -> Time {
        let drained = if self.is_drained() { self.now } else { Time::MAX };
        (self.timers.next_due())
            .min(drained)
            .min(self.pending.next_expiry)
            .min(self.next_worker_deadline)
            .min(self.schedule.next_boundary)
    }

    /// Nothing waits to be written.
    pub fn flushed(&mut self) {
        if std::mem::take(&mut self.wants_flushed) {
            self.events.push_back(Event::Flushed);
        }
    }

    #[inline]
    pub fn gpu(&self, gpu: GpuId) -> Gpu<'_> {
        let state = &self.gpus[gpu.index()];
        Gpu { state, worker: &self.workers[state.worker as usize] }
    }

    /// `sample` says what happened, and is called only the first time.
    fn incident(&mut self, place: Place, incident: Incident, sample: impl FnOnce() -> String) {
        self.judge.records.incident(place, incident, self.now, sample);
    }
}
