//! Matches answers to actions, and completes each action once.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use clockwork_proto::{ActionKind, Status};

use super::{
    Engine, Event,
    pending::{Pending, Purpose, Work},
    residency::Held,
    schedule::Phase,
    worker::Connection,
};
use crate::{
    detectors::{Incident, News, Place},
    report::ActionRecord,
    stats::{Measured, Sample},
    types::{
        Answer, Answered, Completion, Ending, ModelId, Observation, Outcome, Time, lane_name,
        printable,
    },
};

const MESSAGE_CHARS: usize = 300;
/// Recording a few at a time takes fewer cache misses than one with each result.
const SAMPLES_PER_BATCH: usize = 64;
/// A cache that shrank is tried at its full size again after this long.
const SHRUNK_FOR: Duration = Duration::from_secs(60);

// A success is inlined from its frame to its event, since each call would copy the whole answer.
impl Engine {
    #[inline(always)]
    pub fn answered(
        &mut self,
        worker: u32,
        Answer { id, kind, received_ns, ending, extras }: Answer,
    ) {
        let session = &mut self.workers[worker as usize];
        if matches!(session.connection, Connection::Down | Connection::Connecting) {
            return;
        }
        session.last_heard = self.now;
        let Some(mut action) = self.pending.take(id, worker) else {
            return self.stray_result(worker, id, received_ns);
        };
        let mut tokens = None;
        if let (Some(mut extras), Purpose::Work(work)) = (extras, action.purpose) {
            tokens = extras.tokens.take();
            action.submitted = (action.submitted + extras.overhead).min(self.now);
            self.read_extras(&action, work, matches!(ending, Ending::Done(_)), *extras);
        }
        if let Some((cause, flaw)) = self.flaw(&action, kind, &ending) {
            self.incident(self.place(&action), Incident::Protocol(cause), || flaw.clone());
            return self.complete(&action, Outcome::Invalid, flaw, None);
        }
        match (ending, action.purpose) {
            (Ending::Done(seen), Purpose::Work(work)) => {
                self.work_succeeded(&action, work, seen, tokens)
            }
            (Ending::Failed(status, message), _) => {
                let message = printable(&message, MESSAGE_CHARS);
                self.complete(&action, Outcome::Failed(status), message, None)
            }
            (Ending::Shed(status, message), _) => self.shed(&action, status, &message),
            (Ending::TimedOut(what), _) => self.complete(&action, Outcome::TimedOut, what, None),
            (Ending::Abandoned, Purpose::Work(work)) => self.stream_abandoned(&action, work),
            (ending, _) => self.complete(&action, Outcome::Succeeded, String::new(), Some(ending)),
        }
    }

    /// Where requests are counted, one that is shed is a miss. Elsewhere it has only failed.
    #[cold]
    fn shed(&mut self, action: &Pending, status: Status, message: &str) {
        let (outcome, message) = (Outcome::Failed(status), printable(message, MESSAGE_CHARS));
        if !self.judge.records.is_open_loop {
            return self.complete(action, outcome, message, None);
        }
        self.reporter.counts.shed += 1;
        match action.purpose {
            Purpose::Work(work @ Work { gpu, model, .. }) => {
                self.gpus[gpu.index()].end(action.kind, model, 0, outcome, self.now);
                self.judge.tell(&News::Shed { gpu, entry: self.models[model.index()] }, self.now);
                let done = self.completion(action, work, outcome, None, message.into());
                self.deliver(action, work, done);
            }
            Purpose::Probe => {
                self.count(action, outcome, None);
                self.probe_ended(action, outcome, None);
            }
            Purpose::Handshake(_) | Purpose::LastQuiz => {
                self.complete(action, outcome, message, None)
            }
        }
    }

    /// How an answer breaks the protocol, if it does.
    #[inline(always)]
    fn flaw(
        &self,
        action: &Pending,
        kind: Option<ActionKind>,
        ending: &Ending,
    ) -> Option<(&'static str, String)> {
        if kind != Some(action.kind) {
            let flaw = format!("a {} got another kind of action's result", action.kind.name());
            return Some(("wrong-type", flaw));
        }
        let (seen, work) = match (ending, &action.purpose) {
            (Ending::Done(seen), Purpose::Work(work)) if action.kind == ActionKind::Infer => {
                (seen, work)
            }
            (Ending::Malformed(flaw), _) => return Some(("bad-response", flaw.clone())),
            _ => return None,
        };
        let gpu = self.gpu(work.gpu);
        let items = if work.has_input { work.batch } else { 0 };
        let expected = gpu.profile(work.model).output_bytes.saturating_mul(items.into());
        let got = seen.output.len();
        if got as u64 != expected && gpu.worker.capabilities.has_profile {
            return Some((
                "wrong-size",
                format!("an Infer's output has {got} bytes instead of {expected}"),
            ));
        }
        let other = seen.gpu.filter(|&number| number != gpu.number())?;
        Some(("wrong-gpu", format!("an Infer's result says that it ran on GPU {other}")))
    }

    pub(super) fn place(&self, action: &Pending) -> Place {
        let gpu = match action.purpose {
            Purpose::Work(work) => Some(self.gpus[work.gpu.index()].number),
            _ => None,
        };
        Place { worker: action.worker, gpu }
    }

    #[inline(always)]
    fn work_succeeded(
        &mut self,
        action: &Pending,
        work: Work,
        seen: Observation,
        tokens: Option<Arc<Answered>>,
    ) {
        let (Work { gpu, model, batch, .. }, kind) = (work, action.kind);
        let (state, session) = (&mut self.gpus[gpu.index()], &self.workers[action.worker as usize]);
        let profile = session.profile(model);
        let (batch, profiled_ns) = match kind {
            ActionKind::Infer => profile.padded(batch).unwrap_or((batch, 0)),
            ActionKind::LoadWeights => (0, profile.load_ns),
            _ => (0, 0),
        };
        let sample = Sample {
            gpu,
            entry: self.models[model.index()],
            kind,
            batch,
            profiled_ns,
            beside_load: state.loads > 0 || state.load_changes != work.load_changes,
            measured: Measured::new(&seen, self.now.0 - action.submitted.0),
        };
        let waiting_since = state.lanes[kind].waiting_since;
        state.end(kind, model, profile.pages, Outcome::Succeeded, self.now);
        if kind == ActionKind::Infer {
            state.pause.infers = state.pause.infers.saturating_sub((!sample.beside_load).into());
        } else if kind == ActionKind::LoadWeights && state.is_nearly_full(profile.pages) {
            self.judge.records.gpus[gpu.index()].cache_full_at = Some(self.now);
        }
        if !session.capabilities.has_lanes {
            self.served(action, sample, waiting_since, tokens.clone());
        } else if Duration::from_nanos(self.now.0 - waiting_since.0)
            >= self.settings.thresholds.stall
        {
            self.check_for_stall(action, &sample, waiting_since);
        }

        match self.schedule.phase {
            Phase::Measuring => {
                self.samples.push(sample);
                if self.samples.len() >= SAMPLES_PER_BATCH {
                    self.record_samples();
                }
            }
            Phase::WarmingUp => {
                self.judge.records.warm_up(&sample, self.now >= self.schedule.mid_warmup)
            }
            // A short trace may be over before the first of its answers is.
            _ if tokens
                .as_ref()
                .and_then(|it| it.due)
                .is_some_and(|due| self.schedule.is_measured(due)) =>
            {
                self.judge.records.measure(&sample)
            }
            _ => self.judge.records.gpus[gpu.index()].succeeded(kind),
        }
        let records = &mut self.judge.records;
        if let (Some(input), Some(verifier)) = (work.checked_input, &mut records.verifier) {
            records.has_news |=
                verifier.observe(gpu, (sample.entry, work.batch, input), &seen.output);
        }
        let device_ns = sample.measured.device_ns;
        let done = self.completion(action, work, Outcome::Succeeded, device_ns, seen.output);
        self.deliver(action, work, Completion { tokens, ..done });
    }

    /// When the worker could first have begun it: after its `earliest`, and once it was sent.
    fn due(&self, action: &Pending) -> Time {
        let capabilities = &self.workers[action.worker as usize].capabilities;
        action.expires - self.settings.limit_of(action.kind, capabilities)
    }

    /// An action may wait for all those before it, but its lane should never stand still.
    #[cold]
    fn check_for_stall(&mut self, action: &Pending, sample: &Sample, waiting_since: Time) {
        let since = self.due(action).max(waiting_since);
        let busy_ns = sample.measured.device_ns.unwrap_or(sample.profiled_ns);
        let (waited, is_known) =
            (self.now - since, busy_ns > 0 || action.kind == ActionKind::EvictWeights);
        let stalled = waited.saturating_sub(Duration::from_nanos(busy_ns));
        if is_known
            && stalled >= self.settings.thresholds.stall
            && self.schedule.can_blame(since, self.now)
        {
            let lane = lane_name(action.kind);
            let sample =
                || format!("it completed no {lane} for {waited:.1?} while one was waiting");
            self.incident(self.place(action), Incident::Stall, sample);
        }
    }

    /// Must come before anything reads the statistics or closes a period.
    pub(super) fn record_samples(&mut self) {
        self.samples.iter().for_each(|sample| self.recorder.success(sample));
        self.samples.drain(..).for_each(|sample| self.judge.records.measure(&sample));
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
            Purpose::LastQuiz => {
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
            self.judge.tell(&News::LoadEnded { gpu, entry: self.models[model.index()] }, self.now);
        }
        let is_expected =
            work.may_be_late && matches!(outcome, Outcome::Failed(status) if status.is_too_late());
        if !is_expected {
            let is_leak = outcome == Outcome::Failed(Status::CACHE_FULL)
                && self.cache_shrank(action, work, pages);
            if !is_leak {
                self.report_failure(action, outcome, &message);
            }
            if self.schedule.phase == Phase::Measuring {
                self.recorder.error(gpu, self.models[model.index()], kind);
                self.recorder.unanswered(kind, outcome);
            }
            if self.schedule.phase != Phase::WarmingUp && !is_leak {
                // Successes that came before it must not be taken to have come after.
                self.record_samples();
                self.judge.records.failed(gpu, kind, self.due(action), self.now);
            }
        }
        let done = self.completion(action, work, outcome, None, message.into());
        self.deliver(action, work, done);
    }

    fn report_failure(&mut self, action: &Pending, outcome: Outcome, message: &str) {
        let (place, name) = (self.place(action), action.kind.name());
        match outcome {
            Outcome::Failed(status) => {
                self.incident(place, Incident::Error(status), || message.into())
            }
            // Only a link's word on a load or an unload that never ended comes with a message.
            Outcome::TimedOut if !message.is_empty() => {
                self.incident(place, Incident::Stall, || message.into())
            }
            Outcome::TimedOut => self.incident(place, Incident::Timeout, || name.into()),
            // A run that was cut short has a finding for that, and a connection that ended for its end.
            Outcome::Lost if self.schedule.is_over() && self.judge.records.cut_short.is_none() => {
                self.incident(place, Incident::Unfinished, || name.into())
            }
            _ => {}
        }
    }

    /// After "cache full": if the records say that there was room, believes the worker and says so.
    /// Returns whether that finding stands in for the error.
    fn cache_shrank(&mut self, action: &Pending, work: Work, needed: u32) -> bool {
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
        self.judge.records.cache_shrank(self.place(action), held as u32, total, self.now);
        // With room for nothing the GPU is out of work, which is more than a warning.
        held > 0
    }

    #[inline(always)]
    pub(super) fn completion(
        &self,
        action: &Pending,
        work: Work,
        outcome: Outcome,
        device_ns: Option<u64>,
        payload: Bytes,
    ) -> Completion {
        let Work { gpu, model, batch, tag, .. } = work;
        let Pending { kind, submitted, .. } = *action;
        Completion {
            gpu,
            model,
            kind,
            batch,
            tag,
            outcome,
            submitted,
            completed: self.now,
            device_ns,
            payload,
            tokens: None,
            was_abandoned: false,
        }
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, action: &Pending, work: Work, done: Completion) {
        self.count(action, done.outcome, done.device_ns);
        self.events.push_back(Event::Completed(done, work.sink));
        if let (Phase::Measuring, Some(Event::Completed(done, _))) =
            (self.schedule.phase, self.events.back())
        {
            self.judge.observe(done);
        }
    }

    #[inline]
    fn count(&mut self, action: &Pending, outcome: Outcome, device_ns: Option<u64>) {
        self.reporter.count(outcome);
        if self.reporter.wanted.actions {
            self.log(action, outcome, device_ns);
        }
    }

    #[inline(never)]
    fn log(&mut self, action: &Pending, outcome: Outcome, device_ns: Option<u64>) {
        let work = match action.purpose {
            Purpose::Work(work) => Some(work),
            _ => None,
        };
        self.reporter.log(ActionRecord {
            id: action.id as u32,
            kind: action.kind,
            worker: action.worker as usize,
            gpu: self.place(action).gpu,
            model: work.map(|work| work.model),
            batch: work.filter(|_| action.kind == ActionKind::Infer).map(|work| work.batch),
            submitted: action.submitted,
            completed: self.now,
            outcome,
            device_ns,
        });
    }
}
