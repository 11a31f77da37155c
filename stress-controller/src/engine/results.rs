//! Matches results to actions, and completes each action once.

use std::time::Duration;

use bytes::Bytes;
use clockwork_proto::{ActionKind, Reply, Status};

use super::{
    Engine, Event,
    books::Held,
    connection::Link,
    lifecycle::Phase,
    pending::{Pending, Purpose, Work},
};
use crate::{
    Completion, ModelId, Outcome, Time,
    findings::{Cause, Place},
    observer::Report,
    print::printable,
    report::ActionRecord,
    stats::{Measured, Sample},
};

const MESSAGE_CHARS: usize = 300;
/// Recording a few at a time takes fewer cache misses than one with each result.
const SAMPLES_PER_BATCH: usize = 64;
const RECORDS_PER_REPORT: usize = 4096;
/// A cache that shrank is tried at its full size again after this long.
const SHRUNK_FOR: Duration = Duration::from_secs(60);

impl Engine {
    #[inline]
    pub fn result(&mut self, worker: u32, reply: Reply) {
        let books = &mut self.workers[worker as usize];
        if matches!(books.link, Link::Down | Link::Connecting) {
            return;
        }
        books.last_heard = self.now;
        let Some(action) = self.pending.take(reply.id(), worker) else {
            return self.stray_result(worker, &reply);
        };

        let (outcome, message) = match (self.flaw(&action, &reply), &reply) {
            (Some((cause, flaw)), _) => {
                self.judge.incident(self.place(&action), Cause::Protocol(cause), self.now, || {
                    flaw.clone()
                });
                (Outcome::Invalid, flaw)
            }
            (None, Reply::Error(error)) => {
                (Outcome::Failed(error.status), printable(&error.message, MESSAGE_CHARS))
            }
            (None, _) => (Outcome::Succeeded, String::new()),
        };
        match action.purpose {
            Purpose::Work(work) if outcome == Outcome::Succeeded => {
                self.work_succeeded(&action, work, reply)
            }
            _ => self.complete(&action, outcome, message, Some(reply)),
        }
    }

    /// How a result breaks the protocol, if it does.
    #[inline]
    fn flaw(&self, action: &Pending, reply: &Reply) -> Option<(&'static str, String)> {
        if !reply.answers(action.kind) {
            return Some((
                "wrong-type",
                format!("a {} got another kind of action's result", action.kind.name()),
            ));
        }
        let (Reply::Infer(result), Purpose::Work(work)) = (reply, &action.purpose) else {
            return None;
        };
        let gpu = self.gpu(work.gpu);
        let items = if work.has_input { work.batch } else { 0 };
        let (expected, got) = (
            gpu.profile(work.model).output_bytes.saturating_mul(items.into()),
            result.output.len(),
        );
        // A server's outputs have no fixed size.
        if got as u64 != expected && !gpu.is_server() {
            Some(("wrong-size", format!("an Infer's output has {got} bytes instead of {expected}")))
        } else if result.gpu_id != gpu.number() {
            Some((
                "wrong-gpu",
                format!("an Infer's result says that it ran on GPU {}", result.gpu_id),
            ))
        } else {
            None
        }
    }

    pub(super) fn place(&self, action: &Pending) -> Place {
        let gpu = match action.purpose {
            Purpose::Work(work) => Some(self.gpus[work.gpu.index()].number),
            _ => None,
        };
        Place { worker: action.worker, gpu }
    }

    #[inline]
    fn work_succeeded(&mut self, action: &Pending, work: Work, reply: Reply) {
        let Work { gpu, model, batch, .. } = work;
        let books = &mut self.gpus[gpu.index()];
        let profile = self.workers[action.worker as usize].profile(model);
        let (batch, profiled_ns) = match action.kind {
            ActionKind::Infer => profile.padded(batch).unwrap_or((batch, 0)),
            ActionKind::LoadWeights => (0, profile.load_ns),
            _ => (0, 0),
        };
        let sample = Sample {
            gpu,
            entry: self.models[model.index()],
            kind: action.kind,
            batch,
            profiled_ns,
            beside_load: books.loads > 0 || books.load_changes != work.load_changes,
            measured: Measured::from_reply(&reply, self.now.0 - action.submitted.0),
        };
        books.end(action.kind, model, profile.pages, Outcome::Succeeded);
        let last_ended = books.last_ended[usize::from(action.kind == ActionKind::Infer)];
        if let Some(device_ns) = sample.measured.device_ns
            && Duration::from_nanos(sample.measured.e2e_ns.saturating_sub(device_ns))
                >= self.settings.thresholds.stall
        {
            self.check_for_stall(
                action,
                (action.expires - self.settings.timeout_of(action.kind)).max(last_ended),
                device_ns,
            );
        }

        match self.phase {
            Phase::Measuring => {
                self.samples.push(sample);
                if self.samples.len() >= SAMPLES_PER_BATCH {
                    self.record_samples();
                }
            }
            Phase::WarmingUp => self.judge.warm_up(&sample, self.now >= self.schedule.mid_warmup),
            _ => self.judge.progress(gpu, action.kind, true),
        }
        let payload = match reply {
            Reply::Infer(result) => result.output,
            _ => Bytes::new(),
        };
        if let (Some(input), Some(verifier)) = (work.checked_input, &mut self.judge.verifier)
            && verifier.observe(gpu, (sample.entry, work.batch, input), &payload)
        {
            self.judge.has_news = true;
        }
        self.deliver(action, work, Outcome::Succeeded, sample.measured.device_ns, payload);
    }

    /// An action may wait for all those before it, but its lane should never stand still.
    /// `since` is when the lane was last free for it.
    #[cold]
    fn check_for_stall(&mut self, action: &Pending, since: Time, device_ns: u64) {
        let stalled = (self.now - since).saturating_sub(Duration::from_nanos(device_ns));
        let is_measured =
            self.now > self.schedule.measured_from && since < self.schedule.measured_until;
        if stalled >= self.settings.thresholds.stall
            && is_measured
            && since >= self.stood_still_until
        {
            let lane = if action.kind == ActionKind::Infer { "Infer" } else { "load" };
            let sample = || {
                format!("it completed no {lane} for {:.1?} while one was waiting", self.now - since)
            };
            self.judge.incident(self.place(action), Cause::Stall, self.now, sample);
        }
    }

    /// Must come before anything reads the statistics or closes a period.
    pub(super) fn record_samples(&mut self) {
        self.samples.iter().for_each(|sample| self.recorder.success(sample));
        self.samples.drain(..).for_each(|sample| self.judge.measure(&sample));
    }

    /// Every ending but the success of a policy's action.
    pub(super) fn complete(
        &mut self,
        action: &Pending,
        outcome: Outcome,
        message: String,
        reply: Option<Reply>,
    ) {
        match action.purpose {
            Purpose::Work(work) => self.work_failed(action, work, outcome, message),
            Purpose::Handshake(entry) => {
                self.count(action, outcome, None);
                self.handshake_step(action, entry, outcome, &message, reply);
            }
            Purpose::Probe => {
                self.count(action, outcome, None);
                self.report_failure(action, outcome, &message);
                self.probe_ended(action, outcome, reply);
            }
        }
    }

    fn work_failed(&mut self, action: &Pending, work: Work, outcome: Outcome, message: String) {
        let Work { gpu, model, .. } = work;
        let pages = self.gpu(gpu).profile(model).pages;
        if self.gpus[gpu.index()].end(action.kind, model, pages, outcome)
            && outcome != Outcome::Lost
        {
            self.doubt(gpu, model, action.kind == ActionKind::Infer);
        }
        let is_expected =
            work.may_be_late && matches!(outcome, Outcome::Failed(status) if status.is_too_late());
        if !is_expected {
            let is_leak = outcome == Outcome::Failed(Status::CACHE_FULL)
                && self.cache_shrank(action, work, pages);
            if !is_leak {
                self.report_failure(action, outcome, &message);
            }
            if self.phase == Phase::Measuring {
                self.recorder.error(gpu, self.models[model.index()], action.kind);
            }
            if self.phase != Phase::WarmingUp {
                self.judge.progress(gpu, action.kind, false);
            }
        }
        self.deliver(action, work, outcome, None, message.into());
    }

    fn report_failure(&mut self, action: &Pending, outcome: Outcome, message: &str) {
        let (place, name) = (self.place(action), action.kind.name());
        match outcome {
            Outcome::Failed(status) => {
                self.judge.incident(place, Cause::Error(status), self.now, || message.to_owned())
            }
            Outcome::TimedOut => {
                self.judge.incident(place, Cause::Timeout, self.now, || name.to_owned())
            }
            _ => {}
        }
    }

    /// After "cache full": if the books say that there was room, believes the worker and says so.
    /// Returns whether that finding stands in for the error.
    fn cache_shrank(&mut self, action: &Pending, work: Work, needed: u32) -> bool {
        let view = self.gpu(work.gpu);
        let (mut held, mut arriving) = (0, u64::from(needed));
        for (slot, model) in view.books.slots.iter().zip((0..).map(ModelId)) {
            match slot.held {
                Held::No => {
                    arriving += u64::from(view.profile(model).pages) * u64::from(slot.moves > 0)
                }
                _ => held += u64::from(view.profile(model).pages),
            }
        }
        let total = view.books.total_pages;
        if total == 0 || held + arriving > u64::from(total) {
            return false;
        }
        let books = &mut self.gpus[work.gpu.index()];
        books.usable_pages = books.usable_pages.min(held as u32);
        books.shrunk_until = self.now + SHRUNK_FOR;
        self.judge.cache_shrank(self.place(action), held as u32, total, self.now);
        // With room for nothing the GPU is out of work, which is more than a warning.
        held > 0
    }

    #[inline]
    fn deliver(
        &mut self,
        action: &Pending,
        work: Work,
        outcome: Outcome,
        device_ns: Option<u64>,
        payload: Bytes,
    ) {
        self.count(action, outcome, device_ns);
        let Work { gpu, model, batch, tag, sink, .. } = work;
        let Pending { kind, submitted, .. } = *action;
        self.gpus[gpu.index()].last_ended[usize::from(kind == ActionKind::Infer)] = self.now;
        let done = Completion {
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
        };
        self.events.push_back(Event::Completed(done, sink));
    }

    #[inline]
    fn count(&mut self, action: &Pending, outcome: Outcome, device_ns: Option<u64>) {
        *match outcome {
            Outcome::Succeeded => &mut self.counts.succeeded,
            Outcome::Failed(_) | Outcome::Invalid => &mut self.counts.failed,
            Outcome::TimedOut => &mut self.counts.timed_out,
            Outcome::Lost => &mut self.counts.lost,
        } += 1;
        if self.wanted.actions {
            self.log(action, outcome, device_ns);
        }
    }

    fn log(&mut self, action: &Pending, outcome: Outcome, device_ns: Option<u64>) {
        let work = match action.purpose {
            Purpose::Work(work) => Some(work),
            _ => None,
        };
        self.action_log.push(ActionRecord {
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
        if self.action_log.len() >= RECORDS_PER_REPORT {
            self.flush_action_log();
        }
    }

    pub(super) fn flush_action_log(&mut self) {
        if !self.action_log.is_empty() {
            self.reports.push(Report::Actions(std::mem::take(&mut self.action_log)));
        }
    }
}
