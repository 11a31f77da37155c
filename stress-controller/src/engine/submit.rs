//! Accepts or refuses actions, and puts them in the books and the outbox.

use std::time::Duration;

use bytes::Bytes;
use clockwork_proto::{self as proto, ActionKind, MAX_BODY_BYTES};

use super::{
    Engine, Sink,
    pending::{Pending, Purpose, Work},
};
use crate::{Action, GpuId, MAX_OUTSTANDING, Refused, Time};

impl Engine {
    #[inline]
    pub fn submit(&mut self, gpu: GpuId, action: Action, sink: Sink) -> Result<(), Refused> {
        let Action { kind, model, batch, tag, may_be_late, .. } = action;
        if !self.takes_actions() {
            return Err(Refused::Stopping);
        }
        let books = self
            .gpus
            .get(gpu.index())
            .filter(|_| model.index() < self.models.len())
            .ok_or(Refused::UnknownId)?;
        if !books.is_ready {
            return Err(Refused::GpuGone);
        }
        if self.pending.len() >= MAX_OUTSTANDING {
            return Err(Refused::Full);
        }
        let (worker, gpu_id, load_changes) = (books.worker, books.number, books.load_changes);
        let model_id = self.workers[worker as usize].model_ids[model.index()];
        let profile = self.workers[worker as usize].profile(model);
        let (pages, mut expected_duration) = (profile.pages, profile.load_ns);

        let (mut input, mut checked_input) = (Bytes::new(), None);
        if kind == ActionKind::Infer {
            (_, expected_duration) = profile.padded(batch).ok_or(Refused::BatchSize)?;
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

        let expires = action.earliest.map_or(self.now, |earliest| earliest.max(self.now))
            + self.settings.timeout_of(kind);
        let earliest = action.earliest.map_or(0, |earliest| self.wire_time(earliest));
        let latest = self.wire_time(action.latest.unwrap_or(expires));
        let work = Work {
            gpu,
            model,
            batch,
            tag,
            sink,
            may_be_late,
            has_input: !input.is_empty(),
            checked_input,
            load_changes,
        };
        let action_id = self.track(worker, kind, expires, Purpose::Work(work));
        self.gpus[gpu.index()].begin(kind, model, pages);

        let message = match kind {
            ActionKind::Infer => proto::Action::Infer(proto::Infer {
                action_id,
                model_id,
                gpu_id,
                earliest,
                latest,
                expected_duration,
                batch_size: batch,
                input_sizes: Vec::new(),
                input,
            }),
            ActionKind::LoadWeights => proto::Action::LoadWeights(proto::LoadWeights {
                action_id,
                model_id,
                gpu_id,
                earliest,
                latest,
                expected_duration,
            }),
            _ => proto::Action::EvictWeights(proto::EvictWeights {
                action_id,
                model_id,
                gpu_id,
                earliest,
                latest,
            }),
        };
        self.outbox.push((worker, message));
        Ok(())
    }

    /// The input to send, and which of the seeded ones it is if the output is to be checked.
    fn seeded_input(&mut self, gpu: GpuId, bytes: u64) -> Result<(Bytes, Option<u8>), Refused> {
        if bytes > MAX_BODY_BYTES as u64 {
            return Err(Refused::InputTooLarge);
        }
        let verifier = self.judge.verifier.as_mut().filter(|_| bytes > 0);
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

    /// Sends an action of the engine's own, which `message` makes from its id.
    pub(super) fn send_own(
        &mut self,
        worker: u32,
        purpose: Purpose,
        timeout: Duration,
        message: impl Fn(i32) -> proto::Action,
    ) {
        let id = self.track(worker, message(0).kind(), self.now + timeout, purpose);
        self.outbox.push((worker, message(id)));
    }

    #[inline]
    fn track(&mut self, worker: u32, kind: ActionKind, expires: Time, purpose: Purpose) -> i32 {
        self.counts.sent += 1;
        self.next_expiry = self.next_expiry.min(expires);
        self.pending.insert(Pending { id: 0, worker, kind, submitted: self.now, expires, purpose })
    }
}
