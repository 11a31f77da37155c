//! What inference servers tell the engine beyond the Clockwork protocol's results.

use std::time::Duration;

use clockwork_proto::{Action, ActionKind, ErrorResult, Reply, Status};

use super::{
    Engine,
    connection::Link,
    lifecycle::Phase,
    pending::{Pending, Purpose, Work},
};
use crate::{
    GpuId, ModelId, Outcome, Residency,
    findings::{
        Cause, Place,
        servers::{Readings, Unload},
    },
    stats::Counted,
};

/// How one action on a server ended.
pub(crate) struct Answer {
    pub id: i32,
    /// An error says how the response breaks the protocol.
    pub reply: Result<Reply, String>,
    /// Time that went on the link's own measuring, and is not the server's.
    pub overhead: Duration,
    /// When verifying: which of the model's requests it was, and its output's hash and floats.
    pub digest: Option<(u8, (u64, Vec<f32>))>,
    /// For an unload: the last of the model's counters, and memory before and after.
    pub counted: Option<Counted>,
    pub memory: Option<Result<[Readings; 2], String>>,
}

impl Answer {
    pub fn new(id: i32) -> Self {
        let (reply, overhead) = (Err(String::new()), Duration::ZERO);
        Self { id, reply, overhead, digest: None, counted: None, memory: None }
    }

    pub fn error(action: &Action, status: Status, message: String) -> Self {
        let (action_id, action_type) = (action.id(), action.kind().action_type());
        let error = ErrorResult { action_id, action_type, status, message, ..Default::default() };
        Self { reply: Ok(Reply::Error(error)), ..Self::new(action_id) }
    }
}

impl Engine {
    pub fn server_up(&mut self, worker: u32, can_load: bool) {
        self.workers[worker as usize].can_load = can_load;
        self.link_up(worker);
    }

    /// Whether a request for the worker's state is about its models, or only whether it is there.
    pub fn wants_residency(&self, worker: u32) -> bool {
        let books = &self.workers[worker as usize];
        !matches!(books.link, Link::Ready) || !books.probe.asked.is_empty()
    }

    fn server_gpu(&self, worker: u32) -> Option<GpuId> {
        self.workers[worker as usize].gpus.values().next().copied()
    }

    pub fn server_answered(&mut self, worker: u32, mut answer: Answer) {
        if let Some(action) = self.pending.get_mut(answer.id, worker) {
            action.submitted = (action.submitted + answer.overhead).min(self.now);
            if let action @ Pending { purpose: Purpose::Work(work), .. } = *action {
                self.learn_from(&action, work, &mut answer);
            }
        }
        match answer.reply {
            Ok(reply) => self.result(worker, reply),
            Err(flaw) => {
                let Some(action) = self.pending.take(answer.id, worker) else { return };
                let cause = Cause::Protocol("bad-response");
                self.judge.incident(self.place(&action), cause, self.now, || flaw.clone());
                self.complete(&action, Outcome::Invalid, flaw, None);
            }
        }
    }

    fn learn_from(&mut self, action: &Pending, work: Work, answer: &mut Answer) {
        let Work { gpu, model, batch, .. } = work;
        let (books, entry) = (&self.gpus[gpu.index()], self.models[model.index()]);
        let beside_load = books.loads > 0 || books.load_changes != work.load_changes;
        let watch = self.judge.servers.on(self.place(action));
        match (&answer.reply, action.kind) {
            (_, ActionKind::LoadWeights) => watch.memory.load_ended(entry),
            (Ok(Reply::Infer(_)), _) if self.phase == Phase::Measuring => {
                watch.latency(entry).infer(self.now.0 - action.submitted.0, beside_load)
            }
            (Ok(Reply::EvictWeights(_)), _) => {
                if let Some(counted) = &answer.counted {
                    self.server_counted(action.worker, entry, counted);
                }
                self.unloaded(action, work, beside_load, answer.memory.take());
            }
            _ => {}
        }
        if let (Some((input, (hash, floats))), Some(verifier)) =
            (answer.digest.take(), &mut self.judge.verifier)
        {
            self.judge.has_news |=
                verifier.observe_tensors(gpu, (entry, batch, input), hash, floats);
        }
    }

    fn unloaded(
        &mut self,
        action: &Pending,
        Work { gpu, model, .. }: Work,
        beside_load: bool,
        memory: Option<Result<[Readings; 2], String>>,
    ) {
        let (view, entry) = (self.gpu(gpu), self.models[model.index()]);
        let others = (0..self.models.len() as u32).map(ModelId).filter(|&other| other != model);
        let (mut resident, mut is_alone) = (Vec::new(), !beside_load);
        for other in others {
            match view.residency(other) {
                Residency::Resident => resident.push(other.0),
                Residency::Absent => {}
                _ => is_alone = false,
            }
        }
        let (at, watch) = (self.now, self.judge.servers.on(self.place(action)));
        watch.latency(entry).end_stay();
        match memory {
            Some(Ok(readings)) => {
                watch.memory.unloaded(&Unload { entry, at, readings, resident, is_alone })
            }
            Some(Err(problem)) => {
                watch.memory.lose_track();
                self.note(&format!("a sample of memory was missed: {problem}"));
            }
            None => {}
        }
    }

    pub fn server_counted(&mut self, worker: u32, entry: u32, counted: &Counted) {
        if let (Phase::Measuring, Some(gpu)) = (self.phase, self.server_gpu(worker)) {
            self.recorder.counted(gpu, entry, counted);
            let watch = self.judge.servers.on(Place { worker, gpu: Some(0) });
            watch.latency(entry).device_mean(counted.device_mean_ns());
        }
    }

    /// A server is not as it was found.
    pub fn not_restored(&mut self, worker: u32, problem: String) {
        // A run that never started has no findings.
        if !self.has_started() {
            tracing::warn!(worker = self.workers[worker as usize].name, "{problem}");
        }
        self.note(&problem);
        self.judge.incident(Place { worker, gpu: None }, Cause::NotRestored, self.now, || problem);
    }
}
