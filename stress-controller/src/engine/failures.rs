//! Every ending but the success of a policy's action, and what each says of the worker.

use std::time::Duration;

use clockwork_proto::{ActionKind, Status};

use super::{
    Engine,
    pending::{Pending, Purpose, Work},
    residency::Held,
    results::{MESSAGE_CHARS, bit_of},
    schedule::Phase,
};
use crate::{
    collector::GpuEntry,
    detectors::Incident,
    types::{Completion, Ending, ModelId, Outcome, Time, lane_name, printable},
};

/// A cache that shrank is tried at its full size again after this long.
const SHRUNK_FOR: Duration = Duration::from_secs(60);

impl Engine {
    /// In an open loop, a request that is shed is a miss. Elsewhere it has only failed.
    #[cold]
    pub(super) fn shed(&mut self, action: &Pending, status: Status, message: &str) {
        let (outcome, message) = (Outcome::Failed(status), printable(message, MESSAGE_CHARS));
        if self.journal.accumulator.requests.as_ref().is_none_or(|it| it.is_closed_loop) {
            return self.complete(action, outcome, message, None);
        }
        self.journal.totals.counts.shed += 1;
        match action.purpose {
            Purpose::Work(work) => self.overloaded(action, work, outcome, message),
            Purpose::Probe => {
                self.count(action, outcome, None);
                self.probe_ended(action, outcome, None);
            }
            Purpose::Handshake(_) | Purpose::LastProbe | Purpose::Collective(_) => {
                self.complete(action, outcome, message, None)
            }
        }
    }

    /// It was not served for want of room, which is no fault of the worker.
    pub(super) fn overloaded(
        &mut self,
        action: &Pending,
        work: Work,
        outcome: Outcome,
        message: String,
    ) {
        let Work { gpu, model, .. } = work;
        self.gpus[gpu.index()].end(action.kind, model, 0, outcome, self.now);
        self.write_of(gpu, GpuEntry::Shed { entry: self.workload.models[model.index()] });
        self.deliver_failure(action, work, outcome, message);
    }

    /// When the worker could first have begun it: after its `earliest`, and once it was sent.
    fn due(&self, action: &Pending) -> Time {
        let capabilities = &self.workers[action.worker as usize].capabilities;
        action.expires - self.settings.limit_of(action.kind, capabilities)
    }

    /// An action may wait for all those before it, but its lane should never stand still.
    #[cold]
    pub(super) fn check_for_stall(&mut self, action: Pending, busy_ns: u64, waiting_since: Time) {
        let since = self.due(&action).max(waiting_since);
        let (waited, is_known) =
            (self.now - since, busy_ns > 0 || action.kind == ActionKind::EvictWeights);
        let stalled = waited.saturating_sub(Duration::from_nanos(busy_ns));
        if is_known
            && stalled >= self.settings.thresholds.stall
            && self.schedule.can_blame(since, self.now)
        {
            let lane = lane_name(action.kind);
            let sample = format!("it completed no {lane} for {waited:.1?} while one was waiting");
            self.incident(self.place(&action), Incident::Stall, sample);
        }
    }

    /// Every ending but the success of a policy's action.
    #[cold]
    pub(super) fn complete(
        &mut self,
        action: &Pending,
        outcome: Outcome,
        message: String,
        ending: Option<Ending>,
    ) {
        if outcome != Outcome::Succeeded {
            let (span, gpu) = (&self.workers[action.worker as usize].span, self.place(action).gpu);
            let (id, name) = (action.id, action.kind.name());
            match outcome {
                Outcome::TimedOut => tracing::debug!(parent: span, gpu, id, "{name} timed out"),
                Outcome::Lost => tracing::debug!(parent: span, gpu, id, "{name} was lost"),
                _ => tracing::debug!(parent: span, gpu, id, "{name} failed: {message}"),
            }
        }
        match action.purpose {
            Purpose::Work(work) => self.work_failed(action, work, outcome, message),
            Purpose::Handshake(entry) => {
                self.count(action, outcome, None);
                self.handshake_step(action, entry, outcome, &message, ending);
            }
            Purpose::Probe => {
                self.count(action, outcome, None);
                self.report_failure(action, outcome, &message);
                self.probe_ended(action, outcome, ending);
            }
            Purpose::Collective(gpu) => {
                self.count(action, outcome, None);
                self.collective_ended(gpu, outcome, message, ending);
            }
            Purpose::LastProbe => {
                self.count(action, outcome, None);
                self.report_failure(action, outcome, &message);
            }
        }
    }

    fn work_failed(&mut self, action: &Pending, work: Work, outcome: Outcome, message: String) {
        let (Work { gpu, model, .. }, kind) = (work, action.kind);
        let pages = self.gpu(gpu).profile(model).pages;
        if self.gpus[gpu.index()].end(kind, model, pages, outcome, self.now)
            && outcome != Outcome::Lost
        {
            self.mark_unknown(gpu, model, kind == ActionKind::Infer);
        }
        if kind == ActionKind::LoadWeights {
            self.write_of(gpu, GpuEntry::LoadEnded { entry: self.workload.models[model.index()] });
        }
        let is_expected =
            work.may_be_late && matches!(outcome, Outcome::Failed(status) if status.is_too_late());
        if !is_expected {
            let is_leak =
                outcome == Outcome::Failed(Status::CACHE_FULL) && self.cache_shrank(work, pages);
            if !is_leak {
                self.report_failure(action, outcome, &message);
            }
            if self.schedule.phase == Phase::Measuring {
                let entry = self.workload.models[model.index()];
                self.write_of(gpu, GpuEntry::Error { entry, kind, outcome });
            }
            if self.schedule.phase != Phase::WarmingUp && !is_leak {
                self.gpus[gpu.index()].failing |= bit_of(kind);
                self.write_of(gpu, GpuEntry::Failed { kind, since: self.due(action) });
            }
        }
        self.deliver_failure(action, work, outcome, message);
    }

    fn deliver_failure(&mut self, action: &Pending, work: Work, outcome: Outcome, message: String) {
        let done = self.completion(action, &work, outcome, None);
        self.deliver(action, work, Completion { payload: Some(message.into()), ..done });
    }

    fn report_failure(&mut self, action: &Pending, outcome: Outcome, message: &str) {
        let (place, name) = (self.place(action), action.kind.name());
        match outcome {
            Outcome::Failed(status) => self.incident(place, Incident::Error(status), message),
            // Only a link's word on a load or an unload that never ended comes with a message.
            Outcome::TimedOut if !message.is_empty() => {
                self.incident(place, Incident::Stall, message)
            }
            Outcome::TimedOut => self.incident(place, Incident::Timeout, name),
            // A run that was cut short has a finding for that, and a connection that ended for its end.
            Outcome::Lost if self.schedule.is_over() && !self.schedule.is_cut_short => {
                self.incident(place, Incident::Unfinished, name)
            }
            _ => {}
        }
    }

    /// After "cache full": if the records say that there was room, believes the worker and says so.
    /// Returns whether that finding stands in for the error.
    fn cache_shrank(&mut self, work: Work, needed: u32) -> bool {
        let view = self.gpu(work.gpu);
        let (mut held, mut arriving) = (0, u64::from(needed));
        for (slot, model) in view.state.slots.iter().zip((0..).map(ModelId)) {
            match slot.held {
                Held::No => {
                    arriving += u64::from(view.profile(model).pages) * u64::from(slot.moves > 0)
                }
                _ => held += u64::from(view.profile(model).pages),
            }
        }
        let total = view.state.total_pages;
        if total == 0 || held + arriving > u64::from(total) {
            return false;
        }
        let state = &mut self.gpus[work.gpu.index()];
        state.usable_pages = state.usable_pages.min(held as u32);
        state.shrunk_until = self.now + SHRUNK_FOR;
        self.write_of(work.gpu, GpuEntry::CacheShrank { held: held as u32, total });
        // With room for nothing the GPU is out of work, which is more than a warning.
        held > 0
    }
}
