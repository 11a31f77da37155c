//! The engine: the records, and every decision that is not the policy's. It does no I/O, reads no
//! clock and knows no protocol.
//!
//! A driver sets the time, feeds it answers and link events, and calls [`Engine::tick`] by
//! [`Engine::next_deadline`]. It takes away `outbox`, `link_commands`, and `events`.
//! A run has one engine for each thread, each with its own workers and its own policy.

mod connection;
mod context;
mod coordinator;
mod extras;
mod failures;
mod gpu;
mod handshake;
mod inputs;
mod journal;
mod lifecycle;
mod look_ahead;
mod pending;
mod policy;
mod residency;
mod results;
mod schedule;
mod session;
mod state_probe;
mod submit;
mod timeouts;
mod timers;
mod tokens;
mod worker;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

pub use self::{context::Context, gpu::Gpu, policy::Policy, timers::TimerId};
pub(crate) use self::{
    coordinator::{Coordinator, Seat},
    journal::Reader,
    session::{Closure, Hooked, Mail, Session},
};
use self::{
    inputs::Inputs,
    journal::Journal,
    pending::PendingTable,
    residency::GpuState,
    schedule::Schedule,
    timers::{Alarm, Timers},
    worker::WorkerSession,
};
use crate::{
    detectors::ControllerTime,
    report::observer::Wanted,
    settings::{Settings, Test},
    stats::Accumulator,
    types::{Capabilities, Completion, GpuId, LinkCommand, ModelId, Order, Time, nanos},
};

/// Who is told of a policy's action's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sink {
    Policy,
    Callback(u32),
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

/// All that a run's engines start from.
pub(crate) struct Setup {
    pub settings: Arc<Settings>,
    pub workers: Vec<String>,
    pub capabilities: Capabilities,
    pub wanted: Wanted,
    /// A user's detector hears of each action.
    pub reports_completions: bool,
    /// [`Time::ZERO`] in Unix time.
    pub epoch_ns: u64,
}

pub(crate) struct Engine {
    pub settings: Arc<Settings>,
    pub now: Time,
    pub epoch_ns: u64,
    pub schedule: Schedule,
    pub seat: Seat,
    /// Which of the GPUs that the run started with are this engine's, and how many those were.
    share: (Range<usize>, usize),
    /// The run's index of its first worker. Everywhere else they count from 0.
    first_worker: u32,
    workers: Vec<WorkerSession>,
    capabilities: Capabilities,
    /// No worker's deadline is earlier.
    next_worker_deadline: Time,
    pub gpus: Vec<GpuState>,
    /// For each [`ModelId`], the index of its entry in `settings.models`.
    pub models: Arc<[u32]>,
    pending: PendingTable,
    /// Room for [`Session::look_ahead`].
    gpus_ahead: Vec<GpuId>,
    timers: Timers,
    pub wants_flushed: bool,
    random: Xoshiro256PlusPlus,
    inputs: Inputs,

    /// For each entry of `settings.models`, whether it is a burn-in test; empty if none is.
    tests: Vec<bool>,
    stall_ns: u64,

    accumulator: Accumulator,
    pub time_spent: ControllerTime,
    pub journal: Journal,
    wanted: Wanted,
    reports_completions: bool,

    /// Each with its worker's index.
    pub outbox: Vec<(u32, Order)>,
    pub link_commands: Vec<(u32, LinkCommand)>,
    pub events: VecDeque<Event>,
}

impl Engine {
    /// An engine for that range of the run's workers.
    pub fn new(setup: &Setup, workers: Range<usize>, seat: Seat, reader: Reader) -> Self {
        let Setup { capabilities, wanted, reports_completions, epoch_ns, .. } = *setup;
        let (settings, index) = (setup.settings.clone(), seat.index as u64);
        let models: Arc<[u32]> = settings.entries_of_copies().into();
        let session = |name: &String| WorkerSession::new(name, models.clone(), capabilities);
        let tests = settings.models.iter().map(|model| Test::of_model(&model.path).is_some());
        Self {
            now: Time::ZERO,
            epoch_ns,
            schedule: Schedule::unstarted(),
            seat,
            share: Default::default(),
            first_worker: workers.start as u32,
            workers: setup.workers[workers].iter().map(session).collect(),
            capabilities,
            next_worker_deadline: Time::ZERO,
            gpus: Vec::new(),
            models,
            // A worker may still owe results to an earlier run, whose ids should not be ours.
            pending: PendingTable::new(twox_hash::XxHash3_64::oneshot(
                &(epoch_ns + index).to_le_bytes(),
            ) as u32),
            gpus_ahead: Vec::new(),
            timers: Timers::default(),
            wants_flushed: false,
            random: Xoshiro256PlusPlus::seed_from_u64(settings.seed ^ index.reverse_bits()),
            inputs: Inputs::new(settings.seed),
            tests: if settings.has_tests() { tests.collect() } else { Vec::new() },
            stall_ns: nanos(settings.thresholds.stall),
            accumulator: Accumulator::new(settings.models.len()),
            time_spent: ControllerTime::default(),
            journal: Journal::new(reader),
            wanted,
            reports_completions,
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
            self.time_spent.timer_fired(self.now - due);
            self.events.push_back(Event::Timer(alarm));
        }
    }

    pub fn next_deadline(&self) -> Time {
        let at_once = if self.is_drained() || self.seat.has_news() { self.now } else { Time::MAX };
        (self.timers.next_due())
            .min(at_once)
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

    /// Those of other engines count as they were at the start.
    fn gpus_in_run(&self) -> usize {
        self.gpus.len() + self.share.1 - self.share.0.len()
    }
}
