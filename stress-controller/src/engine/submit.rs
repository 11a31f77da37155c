//! Accepts or refuses actions, and puts them in the records and the outbox.

use std::time::Duration;

use bytes::Bytes;
use clockwork_proto::{ActionKind, MAX_BODY_BYTES};

use super::{
    Engine, Sink,
    pending::{Pending, Purpose, Sending, Work},
};
use crate::types::{Action, GpuId, Job, MAX_OUTSTANDING, Order, Refused, Task, Time};

impl Engine {
    #[inline]
    pub fn submit(&mut self, gpu: GpuId, action: Action, sink: Sink) -> Result<(), Refused> {
        let Action { kind, model, batch, tag, may_be_late, .. } = action;
        if !self.schedule.takes_actions() {
            return Err(Refused::Stopping);
        }
        let state = self
            .gpus
            .get(gpu.index())
            .filter(|_| model.index() < self.models.len())
            .ok_or(Refused::UnknownId)?;
        if !state.is_ready {
            return Err(Refused::GpuGone);
        }
        if self.pending.len() >= MAX_OUTSTANDING {
            return Err(Refused::Full);
        }
        let (worker, gpu_id, load_changes) = (state.worker, state.number, state.load_changes);
        let model_id = self.workers[worker as usize].model_ids[model.index()];
        let profile = self.workers[worker as usize].profile(model);
        let (pages, mut profiled_ns) = (profile.pages, profile.load_ns);

        let (mut input, mut checked_input) = (Bytes::new(), None);
        if kind == ActionKind::Infer {
            (_, profiled_ns) = profile.padded(batch).ok_or(Refused::BatchSize)?;
            let input_bytes = profile.input_bytes.saturating_mul(batch.into());
            match action.input {
                Some(own) if own.len() > MAX_BODY_BYTES => return Err(Refused::InputTooLarge),
                Some(own) => input = own,
                None if self.settings.send_inputs || self.settings.verify.is_some() => {
                    (input, checked_input) = self.seeded_input(gpu, input_bytes)?;
                }
                None => {}
            }
        }

        let timeout = self.settings.limit_of(kind, &self.workers[worker as usize].capabilities);
        let expires = action.earliest.map_or(self.now, |earliest| earliest.max(self.now)) + timeout;
        let work = Work {
            gpu,
            model,
            batch,
            tag,
            sink,
            may_be_late,
            has_input: !input.is_empty(),
            sending: Sending::AtOnce,
            checked_input,
            load_changes,
        };
        let state = &mut self.gpus[gpu.index()];
        state.begin(kind, model, pages, self.now);
        let (earliest, latest) = (action.earliest, action.latest.unwrap_or(expires));
        if let Some(earliest) = earliest.filter(|&earliest| earliest > self.now) {
            state.lanes[kind].scheduled_until = earliest.max(state.lanes[kind].scheduled_until);
        }
        let (gpu, model, ask) = (gpu_id, model_id, action.ask);
        let job = Job { kind, gpu, model, batch, input, earliest, latest, profiled_ns, ask };
        self.send(worker, Purpose::Work(work), expires, Task::Run(job));
        Ok(())
    }

    /// The input to send, and which of the seeded ones it is if the output is to be checked.
    fn seeded_input(&mut self, gpu: GpuId, bytes: u64) -> Result<(Bytes, Option<u8>), Refused> {
        if bytes > MAX_BODY_BYTES as u64 {
            return Err(Refused::InputTooLarge);
        }
        let verifier = self.judge.records.verifier.as_mut().filter(|_| bytes > 0);
        let checked = verifier.and_then(|verifier| verifier.next_input(gpu, bytes, self.now));
        let is_sent = checked.is_some() || self.settings.send_inputs;
        Ok((
            if is_sent {
                self.inputs.get(checked.unwrap_or(0), bytes as usize)
            } else {
                Bytes::new()
            },
            checked,
        ))
    }

    pub(super) fn send_own(
        &mut self,
        worker: u32,
        purpose: Purpose,
        timeout: Duration,
        task: Task,
    ) {
        self.send(worker, purpose, self.now + timeout, task);
    }

    #[inline(always)]
    fn send(&mut self, worker: u32, purpose: Purpose, expires: Time, task: Task) {
        self.reporter.counts.sent += 1;
        let (kind, submitted) = (task.kind(), self.now);
        let id = self.pending.insert(Pending { id: 0, worker, kind, submitted, expires, purpose });
        self.outbox.push((worker, Order { id, task }));
    }
}
