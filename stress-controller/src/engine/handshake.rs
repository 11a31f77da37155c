//! Makes a new connection ready: reads the worker's state, registers the copies that it lacks,
//! evicts models that are not ours, and adopts those of ours that are resident.

use std::{collections::HashSet, time::Duration};

use clockwork_proto::{self as proto, ActionKind, MAX_BODY_BYTES, MemoryInfo, Reply, Status};

use super::{
    Engine, Event, LinkFailure,
    books::{GpuBooks, Held, Slot},
    connection::Link,
    pending::{Pending, Purpose},
};
use crate::{GpuId, ModelId, Outcome, Profile, findings::Place};

/// What Clockwork's own stress controller asks for.
const MAX_BATCH: u32 = 32;
const MAX_EXEC_NS: u64 = 1_000_000_000;
/// GPUs times copies over the fleet, which sizes the books.
const MAX_SLOTS: usize = 1 << 26;
const MAX_GPUS_PER_WORKER: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Handshake {
    state: MemoryInfo,
    /// For each entry of the settings' models: the worker's ids of its copies, and its profile.
    ids: Vec<Vec<i32>>,
    profiles: Vec<Option<Profile>>,
    awaited: usize,
}

impl Engine {
    pub(super) fn begin_handshake(&mut self, worker: u32) {
        self.workers[worker as usize].link = Link::Handshake(Box::default());
        // It has no deadline on the wire, and its answer gives both ends the clock offset.
        let state = |action_id| proto::Action::GetWorkerState(proto::GetWorkerState { action_id });
        self.send_own(worker, Purpose::Handshake(0), self.attempt_deadline() - self.now, state);
    }

    pub(super) fn handshake_step(
        &mut self,
        action: &Pending,
        entry: u32,
        outcome: Outcome,
        message: &str,
        reply: Option<Reply>,
    ) {
        let worker = action.worker;
        if self.is_draining() {
            return;
        }
        let Link::Handshake(handshake) = &mut self.workers[worker as usize].link else { return };
        let mut handshake = std::mem::take(&mut **handshake);
        let path = &self.settings.models[entry as usize].path;
        let progress = match (action.kind, outcome, reply) {
            (_, Outcome::Succeeded, Some(Reply::GetWorkerState(result))) => {
                handshake.state = result.worker_memory_info;
                self.prepare(worker, &mut handshake)
            }
            (_, Outcome::Succeeded, Some(Reply::LoadModelFromDisk(result))) => {
                handshake.awaited -= 1;
                handshake.profiles[entry as usize] = Some(Profile {
                    input_bytes: result.input_size,
                    output_bytes: result.output_size,
                    pages: pages(
                        result.num_weights_pages,
                        result.weights_size_in_cache,
                        handshake.state.page_size,
                    ),
                    load_ns: result.weights_load_time_nanos,
                    exec_ns: batches(
                        &result.supported_batch_sizes,
                        &result.batch_size_exec_times_nanos,
                    ),
                });
                Ok(())
            }
            (
                ActionKind::EvictWeights,
                Outcome::Succeeded | Outcome::Failed(Status::NOT_RESIDENT),
                _,
            ) => {
                handshake.awaited -= 1;
                Ok(())
            }
            // Someone else took the ids first, so the state must be read again.
            (_, Outcome::Failed(status @ Status::MODEL_ID_EXISTS), _) => {
                Err(LinkFailure::Closed(format!("registering got {status}")))
            }
            (ActionKind::LoadModelFromDisk, Outcome::Failed(status), _) => Err(
                LinkFailure::Refused(format!("refused model {path:?} with {status}: {message}")),
            ),
            (ActionKind::LoadModelFromDisk, Outcome::TimedOut, _) => Err(LinkFailure::Refused(
                format!("did not register model {path:?} within the load timeout"),
            )),
            (kind, Outcome::TimedOut, _) => Err(LinkFailure::Silent(format!(
                "it took the connection but did not answer {}",
                kind.name()
            ))),
            (kind, Outcome::Failed(status), _) => {
                Err(LinkFailure::Closed(format!("{} got {status}: {message}", kind.name())))
            }
            _ => Err(LinkFailure::Closed(message.into())),
        };
        match progress {
            Ok(()) if handshake.awaited > 0 => {
                self.workers[worker as usize].link = Link::Handshake(Box::new(handshake))
            }
            Ok(()) => match self.check_fit(worker, &handshake) {
                Ok(()) => self.become_ready(worker, handshake),
                Err(reason) => self.drop_link(worker, LinkFailure::Refused(reason)),
            },
            Err(failure) => self.drop_link(worker, failure),
        }
    }

    /// Sends what the worker's state shows to be needed.
    fn prepare(&mut self, worker: u32, handshake: &mut Handshake) -> Result<(), LinkFailure> {
        let state = &mut handshake.state;
        state.gpus.retain(|gpu| gpu.id >= 0);
        state.gpus.sort_by_key(|gpu| gpu.id);
        state.gpus.dedup_by_key(|gpu| gpu.id);
        let known = self.workers[worker as usize].gpus.keys().copied();
        let listed: Vec<_> = state.gpus.iter().map(|gpu| gpu.id as u32).collect();
        self.judge.gpus_listed(
            worker,
            &listed,
            known,
            self.settings.expected_gpus(worker),
            self.now,
        );
        state
            .gpus
            .truncate(self.settings.gpus_per_worker.map_or(usize::MAX, |count| count as usize));
        if let Some(asked) =
            self.settings.gpus_per_worker.filter(|&asked| asked as usize > listed.len())
        {
            self.note(&format!("gpus is {asked}, but a worker has only {}", listed.len()));
        }

        state.models.sort_by_key(|model| model.id);
        state.models.dedup_by_key(|model| model.id);
        let mut taken: Vec<_> = state.models.iter().map(|model| i64::from(model.id)).collect();
        let (load_timeout, max_batch_size) =
            (self.settings.load_timeout, self.settings.batch.max(MAX_BATCH));
        for (spec, entry) in self.settings.models.clone().into_iter().zip(0..) {
            let is_usable = |model: &&proto::ModelInfo| {
                model.source == spec.path
                    && model.supported_batch_sizes.iter().any(|&size| size >= self.settings.batch)
            };
            let reused: Vec<_> =
                state.models.iter().filter(is_usable).take(spec.copies as usize).collect();
            let mut ids: Vec<_> = reused.iter().map(|model| model.id).collect();
            handshake.profiles.push(reused.first().map(|model| Profile {
                input_bytes: model.input_size,
                output_bytes: model.output_size,
                pages: pages(model.num_weights_pages, model.weights_size, state.page_size),
                load_ns: model.weights_load_time_nanos,
                exec_ns: batches(&model.supported_batch_sizes, &model.batch_size_exec_times_nanos),
            }));
            let no_of_copies = (spec.copies as usize - ids.len()) as i32;
            if no_of_copies > 0 {
                let model_id = take_free_ids(&mut taken, no_of_copies)
                    .ok_or_else(|| LinkFailure::Refused("has no free model ids".into()))?;
                ids.extend((0..no_of_copies).map(|copy| model_id + copy));
                let latest = self.wire_time(self.now + load_timeout);
                handshake.awaited += 1;
                self.send_own(worker, Purpose::Handshake(entry), load_timeout, |action_id| {
                    proto::Action::LoadModelFromDisk(proto::LoadModelFromDisk {
                        action_id,
                        model_id,
                        model_path: spec.path.clone(),
                        earliest: 0,
                        latest,
                        no_of_copies,
                        max_batch_size,
                        max_exec_duration: MAX_EXEC_NS,
                    })
                });
            }
            handshake.ids.push(ids);
        }
        self.evict_strangers(worker, handshake)
    }

    /// One by one, since Clockwork's ClearCache leaves models marked resident.
    fn evict_strangers(
        &mut self,
        worker: u32,
        handshake: &mut Handshake,
    ) -> Result<(), LinkFailure> {
        let ours: HashSet<_> = handshake.ids.iter().flatten().copied().collect();
        let resident = handshake
            .state
            .gpus
            .iter()
            .flat_map(|gpu| gpu.models.iter().map(|&model| (gpu.id as u32, model as i32)));
        let strangers: Vec<_> = resident.filter(|(_, model)| !ours.contains(model)).collect();
        if self.pending.len() + strangers.len() > crate::MAX_OUTSTANDING {
            return Err(LinkFailure::Refused(format!(
                "holds {} other models, which is too many to evict",
                strangers.len()
            )));
        }
        for (gpu_id, model_id) in strangers {
            self.note("evicting models that are resident from an earlier run and are not part of this one");
            handshake.awaited += 1;
            self.send_own(worker, Purpose::Handshake(0), self.settings.load_timeout, |action_id| {
                proto::Action::EvictWeights(proto::EvictWeights {
                    action_id,
                    model_id,
                    gpu_id,
                    earliest: 0,
                    latest: u64::MAX,
                })
            });
        }
        Ok(())
    }

    fn check_fit(&self, worker: u32, handshake: &Handshake) -> Result<(), String> {
        let (gpus, batch) = (&handshake.state.gpus, self.settings.batch);
        let known = &self.workers[worker as usize].gpus;
        let new = gpus.iter().filter(|gpu| !known.contains_key(&(gpu.id as u32))).count();
        if gpus.is_empty() {
            return Err("lists no GPU".into());
        }
        if known.len() + new > MAX_GPUS_PER_WORKER
            || (self.gpus.len() + new) * self.models.len() > MAX_SLOTS
        {
            return Err(format!(
                "lists {} GPUs, which passes the limit of {MAX_GPUS_PER_WORKER} on a worker or of {MAX_SLOTS} for GPUs times copies",
                gpus.len()
            ));
        }
        for (spec, profile) in self.settings.models.iter().zip(handshake.profiles.iter().flatten())
        {
            let (path, largest) = (&spec.path, profile.batch_sizes().last().unwrap_or(0));
            if largest < batch {
                return Err(format!(
                    "runs model {path:?} on batches of up to {largest}, not {batch}"
                ));
            }
            let sends_inputs = self.settings.send_inputs || self.settings.verify.is_some();
            if sends_inputs
                && profile.input_bytes.saturating_mul(batch.into()) > MAX_BODY_BYTES as u64
            {
                return Err(format!(
                    "gives model {path:?} inputs of {} bytes, and a batch is limited to 256 MiB",
                    profile.input_bytes
                ));
            }
            let is_too_small = |gpu: &&proto::GpuInfo| {
                (1..i64::from(profile.pages)).contains(&gpu.weights_cache_total_pages.into())
            };
            if let Some(gpu) = gpus.iter().find(is_too_small) {
                let (id, total) = (gpu.id, gpu.weights_cache_total_pages);
                return Err(format!(
                    "has {total} cache pages on GPU {id}, and model {path:?} needs {}",
                    profile.pages
                ));
            }
        }
        Ok(())
    }

    fn become_ready(&mut self, worker: u32, handshake: Handshake) {
        let mut ids: Vec<_> = handshake.ids.into_iter().map(Vec::into_iter).collect();
        let books = &mut self.workers[worker as usize];
        books.model_ids =
            self.models.iter().filter_map(|&entry| ids[entry as usize].next()).collect();
        books.profiles = handshake.profiles.into_iter().flatten().collect();
        (books.link, books.has_been_ready, books.backoff) = (Link::Ready, true, Duration::ZERO);
        tracing::debug!(worker = books.name, gpus = handshake.state.gpus.len(), "ready");
        // Those that are not listed this time stay gone, and must agree with the new profiles.
        for gpu in books.gpus.values() {
            self.gpus[gpu.index()].claimed_pages = (0..self.models.len() as u32)
                .map(|model| u64::from(books.profile(ModelId(model)).pages))
                .sum();
        }
        for info in &handshake.state.gpus {
            let gpu = self.adopt(worker, info);
            self.read_facts(gpu, Place { worker, gpu: Some(info.id as u32) }, &info.facts);
            if self.has_started() {
                self.events.push_back(Event::GpuReady(gpu));
            }
        }
        self.plan_probe(worker);
        self.start_if_ready();
    }

    /// Opens a GPU's books afresh, from what the worker says of it.
    fn adopt(&mut self, worker: u32, info: &proto::GpuInfo) -> GpuId {
        let (owner, number) = (&mut self.workers[worker as usize], info.id as u32);
        let gpu = *owner.gpus.entry(number).or_insert_with(|| {
            self.gpus.push(GpuBooks { worker, number, ..Default::default() });
            self.recorder.add_gpu();
            self.judge.add_gpu(Place { worker, gpu: Some(number) });
            GpuId(self.gpus.len() as u32 - 1)
        });
        let books = &mut self.gpus[gpu.index()];
        books.total_pages = info.weights_cache_total_pages.max(0) as u32;
        (books.is_ready, books.usable_pages, books.claimed_pages) = (true, books.total_pages, 0);
        books.slots = vec![Slot::default(); self.models.len()];
        let resident: HashSet<_> = info.models.iter().map(|&id| id as i32).collect();
        for (id, model) in owner.model_ids.iter().zip((0..).map(ModelId)) {
            if resident.contains(id) {
                books.update(model, owner.profile(model).pages, |slot| slot.held = Held::Yes);
            }
        }
        gpu
    }
}

/// Clockwork's emulator puts the page size where the count belongs.
fn pages(reported: u32, weights_bytes: u64, page_bytes: u64) -> u32 {
    if reported != 0 && u64::from(reported) == page_bytes {
        weights_bytes.div_ceil(page_bytes).try_into().unwrap_or(u32::MAX)
    } else {
        reported
    }
}

fn batches(sizes: &[u32], times_ns: &[u64]) -> Vec<(u32, u64)> {
    let mut batches: Vec<_> =
        sizes.iter().copied().zip(times_ns.iter().copied().chain(std::iter::repeat(0))).collect();
    batches.sort_unstable();
    batches
}

/// The start of the lowest run of `count` ids that are not in `taken`, which is sorted and gains them.
fn take_free_ids(taken: &mut Vec<i64>, count: i32) -> Option<i32> {
    let mut first = 0;
    for &id in taken.iter() {
        if id >= first + i64::from(count) {
            break;
        }
        first = first.max(id + 1);
    }
    i32::try_from(first + i64::from(count) - 1).ok()?;
    taken.extend(first..first + i64::from(count));
    taken.sort_unstable();
    Some(first as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_ids_fill_the_lowest_gap_that_is_wide_enough() {
        let mut taken = vec![-5, 1, 4, i64::from(i32::MAX)];
        let firsts = [2, 2, 1].map(|count| take_free_ids(&mut taken, count));
        assert_eq!(firsts, [Some(2), Some(5), Some(0)]);
    }

    #[test]
    fn the_emulators_page_count_is_worked_out_from_the_size() {
        assert_eq!(pages(7, 1, 1 << 24), 7);
        assert_eq!(pages(1 << 24, 83_886_080, 1 << 24), 5);
        assert_eq!(pages(0, 83_886_080, 0), 0);
    }
}
