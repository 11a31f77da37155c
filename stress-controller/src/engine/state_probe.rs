//! Asks a ready worker for its state: to settle residency that is in doubt, to refresh its cards'
//! facts, and to learn whether it is there at all.

use std::time::Duration;

use clockwork_proto::{self as proto, Fact, MemoryInfo, Reply};

use super::{
    Engine, Event, LinkFailure,
    books::Held,
    connection::Link,
    pending::{Pending, Purpose},
};
use crate::{GpuId, ModelId, Outcome, Time, findings::Place, print::printable};

/// A state is large, so doubts that come close together share one.
const DOUBT_DELAY: Duration = Duration::from_millis(5);
const REFRESH_EVERY: Duration = Duration::from_secs(5);
/// However short the timeout, a worker gets this long before it is taken for dead.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(1);
const MAX_FACTS: usize = 64;
const FACT_CHARS: usize = 200;

#[derive(Default)]
pub(super) struct Probe {
    is_out: bool,
    doubted: Vec<(GpuId, ModelId)>,
    pub asked: Vec<(GpuId, ModelId)>,
}

impl Engine {
    /// Has the worker asked whether it holds the model.
    pub(super) fn doubt(&mut self, gpu: GpuId, model: ModelId, tell_policy: bool) {
        if !self.gpus[gpu.index()].is_ready {
            return;
        }
        let (worker, pages) = (self.gpus[gpu.index()].worker, self.gpu(gpu).profile(model).pages);
        self.gpus[gpu.index()].update(model, pages, |slot| slot.held = Held::Doubted);
        self.workers[worker as usize].probe.doubted.push((gpu, model));
        if tell_policy {
            self.events.push_back(Event::ResidencyChanged(gpu, model));
        }
        self.plan_probe(worker);
    }

    pub(super) fn plan_probe(&mut self, worker: u32) {
        let books = &self.workers[worker as usize];
        if !books.probe.is_out {
            let wait = if books.probe.doubted.is_empty() { REFRESH_EVERY } else { DOUBT_DELAY };
            self.set_worker_deadline(worker, books.deadline.min(self.now + wait));
        }
    }

    pub(super) fn send_probe(&mut self, worker: u32) {
        let books = &mut self.workers[worker as usize];
        if books.probe.is_out || !matches!(books.link, Link::Ready) {
            return;
        }
        (books.probe.is_out, books.deadline) = (true, Time::MAX);
        for (gpu, model) in books.probe.doubted.drain(..) {
            let slot = &mut self.gpus[gpu.index()].slots[model.index()];
            if slot.held == Held::Doubted {
                slot.held = Held::Asked;
                books.probe.asked.push((gpu, model));
            }
        }
        let state = |action_id| proto::Action::GetWorkerState(proto::GetWorkerState { action_id });
        self.send_own(worker, Purpose::Probe, self.settings.timeout.max(SHORTEST_PATIENCE), state);
    }

    pub(super) fn probe_ended(&mut self, action: &Pending, outcome: Outcome, reply: Option<Reply>) {
        let (worker, books) = (action.worker, &mut self.workers[action.worker as usize]);
        if !matches!(books.link, Link::Ready) {
            return;
        }
        if outcome == Outcome::TimedOut && books.last_heard <= action.submitted {
            let reason =
                format!("nothing was heard from it for {:.1?}", self.now - books.last_heard);
            return self.drop_link(worker, LinkFailure::Silent(reason));
        }
        books.probe.is_out = false;
        let asked = std::mem::take(&mut books.probe.asked);
        let state = match reply {
            Some(Reply::GetWorkerState(result)) => result.worker_memory_info,
            _ => return self.ask_again(worker, asked),
        };
        if !self.read_state(worker, state, asked) {
            // Reconnecting completes the GPU's actions, and leaves it out from then on.
            return self.drop_link(
                worker,
                LinkFailure::Silent("it no longer lists one of its GPUs".into()),
            );
        }
        self.plan_probe(worker);
    }

    fn ask_again(&mut self, worker: u32, asked: Vec<(GpuId, ModelId)>) {
        // Not at once: a worker that fails these should not be flooded with them.
        self.set_worker_deadline(worker, self.now + SHORTEST_PATIENCE);
        for (gpu, model) in asked {
            let slot = &mut self.gpus[gpu.index()].slots[model.index()];
            if slot.held == Held::Asked {
                slot.held = Held::Doubted;
                self.workers[worker as usize].probe.doubted.push((gpu, model));
            }
        }
    }

    /// Returns false if a GPU that was in use has vanished.
    fn read_state(
        &mut self,
        worker: u32,
        mut state: MemoryInfo,
        asked: Vec<(GpuId, ModelId)>,
    ) -> bool {
        state.gpus.retain(|gpu| gpu.id >= 0);
        state.gpus.sort_by_key(|gpu| gpu.id);
        let listed: Vec<_> = state.gpus.iter().map(|gpu| gpu.id as u32).collect();
        let info = |number| listed.binary_search(&number).ok().map(|index| &state.gpus[index]);
        let gpus = self.workers[worker as usize].gpus.clone();
        self.judge.gpus_listed(worker, &listed, gpus.keys().copied(), None, self.now);
        for (number, gpu) in gpus {
            match info(number) {
                Some(info) => {
                    self.read_facts(gpu, Place { worker, gpu: Some(number) }, &info.facts)
                }
                None if self.gpus[gpu.index()].is_ready => return false,
                None => {}
            }
        }
        for (gpu, model) in asked {
            let (owner, books) = (&self.workers[worker as usize], &mut self.gpus[gpu.index()]);
            let slot = books.slots[model.index()];
            // An outstanding load or evict settles it, or raises the doubt again, when it ends.
            if slot.held == Held::Asked && slot.moves == 0 {
                let id = owner.model_ids[model.index()] as u32;
                let held = if info(books.number).is_some_and(|info| info.models.contains(&id)) {
                    Held::Yes
                } else {
                    Held::No
                };
                books.update(model, owner.profile(model).pages, |slot| slot.held = held);
                self.events.push_back(Event::ResidencyChanged(gpu, model));
            }
        }
        true
    }

    pub(super) fn read_facts(&mut self, gpu: GpuId, place: Place, facts: &[Fact]) {
        let kept = &mut self.gpus[gpu.index()].facts;
        for Fact { key, value } in facts {
            let key = printable(key, FACT_CHARS);
            if kept.len() < MAX_FACTS || kept.contains_key(&key) {
                kept.insert(key, printable(value, FACT_CHARS));
            }
        }
        self.judge.facts_read(gpu, place, kept, self.now);
    }
}
