//! Asks a ready worker for its state: to settle residency that is unknown, to refresh its cards'
//! facts, and to learn whether it is there at all.

use std::{sync::Arc, time::Duration};

use super::{
    Engine, Event,
    pending::{Pending, Purpose},
    residency::Held,
    worker::Connection,
};
use crate::{
    collector::{Entry, Facts, GpuEntry},
    types::{Ending, GpuId, Inventory, LinkFailure, ModelId, Outcome, Task, Time, printable},
};

/// A state is large, so questions that come close together share one.
const GATHER_FOR: Duration = Duration::from_millis(5);
/// However short the timeout, a worker gets this long before it is taken for dead.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FACTS: usize = 128;
const FACT_CHARS: usize = 200;

#[derive(Default)]
pub(super) struct Probe {
    is_out: bool,
    unknown: Vec<(GpuId, ModelId)>,
    asked: Vec<(GpuId, ModelId)>,
}

impl Engine {
    /// Has the worker asked whether it holds the model.
    pub(super) fn mark_unknown(&mut self, gpu: GpuId, model: ModelId, tell_policy: bool) {
        if !self.gpus[gpu.index()].is_ready {
            return;
        }
        let (worker, pages) = (self.gpus[gpu.index()].worker, self.gpu(gpu).profile(model).pages);
        self.gpus[gpu.index()].update(model, pages, |slot| slot.held = Held::Unknown);
        self.workers[worker as usize].probe.unknown.push((gpu, model));
        if tell_policy {
            self.out.events.push_back(Event::ResidencyChanged(gpu, model));
        }
        self.plan_probe(worker);
    }

    pub(super) fn plan_probe(&mut self, worker: u32) {
        let session = &self.workers[worker as usize];
        if !session.probe.is_out {
            let refresh = self.settings.facts_period(self.membership.gpus_in_run(self.gpus.len()));
            let wait = if session.probe.unknown.is_empty() { refresh } else { GATHER_FOR };
            self.workers.set_deadline(worker, session.deadline.min(self.now + wait));
        }
    }

    pub(super) fn send_probe(&mut self, worker: u32) {
        let session = &mut self.workers[worker as usize];
        if session.probe.is_out || !matches!(session.connection, Connection::Ready) {
            return;
        }
        (session.probe.is_out, session.deadline) = (true, Time::MAX);
        for (gpu, model) in session.probe.unknown.drain(..) {
            let slot = &mut self.gpus[gpu.index()].slots[model.index()];
            if slot.held == Held::Unknown {
                slot.held = Held::Asked;
                session.probe.asked.push((gpu, model));
            }
        }
        let wants_residency = !session.probe.asked.is_empty();
        let task = Task::Describe { wants_residency, wants_probe: false };
        self.send_own(worker, Purpose::Probe, self.settings.timeout.max(SHORTEST_TIMEOUT), task);
    }

    pub(super) fn probe_ended(
        &mut self,
        action: &Pending,
        outcome: Outcome,
        ending: Option<Ending>,
    ) {
        let (worker, session) = (action.worker, &mut self.workers[action.worker as usize]);
        if !matches!(session.connection, Connection::Ready) {
            return;
        }
        if outcome == Outcome::TimedOut && session.last_heard <= action.submitted {
            let reason =
                format!("nothing was heard from it for {:.1?}", self.now - session.last_heard);
            return self.drop_link(worker, LinkFailure::Silent(reason));
        }
        session.probe.is_out = false;
        let asked = std::mem::take(&mut session.probe.asked);
        let Some(Ending::Described(state)) = ending else { return self.ask_again(worker, asked) };
        if !self.read_state(worker, *state, asked) {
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
        self.workers.set_deadline(worker, self.now + SHORTEST_TIMEOUT);
        for (gpu, model) in asked {
            let slot = &mut self.gpus[gpu.index()].slots[model.index()];
            if slot.held == Held::Asked {
                slot.held = Held::Unknown;
                self.workers[worker as usize].probe.unknown.push((gpu, model));
            }
        }
    }

    /// Returns false if a GPU that was in use has vanished.
    fn read_state(
        &mut self,
        worker: u32,
        mut state: Inventory,
        asked: Vec<(GpuId, ModelId)>,
    ) -> bool {
        let listed = self.read_listing(worker, &mut state);
        let info = |number| listed.binary_search(&number).ok().map(|index| &state.gpus[index]);
        let gpus = self.workers[worker as usize].gpus.clone();
        for (number, gpu) in gpus {
            match info(number) {
                Some(info) => self.read_facts(gpu, &info.facts),
                None if self.gpus[gpu.index()].is_ready => return false,
                None => {}
            }
        }
        for (gpu, model) in asked {
            let (owner, device) = (&self.workers[worker as usize], &mut self.gpus[gpu.index()]);
            let slot = device.slots[model.index()];
            // An outstanding load or evict settles it, or leaves it unknown again, when it ends.
            if slot.held == Held::Asked && slot.moves == 0 {
                let id = owner.model_ids[model.index()];
                let held = if info(device.number).is_some_and(|info| info.resident.contains(&id)) {
                    Held::Yes
                } else {
                    Held::No
                };
                device.update(model, owner.profile(model).pages, |slot| slot.held = held);
                self.out.events.push_back(Event::ResidencyChanged(gpu, model));
            }
        }
        true
    }

    /// Puts the GPUs in order, and gives their numbers.
    pub(super) fn read_listing(&mut self, worker: u32, state: &mut Inventory) -> Vec<u32> {
        state.gpus.sort_by_key(|gpu| gpu.number);
        state.gpus.dedup_by_key(|gpu| gpu.number);
        let listed: Vec<_> = state.gpus.iter().map(|gpu| gpu.number).collect();
        self.write(Entry::Listed { worker: self.workers.first + worker, gpus: listed.clone() });
        listed
    }

    pub(super) fn read_facts(&mut self, gpu: GpuId, facts: &[(String, String)]) {
        let shown = |(key, value): &(String, String)| {
            (printable(key, FACT_CHARS), printable(value, FACT_CHARS))
        };
        let current: Facts = Arc::new(facts.iter().take(MAX_FACTS).map(shown).collect());
        let mut kept = current.clone();
        for (key, value) in self.gpus[gpu.index()].facts.iter() {
            if kept.len() < MAX_FACTS && !kept.contains_key(key) {
                Arc::make_mut(&mut kept).insert(key.clone(), value.clone());
            }
        }
        self.gpus[gpu.index()].facts = kept.clone();
        self.write_of(gpu, GpuEntry::Facts { current, kept });
    }
}
