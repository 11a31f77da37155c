//! Accepts or refuses actions, and puts them in the records and the outbox.

use std::time::Duration;

use bytes::Bytes;
use clockwork_proto::{ActionKind, MAX_BODY_BYTES};

use super::{
    Engine, Sink,
    inputs::Inputs,
    pending::{Pending, Purpose, Sending, Work},
};
use crate::types::{
    Action, GpuId, Job, MAX_OUTSTANDING, Order, Refused, SEEDED_INPUTS, Task, Time,
};

/// A GPU may save up its share of the budget for checked outputs for this long.
const BURST: Duration = Duration::from_millis(100);
/// A health check may run from a head node with a link of 1 Gb/s.
const CHECK_BYTES_PER_SECOND: u64 = 5_000_000;

impl Engine {
    #[inline(always)]
    pub fn submit(&mut self, gpu: GpuId, action: Action, sink: Sink) -> Result<(), Refused> {
        let Action { kind, model, batch, tag, may_be_late, .. } = action;
        if !self.schedule.takes_actions() {
            return Err(Refused::Stopping);
        }
        let state = self
            .gpus
            .get(gpu.index())
            .filter(|_| model.index() < self.workload.models.len())
            .ok_or(Refused::UnknownId)?;
        if !state.is_ready {
            return Err(Refused::GpuGone);
        }
        if self.pending.len() >= MAX_OUTSTANDING {
            return Err(Refused::Full);
        }
        let (worker, gpu_id, load_changes) = (state.worker, state.number, state.load_changes);
        let session = &self.workers[worker as usize];
        let (model_id, limit_ns) = (session.model_ids[model.index()], session.limit_ns[kind]);
        let profile = session.profile(model);
        let (pages, mut profiled_ns) = (profile.pages, profile.load_ns);

        let (mut input, mut checked_input, mut is_compressed) = (None, None, false);
        if kind == ActionKind::Infer {
            (_, profiled_ns) = profile.padded(batch).ok_or(Refused::BatchSize)?;
            let input_bytes = profile.input_bytes.saturating_mul(batch.into());
            match action.input {
                Some(own) if own.len() > MAX_BODY_BYTES => return Err(Refused::InputTooLarge),
                Some(own) => input = Some(own).filter(|own| !own.is_empty()),
                None if self.settings.send_inputs || self.settings.verify.is_some() => {
                    is_compressed = self.settings.level.is_some() && batch == 1;
                    (input, checked_input) = self.seeded_input(gpu, input_bytes, is_compressed)?;
                }
                None => {}
            }
        }

        let start = action.earliest.map_or(self.now, |earliest| earliest.max(self.now));
        let expires = Time(start.0.saturating_add(limit_ns));
        let work = Work {
            gpu,
            model,
            batch,
            tag,
            sink,
            may_be_late,
            has_input: input.is_some(),
            sending: Sending::AtOnce,
            checked_input,
            turn: 1,
            load_changes,
        };
        let state = &mut self.gpus[gpu.index()];
        state.begin(kind, model, pages, self.now);
        let (earliest, latest) = (action.earliest, action.latest.unwrap_or(expires));
        if let Some(earliest) = earliest.filter(|&earliest| earliest > self.now) {
            state.lanes[kind].scheduled_until = earliest.max(state.lanes[kind].scheduled_until);
        }
        let (gpu, model, ask) = (gpu_id, model_id, action.ask);
        let id = self.record_sending(worker, kind, Purpose::Work(work), expires);
        let job = Job {
            kind,
            gpu,
            model,
            batch,
            input,
            is_compressed,
            earliest,
            latest,
            profiled_ns,
            ask,
        };
        self.out.orders.push((worker, Order { id, task: Task::Run(job) }));
        Ok(())
    }

    /// The input to send, and which of the seeded ones it is if the output is to be checked.
    #[inline(never)]
    fn seeded_input(
        &mut self,
        gpu: GpuId,
        bytes: u64,
        is_compressed: bool,
    ) -> Result<(Option<Bytes>, Option<u8>), Refused> {
        match bytes {
            0 => return Ok((None, None)),
            _ if bytes > MAX_BODY_BYTES as u64 => return Err(Refused::InputTooLarge),
            _ => {}
        }
        let make = if is_compressed { Inputs::compressed } else { Inputs::get };
        let sent_bytes = make(&mut self.workload.inputs, 0, bytes as usize).len();
        let checked = self.next_to_check(gpu, sent_bytes);
        let is_sent = checked.is_some() || self.settings.send_inputs;
        let inputs = &mut self.workload.inputs;
        Ok((is_sent.then(|| make(inputs, checked.unwrap_or(0), bytes as usize)), checked))
    }

    /// Which seeded input to send next, if the GPU's share of the budget allows one.
    fn next_to_check(&mut self, gpu: GpuId, bytes: usize) -> Option<u8> {
        let most = if self.settings.level.is_some() { CHECK_BYTES_PER_SECOND } else { u64::MAX };
        let budget = self.settings.verify.as_ref()?.bytes_per_second.min(most);
        let gpus = self.membership.gpus_in_run(self.gpus.len());
        let gpus = gpus.div_ceil(self.settings.churn_groups(gpus));
        let (asked, paid_until) = &mut self.gpus[gpu.index()].checks;
        if *paid_until > self.now {
            return None;
        }
        let cost = Duration::try_from_secs_f64(bytes as f64 * gpus as f64 / budget as f64);
        *paid_until = (*paid_until).max(self.now - BURST) + cost.unwrap_or(Duration::MAX);
        *asked += 1;
        // Each twice in a row, so that even a few checks show a GPU that disagrees with itself.
        Some(((*asked - 1) / 2 % u64::from(SEEDED_INPUTS)) as u8)
    }

    pub(super) fn send_own(
        &mut self,
        worker: u32,
        purpose: Purpose,
        timeout: Duration,
        task: Task,
    ) {
        let id = self.record_sending(worker, task.kind(), purpose, self.now + timeout);
        self.out.orders.push((worker, Order { id, task }));
    }

    /// Returns the action's id.
    #[inline(always)]
    fn record_sending(
        &mut self,
        worker: u32,
        kind: ActionKind,
        purpose: Purpose,
        expires: Time,
    ) -> i32 {
        self.journal.totals.counts.sent += 1;
        self.pending.insert(Pending { id: 0, worker, kind, submitted: self.now, expires, purpose })
    }
}
