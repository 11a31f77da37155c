//! Matches answers to actions, and completes each action once.

use std::sync::Arc;

use clockwork_proto::ActionKind;

use super::{
    Engine, Event, Sink,
    pending::{Pending, Purpose, Work},
    schedule::Phase,
    worker::Connection,
};
use crate::{
    collector::GpuEntry,
    detectors::{Incident, RECOVERY},
    report::{ActionRecord, RequestRecord},
    stats::{Measured, Sample, Stretch},
    types::{
        Answer, Answered, Completion, Ending, GpuId, Observation, Outcome, Success, Time, printable,
    },
};

pub(super) const MESSAGE_CHARS: usize = 300;

#[inline(always)]
pub(super) fn bit_of(kind: ActionKind) -> u8 {
    1 << kind as u8
}

impl Engine {
    /// Takes a success that nothing but the policy's `completed` needs, and leaves any other
    /// alone. All of this is inlined into the link, since each call would copy the answer.
    #[inline(always)]
    pub(super) fn succeeded(&mut self, worker: u32, success: Success) -> Option<Completion> {
        let Success { id, kind, seen } = success;
        let is_plain = |work: &Work| {
            let is_its_gpu =
                seen.gpu.is_none_or(|number| number == self.gpus[work.gpu.index()].number);
            work.sink == Sink::Policy && !work.has_input && is_its_gpu
        };
        let matches = |action: &Pending| action.kind == kind && action.work().is_some_and(is_plain);
        if self.journal.wanted.actions || self.journal.reports_completions {
            return None;
        }
        let action = self.pending.take_if(id, worker, matches)?;
        let work = action.work()?;
        self.workers[worker as usize].last_heard = self.now;
        self.journal.count(Outcome::Succeeded);
        let (sample, _) = self.record_success(&action, work, &seen, None);
        Some(self.completion(&action, work, Outcome::Succeeded, sample.measured.device_ns))
    }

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
            action.purpose = Purpose::Work(Work { turn: extras.turn.unwrap_or(1), ..work });
            action.submitted = (action.submitted + extras.overhead).min(self.now);
            self.read_extras(&action, work, matches!(ending, Ending::Done(_)), *extras);
        }
        if let Some((cause, flaw)) = self.flaw(&action, kind, &ending) {
            self.incident(self.place(&action), Incident::Protocol(cause), &flaw);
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
            (Ending::StillQueued, Purpose::Work(work)) => {
                self.overloaded(&action, work, Outcome::TimedOut, "it was still queued".into())
            }
            (Ending::Abandoned, Purpose::Work(work)) => self.stream_abandoned(&action, work),
            (ending, _) => self.complete(&action, Outcome::Succeeded, String::new(), Some(ending)),
        }
    }

    /// How an answer breaks the protocol, if it does.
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
        let got = seen.output.as_ref().map_or(0, |output| output.len());
        if got as u64 != expected && !gpu.worker.capabilities.is_server() {
            return Some((
                "wrong-size",
                format!("an Infer's output has {got} bytes instead of {expected}"),
            ));
        }
        let other = seen.gpu.filter(|&number| number != gpu.number())?;
        Some(("wrong-gpu", format!("an Infer's result says that it ran on GPU {other}")))
    }

    fn work_succeeded(
        &mut self,
        action: &Pending,
        work: Work,
        seen: Observation,
        tokens: Option<Arc<Answered>>,
    ) {
        let due = tokens.as_ref().and_then(|answer| answer.due);
        let (sample, waiting_since) = self.record_success(action, &work, &seen, due);
        if self.workers[action.worker as usize].capabilities.is_server() {
            self.served(action, sample, waiting_since, tokens.clone());
        }
        if let Some((input, output)) = work.checked_input.zip(seen.output.clone()) {
            let question = (sample.entry, work.batch, input);
            self.write_of(work.gpu, GpuEntry::Output { question, output });
        }
        let done = self.completion(action, &work, Outcome::Succeeded, sample.measured.device_ns);
        self.deliver(action, work, Completion { payload: seen.output, tokens, ..done });
    }

    /// Also returns since when its lane had been waiting. `due` is when its request was, if known.
    #[inline(always)]
    fn record_success(
        &mut self,
        action: &Pending,
        &Work { gpu, model, batch, load_changes, .. }: &Work,
        seen: &Observation,
        due: Option<Time>,
    ) -> (Sample, Time) {
        let (kind, now, entry) = (action.kind, self.now, self.workload.models[model.index()]);
        let (state, session) = (&mut self.gpus[gpu.index()], &self.workers[action.worker as usize]);
        let profile = &session.profiles[entry as usize];
        let (batch, profiled_ns) = match kind {
            ActionKind::Infer => profile.padded(batch).unwrap_or((batch, 0)),
            ActionKind::LoadWeights => (0, profile.load_ns),
            _ => (0, 0),
        };
        let beside_load = state.loads > 0 || state.load_changes != load_changes;
        let measured = Measured::new(seen, now.0 - action.submitted.0);
        let sample = Sample { gpu, entry, kind, batch, profiled_ns, beside_load, measured };
        let waiting_since = state.lanes[kind].waiting_since;
        state.end(kind, model, profile.pages, Outcome::Succeeded, now);
        if kind == ActionKind::Infer && !beside_load {
            state.pause.infers = state.pause.infers.saturating_sub(1);
        } else if kind == ActionKind::LoadWeights && state.is_nearly_full(profile.pages) {
            state.cache_full_at = Some(now);
        }
        let was_failing = state.failing & bit_of(kind) != 0;
        if now.0 - waiting_since.0 >= self.workload.stall_ns && !session.capabilities.is_server() {
            let busy_ns = measured.device_ns.unwrap_or(profiled_ns);
            self.check_for_stall(*action, busy_ns, waiting_since);
        }
        if was_failing {
            self.recovered(gpu, kind);
        }
        let mut stretch = match self.schedule.phase {
            Phase::Measuring => Some(Stretch::Measured),
            Phase::WarmingUp if now < self.schedule.mid_warmup => Some(Stretch::EarlyWarmUp),
            Phase::WarmingUp => Some(Stretch::LateWarmUp),
            // A short trace may be over before the first of its answers is.
            _ => due.filter(|&due| self.schedule.is_measured(due)).map(|_| Stretch::Overrun),
        };
        if !self.workload.tests.is_empty() && stretch.is_some() && self.is_burning(sample) {
            stretch = (stretch == Some(Stretch::Measured)).then_some(Stretch::Burning);
        }
        if let Some(stretch) = stretch {
            self.journal.accumulator.success(&sample, stretch);
        }
        (sample, waiting_since)
    }

    /// Whether the sample is a test's, or close enough behind one to have been slowed by it.
    #[cold]
    fn is_burning(&mut self, sample: Sample) -> bool {
        let is_test = self.workload.tests[sample.entry as usize];
        if is_test && sample.kind == ActionKind::Infer {
            self.gpus[sample.gpu.index()].recovered_at = self.now + RECOVERY;
            let is_measured = self.schedule.phase == Phase::Measuring;
            self.write_of(sample.gpu, GpuEntry::Burned { sample, is_measured });
        }
        is_test || self.now < self.gpus[sample.gpu.index()].recovered_at
    }

    #[cold]
    fn recovered(&mut self, gpu: GpuId, kind: ActionKind) {
        self.gpus[gpu.index()].failing &= !bit_of(kind);
        self.write_of(gpu, GpuEntry::Recovered(kind));
    }

    #[inline(always)]
    pub(super) fn completion(
        &self,
        &Pending { kind, submitted, .. }: &Pending,
        &Work { gpu, model, batch, tag, .. }: &Work,
        outcome: Outcome,
        device_ns: Option<u64>,
    ) -> Completion {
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
            payload: None,
            tokens: None,
            was_abandoned: false,
        }
    }

    pub(super) fn deliver(&mut self, action: &Pending, work: Work, done: Completion) {
        self.count(action, done.outcome, Some(&done));
        if self.journal.reports_completions && self.schedule.phase == Phase::Measuring {
            self.write_of(work.gpu, GpuEntry::Completed(done.clone()));
        }
        self.out.events.push_back(Event::Completed(done, work.sink));
    }

    pub(super) fn count(&mut self, action: &Pending, outcome: Outcome, done: Option<&Completion>) {
        self.journal.count(outcome);
        if !self.journal.wanted.actions {
            return;
        }
        let (work, place) = (action.work(), self.place(action));
        let is_request = self.journal.wanted.requests && action.kind == ActionKind::Infer;
        let request = work.zip(done).filter(|_| is_request).map(|(work, done)| {
            let due = done.tokens.as_ref().and_then(|answer| answer.due);
            let unanswered = (!done.is_ok()).then_some(action.submitted);
            let is_measured = self.schedule.is_measured(due.or(unanswered).unwrap_or(self.now));
            Box::new(RequestRecord::new(done, work.turn, is_measured))
        });
        self.journal.log(ActionRecord {
            id: action.id as u32,
            kind: action.kind,
            worker: place.worker as usize,
            gpu: place.gpu,
            model: work.map(|work| work.model),
            batch: work.filter(|_| action.kind == ActionKind::Infer).map(|work| work.batch),
            submitted: action.submitted,
            completed: self.now,
            outcome,
            device_ns: done.and_then(|done| done.device_ns),
            request,
        });
    }
}
