//! The engine: the records, and every decision that is not the policy's. It does no I/O, reads no
//! clock and knows no protocol.
//!
//! A driver sets the time, feeds it answers and link events, and calls [`Engine::tick`] by
//! [`Engine::next_deadline`]. It takes away what is in [`Outgoing`].
//! A run has one engine for each thread, each with its own workers and its own policy.

mod collective;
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
    coordinator::{Coordinator, Membership},
    journal::Reader,
    look_ahead::LOOK_AHEAD,
    session::{Closure, Hooked, Mail, Session},
};
use self::{
    inputs::Inputs,
    journal::Journal,
    pending::PendingTable,
    residency::GpuState,
    schedule::Schedule,
    timers::{Alarm, Timers},
    worker::Workers,
};
use crate::{
    report::observer::Wanted,
    settings::{Settings, Test},
    types::{Capabilities, Completion, GpuId, LinkCommand, ModelId, Order, Time, nanos},
};

/// Who is told of a policy's action's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sink {
    Policy,
    Callback(u32),
}

/// What the policy is to be told.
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
    /// A user's detector is told of each action.
    pub reports_completions: bool,
    /// [`Time::ZERO`] in Unix time.
    pub epoch_ns: u64,
}

/// Each part owns its state. The files of this folder are the steps that touch several of them.
pub(crate) struct Engine {
    pub settings: Arc<Settings>,
    pub now: Time,
    pub epoch_ns: u64,
    pub schedule: Schedule,
    pub membership: Membership,
    pub workload: Workload,
    workers: Workers,
    pub gpus: Vec<GpuState>,
    pending: PendingTable,
    timers: Timers,
    pub journal: Journal,
    pub out: Outgoing,
}

/// What the settings come to for each action.
pub(crate) struct Workload {
    /// For each [`ModelId`], the index of its entry in `settings.models`.
    pub models: Arc<[u32]>,
    /// For each of those entries, whether it is a burn-in test; empty if none is.
    tests: Vec<bool>,
    stall_ns: u64,
    inputs: Inputs,
    random: Xoshiro256PlusPlus,
}

/// What waits for the driver to take it away.
#[derive(Default)]
pub(crate) struct Outgoing {
    /// Each with its worker's index.
    pub orders: Vec<(u32, Order)>,
    pub link_commands: Vec<(u32, LinkCommand)>,
    pub events: VecDeque<Event>,
    pub wants_flushed: bool,
    /// For the health check: the output of each order that has ended, or why there is none.
    pub collective_replies: Vec<(GpuId, Result<bytes::Bytes, String>)>,
}

impl Outgoing {
    /// Nothing waits to be written.
    pub fn flushed(&mut self) {
        if std::mem::take(&mut self.wants_flushed) {
            self.events.push_back(Event::Flushed);
        }
    }
}

impl Engine {
    /// An engine for that range of the run's workers.
    pub fn new(
        setup: &Setup,
        workers: Range<usize>,
        membership: Membership,
        reader: Reader,
    ) -> Self {
        let (settings, index) = (setup.settings.clone(), membership.index as u64);
        let tests = settings.models.iter().map(|model| Test::of_model(&model.path).is_some());
        let workload = Workload {
            models: settings.entries_of_copies().into(),
            tests: if settings.has_tests() { tests.collect() } else { Vec::new() },
            stall_ns: nanos(settings.thresholds.stall),
            inputs: Inputs::new(settings.seed),
            random: Xoshiro256PlusPlus::seed_from_u64(settings.seed ^ index.reverse_bits()),
        };
        // A worker may still owe results to an earlier run, whose ids should not be ours.
        let first_id = twox_hash::XxHash3_64::oneshot(&(setup.epoch_ns + index).to_le_bytes());
        Self {
            now: Time::ZERO,
            epoch_ns: setup.epoch_ns,
            schedule: Schedule::unstarted(),
            membership,
            workers: Workers::new(&setup.workers, workers, &workload.models, setup.capabilities),
            workload,
            gpus: Vec::new(),
            pending: PendingTable::new(first_id as u32),
            timers: Timers::default(),
            journal: Journal::new(reader, setup),
            out: Outgoing::default(),
            settings,
        }
    }

    /// Fires timers, timeouts and reconnects. Results that have arrived should be fed first, so
    /// that a stalled controller does not blame the workers.
    pub fn tick(&mut self) {
        if self.now >= self.pending.next_expiry {
            self.expire_actions();
        }
        if self.now >= self.workers.next_deadline {
            self.tend_workers();
        }
        while let Some((due, alarm)) = self.timers.pop_due(self.now) {
            self.journal.time_spent.timer_fired(self.now - due);
            self.out.events.push_back(Event::Timer(alarm));
        }
    }

    pub fn next_deadline(&self) -> Time {
        let at_once =
            if self.is_drained() || self.membership.has_changes() { self.now } else { Time::MAX };
        (self.timers.next_due())
            .min(at_once)
            .min(self.pending.next_expiry)
            .min(self.workers.next_deadline)
            .min(self.schedule.next_boundary)
    }

    #[inline]
    pub fn gpu(&self, gpu: GpuId) -> Gpu<'_> {
        let state = &self.gpus[gpu.index()];
        Gpu { state, worker: &self.workers[state.worker as usize] }
    }
}
