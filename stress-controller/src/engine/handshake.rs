//! Makes a new connection ready: reads the worker's state, registers the copies that it lacks,
//! evicts models that are not ours, and adopts those of ours that are resident.

use std::{collections::HashSet, time::Duration};

use clockwork_proto::{ActionKind, MAX_BODY_BYTES, Status};

use gpu_health::Facts;

use super::{
    Engine, Event,
    pending::{Pending, Purpose},
    residency::{GpuState, Held, Slot},
    worker::Connection,
};
use crate::{
    collector::{Entry, GpuEntry},
    report::observer::READY,
    types::{
        ByLane, Ending, GpuId, Inventory, Job, LinkFailure, ListedGpu, ListedModel,
        MAX_OUTSTANDING, ModelId, Outcome, Profile, Registration, StartError, Task, printable,
    },
};

/// What Clockwork's own stress controller asks for.
const MAX_BATCH: u32 = 32;
/// GPUs times copies over the fleet, which sizes the records.
const MAX_SLOTS: usize = 1 << 26;
const MAX_GPUS_PER_WORKER: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Handshake {
    state: Inventory,
    /// For each entry of the settings' models: the worker's ids of its copies, and its profile.
    ids: Vec<Vec<i32>>,
    profiles: Vec<Option<Profile>>,
    awaited: usize,
}

impl Engine {
    pub(super) fn begin_handshake(&mut self, worker: u32) {
        self.workers[worker as usize].connection = Connection::Handshake(Box::default());
        let time_limit = self.attempt_deadline() - self.now;
        let task = Task::Describe { wants_residency: true, wants_probe: false };
        self.send_own(worker, Purpose::Handshake(0), time_limit, task);
    }

    pub(super) fn handshake_step(
        &mut self,
        action: &Pending,
        entry: u32,
        outcome: Outcome,
        message: &str,
        ending: Option<Ending>,
    ) {
        let worker = action.worker;
        if self.schedule.is_draining() {
            return;
        }
        let Connection::Handshake(handshake) = &mut self.workers[worker as usize].connection else {
            return;
        };
        let mut handshake = std::mem::take(&mut **handshake);
        let path = &self.settings.models[entry as usize].path;
        let progress = match (action.kind, outcome, ending) {
            (_, _, Some(Ending::Described(inventory))) => {
                handshake.state = *inventory;
                self.claim_cards(worker, &handshake)
                    .and_then(|()| self.prepare(worker, &mut handshake))
            }
            (_, _, Some(Ending::Registered(profile))) => {
                handshake.awaited -= 1;
                handshake.profiles[entry as usize] = Some(*profile);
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
                self.tell_of_start(worker, "registering its models".into());
                self.workers[worker as usize].connection =
                    Connection::Handshake(Box::new(handshake))
            }
            Ok(()) => match self.check_fit(worker, &handshake) {
                Ok(()) => self.become_ready(worker, handshake),
                Err(failure) => self.drop_link(worker, failure),
            },
            Err(failure) => self.drop_link(worker, failure),
        }
    }

    /// Sends what the worker's state shows to be needed.
    fn prepare(&mut self, worker: u32, handshake: &mut Handshake) -> Result<(), LinkFailure> {
        let state = &mut handshake.state;
        let listed = self.read_listing(worker, state);
        state
            .gpus
            .truncate(self.settings.gpus_per_worker.map_or(usize::MAX, |count| count as usize));
        if let Some(asked) =
            self.settings.gpus_per_worker.filter(|&asked| asked as usize > listed.len())
        {
            self.journal.note(&format!("gpus is {asked}, but a worker has only {}", listed.len()));
        }

        state.models.sort_by_key(|model| model.id);
        state.models.dedup_by_key(|model| model.id);
        let mut taken: Vec<_> = state.models.iter().map(|model| i64::from(model.id)).collect();
        let (load_timeout, largest_batch) =
            (self.settings.load_timeout, self.settings.batch.max(MAX_BATCH));
        for (spec, entry) in self.settings.models.clone().into_iter().zip(0..) {
            let is_usable = |model: &&ListedModel| {
                model.path == spec.path && model.profile.padded(self.settings.batch).is_some()
            };
            let reused: Vec<_> =
                state.models.iter().filter(is_usable).take(spec.copies as usize).collect();
            let mut ids: Vec<_> = reused.iter().map(|model| model.id).collect();
            handshake.profiles.push(reused.first().map(|model| model.profile.clone()));
            let copies = (spec.copies as usize - ids.len()) as i32;
            if copies > 0 {
                let first_id = take_free_ids(&mut taken, copies)
                    .ok_or_else(|| LinkFailure::Refused("has no free model ids".into()))?;
                ids.extend((0..copies).map(|copy| first_id + copy));
                let (path, latest) = (spec.path, self.now + load_timeout);
                tracing::debug!(parent: &self.workers[worker as usize].span, path, copies, "registering");
                let task = Task::Register(Box::new(Registration {
                    path,
                    first_id,
                    copies,
                    largest_batch,
                    latest,
                }));
                handshake.awaited += 1;
                self.send_own(worker, Purpose::Handshake(entry), load_timeout, task);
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
            .flat_map(|gpu| gpu.resident.iter().map(|&model| (gpu.number, model)));
        let strangers: Vec<_> = resident.filter(|(_, model)| !ours.contains(model)).collect();
        if self.pending.len() + strangers.len() > MAX_OUTSTANDING {
            return Err(LinkFailure::Refused(format!(
                "holds {} other models, which is too many to evict",
                strangers.len()
            )));
        }
        for (gpu, model) in strangers {
            self.journal.note("evicting models that are resident from an earlier run and are not part of this one");
            handshake.awaited += 1;
            let task = Task::Run(Job::new(ActionKind::EvictWeights, gpu, model));
            self.send_own(worker, Purpose::Handshake(0), self.settings.load_timeout, task);
        }
        Ok(())
    }

    fn check_fit(&self, worker: u32, handshake: &Handshake) -> Result<(), LinkFailure> {
        let refuse = |reason| Err(LinkFailure::Refused(reason));
        let (gpus, batch) = (&handshake.state.gpus, self.settings.batch);
        let known = &self.workers[worker as usize].gpus;
        let new = gpus.iter().filter(|gpu| !known.contains_key(&gpu.number)).count();
        if gpus.is_empty() {
            return refuse("lists no GPU".into());
        }
        if known.len() + new > MAX_GPUS_PER_WORKER
            || (self.gpus.len() + new) * self.workload.models.len() > MAX_SLOTS
        {
            return refuse(format!(
                "lists {} GPUs, which passes the limit of {MAX_GPUS_PER_WORKER} on a worker or of {MAX_SLOTS} for GPUs times copies",
                gpus.len()
            ));
        }
        for (spec, profile) in self.settings.models.iter().zip(handshake.profiles.iter().flatten())
        {
            let (path, largest) = (&spec.path, profile.batch_sizes().last().unwrap_or(0));
            if largest < batch {
                return refuse(format!(
                    "runs model {path:?} on batches of up to {largest}, not {batch}"
                ));
            }
            let sends_inputs = self.settings.send_inputs || self.settings.verify.is_some();
            if sends_inputs
                && profile.input_bytes.saturating_mul(batch.into()) > MAX_BODY_BYTES as u64
            {
                return refuse(format!(
                    "gives model {path:?} inputs of {} bytes, and a batch is limited to 256 MiB",
                    profile.input_bytes
                ));
            }
            let is_too_small = |gpu: &&ListedGpu| (1..profile.pages).contains(&gpu.cache_pages);
            if let Some(gpu) = gpus.iter().find(is_too_small) {
                let (id, total) = (gpu.number, gpu.cache_pages);
                return refuse(format!(
                    "has {total} cache pages on GPU {id}, and model {path:?} needs {}",
                    profile.pages
                ));
            }
        }
        Ok(())
    }

    fn become_ready(&mut self, worker: u32, handshake: Handshake) {
        let mut ids: Vec<_> = handshake.ids.into_iter().map(Vec::into_iter).collect();
        let session = &mut self.workers[worker as usize];
        session.model_ids =
            self.workload.models.iter().filter_map(|&entry| ids[entry as usize].next()).collect();
        session.profiles = handshake.profiles.into_iter().flatten().collect();
        (session.connection, session.has_been_ready, session.backoff) =
            (Connection::Ready, true, Duration::ZERO);
        tracing::debug!(parent: &session.span, gpus = handshake.state.gpus.len(), "ready");
        // Those that are not listed this time stay gone, and must agree with the new profiles.
        for gpu in session.gpus.values() {
            self.gpus[gpu.index()].claimed_pages = (0..self.workload.models.len() as u32)
                .map(|model| u64::from(session.profile(ModelId(model)).pages))
                .sum();
        }
        for info in &handshake.state.gpus {
            let gpu = self.adopt(worker, info);
            self.read_facts(gpu, &info.facts);
            if self.schedule.has_started() {
                self.out.events.push_back(Event::GpuReady(gpu));
            }
        }
        self.tell_of_start(worker, READY.into());
        self.plan_probe(worker);
        self.start_if_ready();
    }

    /// One machine under two names would count twice, and stand in for one that is never tested.
    fn claim_cards(&mut self, worker: u32, handshake: &Handshake) -> Result<(), LinkFailure> {
        let name = &self.workers[worker as usize].name;
        for gpu in &handshake.state.gpus {
            let card = Facts::from_iter(gpu.facts.iter().map(|(key, it)| (key, it))).identity();
            let Some((first, (uuid, _))) =
                card.and_then(|it| Some((self.membership.claim(it.clone(), name)?, it)))
            else {
                continue;
            };
            let uuid = printable(&uuid, 100);
            let error =
                StartError::SameCard { workers: [first.clone(), name.clone()], uuid: uuid.clone() };
            self.membership.refuse(error, true);
            return Err(LinkFailure::Refused(format!(
                "has the card {uuid}, which {first} has too"
            )));
        }
        Ok(())
    }

    /// Opens a GPU's records afresh, from what the worker says of it.
    fn adopt(&mut self, worker: u32, info: &ListedGpu) -> GpuId {
        let (owner, number) = (&mut self.workers[worker as usize], info.number);
        let is_new = !owner.gpus.contains_key(&number);
        let gpu = *owner.gpus.entry(number).or_insert_with(|| {
            self.gpus.push(GpuState { worker, number, ..Default::default() });
            self.journal.accumulator.add_gpu();
            GpuId(self.gpus.len() as u32 - 1)
        });
        let state = &mut self.gpus[gpu.index()];
        state.total_pages = info.cache_pages;
        (state.is_ready, state.usable_pages, state.claimed_pages) = (true, state.total_pages, 0);
        state.slots = vec![Slot::default(); self.workload.models.len()];
        let resident: HashSet<_> = info.resident.iter().collect();
        for (id, model) in owner.model_ids.iter().zip((0..).map(ModelId)) {
            if resident.contains(id) {
                state.update(model, owner.profile(model).pages, |slot| slot.held = Held::Yes);
            }
        }
        let longest = |time_ns: &dyn Fn(&Profile) -> u64| owner.profiles.iter().map(time_ns).max();
        let infer = longest(&|it| it.padded(self.settings.batch).map_or(0, |(_, ns)| ns));
        let longest_ns =
            ByLane { load: longest(&|it| it.load_ns).unwrap_or(0), infer: infer.unwrap_or(0) };
        if is_new {
            self.write(Entry::NewGpu { worker: self.workers.first + worker, number });
        }
        self.write_of(gpu, GpuEntry::Ready { cache_pages: info.cache_pages, longest_ns });
        gpu
    }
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
}
