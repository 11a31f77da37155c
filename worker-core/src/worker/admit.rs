//! What happens to an action on arrival: it is answered, refused or queued.

use bytes::Bytes;
use clockwork_proto::{
    Action, ClearCacheResult, GpuInfo, Infer, MAX_BODY_BYTES, MemoryInfo, Reply, Status,
    WorkerStateResult,
};

use super::{Worker, index};
use crate::{
    ConnectionId, Device, Failure, Inputs, Lane, PAGE_BYTES,
    cache::PageCache,
    lane::{Queued, Ticket, Work},
    limits,
};

/// What Clockwork's workers report for their pools; its controllers only print it.
const NOMINAL_POOL_BYTES: u64 = 512 << 20;

impl<D: Device> Worker<D> {
    pub(super) fn admit(&mut self, connection: ConnectionId, action: Action) {
        let (action_id, action_received) = (action.id(), self.now_ns);
        let mut ticket = Ticket {
            connection,
            action_id,
            kind: action.kind(),
            received_ns: action_received,
            io_bytes: 0,
        };
        self.actions += 1;

        let (earliest_ns, latest_ns, placed) = match action {
            Action::ClearCache(_) => {
                self.caches.iter_mut().for_each(PageCache::clear);
                let result = ClearCacheResult { action_id, action_received, result_sent: 0 };
                return self.answer(ticket, Ok(Reply::ClearCache(result)));
            }
            Action::GetWorkerState(_) => {
                let worker_memory_info = self.state();
                let result = WorkerStateResult {
                    action_id,
                    worker_memory_info,
                    action_received,
                    result_sent: 0,
                };
                return self.answer(ticket, Ok(Reply::GetWorkerState(result)));
            }
            _ if self.actions > limits::QUEUED_ACTIONS => {
                let message =
                    format!("the limit of {} queued actions is reached", limits::QUEUED_ACTIONS);
                return self.answer(ticket, Err(Failure::new(Status::RUNTIME_ERROR, message)));
            }
            Action::LoadModelFromDisk(a) => {
                (a.earliest, a.latest, Ok((Lane::Registry, Work::Register(Box::new(a)))))
            }
            Action::LoadWeights(a) => {
                let work = Work::Load { model: a.model_id };
                (
                    a.earliest,
                    a.latest,
                    self.check_gpu(a.gpu_id).map(|gpu| (Lane::Weights(gpu), work)),
                )
            }
            Action::EvictWeights(a) => {
                let work = Work::Evict { model: a.model_id };
                (
                    a.earliest,
                    a.latest,
                    self.check_gpu(a.gpu_id).map(|gpu| (Lane::Weights(gpu), work)),
                )
            }
            Action::Infer(a) => (a.earliest, a.latest, self.check_infer(&a, &mut ticket)),
        };
        match placed {
            Ok((lane, work)) => {
                // One that can never start should not wait for its `earliest` to be refused.
                let due_ns = if latest_ns < earliest_ns { 0 } else { earliest_ns };
                let latest_ns = if latest_ns < earliest_ns { 0 } else { latest_ns };
                let (state, action) =
                    (&mut self.lanes[index(lane)], Queued { ticket, latest_ns, work });
                let is_idle = state.running.is_empty() && state.queue.first().is_none();
                if is_idle && due_ns <= self.now_ns {
                    self.start(lane, action);
                } else {
                    state.queue.push(
                        due_ns,
                        self.device.rank_among_equals(lane, self.now_ns),
                        action,
                    );
                }
                self.step(lane);
            }
            Err(failure) => self.answer(ticket, Err(failure)),
        }
    }

    fn check_gpu(&self, gpu: u32) -> Result<u32, Failure> {
        let count = self.caches.len();
        if gpu as usize >= count {
            return Err(Failure::new(
                Status::INVALID_GPU,
                format!("there is no GPU {gpu}: this worker has {count}"),
            ));
        }
        Ok(gpu)
    }

    /// The checks of the input stage, in the protocol's order.
    fn check_infer(&mut self, infer: &Infer, ticket: &mut Ticket) -> Result<(Lane, Work), Failure> {
        let lane = Lane::Execution(self.check_gpu(infer.gpu_id)?);
        let (model, batch_size) = (infer.model_id, infer.batch_size);
        if infer.latest < self.now_ns.max(infer.earliest) {
            return Err(Failure::new(
                Status::INPUT_TOO_LATE,
                "the Infer arrived too late to start by `latest`",
            ));
        }
        let registered = self.registry.require(model, Status::INFER_UNKNOWN_MODEL)?;
        let profile = &registered.profile;
        let Some((padded_batch_size, _)) = profile.padded(batch_size).filter(|_| batch_size > 0)
        else {
            let largest = profile.exec_ns.last().map_or(0, |&(size, _)| size);
            let message = format!("batch size {batch_size} is not from 1 to {largest}");
            return Err(Failure::new(Status::BAD_BATCH_SIZE, message));
        };

        let items = if infer.input.is_empty() { 0 } else { u64::from(batch_size) };
        let (input_bytes, output_bytes) =
            (profile.input_bytes.saturating_mul(items), profile.output_bytes.saturating_mul(items));
        if input_bytes.max(output_bytes) > MAX_BODY_BYTES as u64 {
            let message = format!(
                "this batch's inputs or outputs are over the limit of {MAX_BODY_BYTES} bytes"
            );
            return Err(Failure::new(Status::INPUT_NO_HOST_MEMORY, message));
        }
        if self.io_bytes + input_bytes + output_bytes > limits::IO_BYTES {
            let message = format!(
                "queued inputs and outputs have reached the limit of {} bytes",
                limits::IO_BYTES
            );
            return Err(Failure::new(Status::INPUT_NO_HOST_MEMORY, message));
        }
        let input = if items == 0 {
            Bytes::new()
        } else {
            let inputs = Inputs::new(infer, profile.input_bytes as usize)?;
            self.device.keep_inputs(&registered.model, inputs)?
        };
        ticket.io_bytes = input_bytes + output_bytes;
        self.io_bytes += ticket.io_bytes;
        Ok((lane, Work::Infer { model, batch_size, padded_batch_size, input }))
    }

    fn state(&mut self) -> MemoryInfo {
        let gpus = self.caches.iter().zip(0..).map(|(cache, id)| GpuInfo {
            id,
            weights_cache_size: u64::from(cache.total_pages()) * PAGE_BYTES,
            weights_cache_total_pages: cache.total_pages().try_into().unwrap_or(i32::MAX),
            models: cache.resident_models().map(|model| model as u32).collect(),
            io_pool_size: NOMINAL_POOL_BYTES,
            workspace_pool_size: NOMINAL_POOL_BYTES,
            facts: self.device.facts(id as u32, self.now_ns),
        });
        MemoryInfo {
            page_size: PAGE_BYTES,
            host_weights_cache_size: u64::MAX,
            host_io_pool_size: limits::IO_BYTES,
            gpus: gpus.collect(),
            models: self.registry.listing(),
        }
    }
}
