//! The engine: the books and every decision that is not the policy's. It does no I/O and reads no
//! clock.
//!
//! A driver sets the time, feeds it results and link events, and calls [`Engine::tick`] by
//! [`Engine::next_deadline`]. It takes away `outbox`, `link_commands`, `events` and `reports`.

pub(crate) mod books;
mod connection;
mod handshake;
mod inputs;
mod lifecycle;
mod pending;
mod results;
#[cfg(feature = "http")]
pub(crate) mod servers;
mod state_probe;
mod submit;
mod summary;
mod timeouts;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use clockwork_proto as proto;
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

pub(crate) use self::connection::LinkFailure;
use self::{
    books::{GpuBooks, WorkerBooks},
    inputs::Inputs,
    lifecycle::{Phase, Schedule},
    pending::PendingTable,
    timeouts::Overdue,
};
use crate::{
    Completion, Gpu, GpuId, MAX_OUTSTANDING, ModelId, Refused, Request, StartError, Time,
    builder::Settings,
    findings::Judge,
    observer::{Report, Wanted},
    print::printable,
    report::{ActionCounts, ActionRecord},
    stats::{Recorder, Sample},
};

const MAX_NOTES: usize = 100;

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
    Timer(u64),
    Flushed,
    Stopping,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkCommand {
    /// Answered by `link_up` or `link_down`.
    Connect,
    /// Not answered.
    Disconnect,
}

pub(crate) struct Engine {
    pub settings: Settings,
    pub now: Time,
    /// [`Time::ZERO`] on the wire's clock.
    epoch_ns: u64,
    pub schedule: Schedule,
    phase: Phase,
    /// When the controller last woke far too late. Silence before that may have been its own.
    stood_still_until: Time,
    start_error: Option<StartError>,
    /// Why the run was cut short, if it was.
    cut_short: Option<String>,

    workers: Vec<WorkerBooks>,
    pub gpus: Vec<GpuBooks>,
    /// For each [`ModelId`], the index of its entry in `settings.models`.
    pub models: std::sync::Arc<[u32]>,
    /// No worker's deadline is earlier.
    next_worker_deadline: Time,
    pending: PendingTable,
    /// No pending action's expiry needs looking at before this.
    next_expiry: Time,
    overdue: Overdue,
    /// Due time, a running count that keeps equal times in order, and the policy's token.
    timers: BinaryHeap<Reverse<(Time, u64, u64)>>,
    timers_set: u64,
    pub wants_flushed: bool,
    pub submits_while_draining: bool,
    pub random: Xoshiro256PlusPlus,
    inputs: Inputs,

    counts: ActionCounts,
    /// Successes that `recorder` and `judge` have yet to see.
    samples: Vec<Sample>,
    recorder: Recorder,
    pub judge: Judge,
    notes: Vec<String>,
    wanted: Wanted,
    action_log: Vec<ActionRecord>,

    /// Actions to send, each with its worker's index.
    pub outbox: Vec<(u32, proto::Action)>,
    pub link_commands: Vec<(u32, LinkCommand)>,
    pub events: VecDeque<Event>,
    pub reports: Vec<Report>,
}

impl Engine {
    pub fn new(
        settings: Settings,
        worker_names: Vec<String>,
        epoch_ns: u64,
        wanted: Wanted,
    ) -> Self {
        // Copies take turns, so that any stretch of ids is a fair mix of the models.
        let mut copies: Vec<_> = (0..)
            .zip(&settings.models)
            .flat_map(|(entry, model)| (0..model.copies).map(move |copy| (copy, entry)))
            .collect();
        copies.sort_unstable();
        let models: std::sync::Arc<[u32]> = copies.into_iter().map(|(_, entry)| entry).collect();
        Self {
            now: Time::ZERO,
            epoch_ns,
            schedule: Schedule::unstarted(),
            phase: Phase::Connecting,
            stood_still_until: Time::ZERO,
            start_error: None,
            cut_short: None,
            workers: worker_names
                .into_iter()
                .map(|name| WorkerBooks::new(name, models.clone(), settings.is_for_servers))
                .collect(),
            gpus: Vec::new(),
            models,
            next_worker_deadline: Time::ZERO,
            // A worker may still owe results to an earlier run, whose ids should not be ours.
            pending: PendingTable::new(
                twox_hash::XxHash3_64::oneshot(&epoch_ns.to_le_bytes()) as u32
            ),
            next_expiry: Time::MAX,
            overdue: Overdue::default(),
            timers: BinaryHeap::new(),
            timers_set: 0,
            wants_flushed: false,
            submits_while_draining: false,
            random: Xoshiro256PlusPlus::seed_from_u64(settings.seed),
            inputs: Inputs::new(settings.seed),
            counts: ActionCounts::default(),
            samples: Vec::new(),
            recorder: Recorder::new(settings.models.len(), wanted.intervals),
            judge: Judge::new(&settings),
            notes: Vec::new(),
            wanted,
            action_log: Vec::new(),
            outbox: Vec::new(),
            link_commands: Vec::new(),
            events: VecDeque::new(),
            reports: Vec::new(),
            settings,
        }
    }

    /// Fires timers, timeouts and reconnects. Results that have arrived should be fed first, so
    /// that a stalled controller does not blame the workers.
    pub fn tick(&mut self) {
        if self.now >= self.next_expiry {
            self.expire_actions();
        }
        if self.now >= self.next_worker_deadline {
            self.tend_workers();
        }
        while let Some(&Reverse((due, _, token))) =
            self.timers.peek().filter(|next| next.0.0 <= self.now)
        {
            self.timers.pop();
            self.judge.bottleneck.timer_fired(self.now - due);
            self.events.push_back(Event::Timer(token));
        }
    }

    pub fn next_deadline(&self) -> Time {
        let timer = self.timers.peek().map_or(Time::MAX, |next| next.0.0);
        let drained = if self.is_drained() { self.now } else { Time::MAX };
        timer
            .min(drained)
            .min(self.next_expiry)
            .min(self.next_worker_deadline)
            .min(self.schedule.next_boundary)
    }

    /// Nothing waits to be written.
    pub fn flushed(&mut self) {
        if std::mem::take(&mut self.wants_flushed) {
            self.events.push_back(Event::Flushed);
        }
    }

    pub fn set_timer(&mut self, at: Time, token: u64) -> Result<(), Refused> {
        if self.is_over() {
            return Err(Refused::Stopping);
        }
        if self.timers.len() >= MAX_OUTSTANDING {
            return Err(Refused::Full);
        }
        self.timers_set += 1;
        self.timers.push(Reverse((at.max(self.now), self.timers_set, token)));
        Ok(())
    }

    #[inline]
    pub fn gpu(&self, gpu: GpuId) -> Gpu<'_> {
        let books = &self.gpus[gpu.index()];
        Gpu { books, worker: &self.workers[books.worker as usize] }
    }

    /// The end itself counts, for a run that its policy ends on recording its last request.
    fn is_measured(&self, time: Time) -> bool {
        (self.schedule.measured_from..=self.schedule.measured_until).contains(&time)
    }

    pub fn announce_request(&mut self, due: Time) {
        let is_measured = self.is_measured(due);
        self.judge.bottleneck.is_open_loop = true;
        self.recorder.request_book().announce(is_measured);
    }

    pub fn record_request(&mut self, request: Request) {
        let (was_due_within, ends_within) =
            (self.is_measured(request.due), self.is_measured(self.now));
        self.judge.bottleneck.is_open_loop = true;
        self.recorder.request_book().record(request, self.now, was_due_within, ends_within);
    }

    pub fn mark_incomplete(&mut self, reason: &str) {
        self.cut_short.get_or_insert_with(|| printable(reason, 1000));
    }

    pub fn note(&mut self, text: &str) {
        let text = printable(text, 1000);
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&text) {
            self.reports.push(Report::Note(text.clone()));
            self.notes.push(text);
        }
    }

    fn wire_time(&self, time: Time) -> u64 {
        self.epoch_ns.saturating_add(time.0)
    }
}
