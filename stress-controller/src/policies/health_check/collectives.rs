//! One thread's part in the tests that join cards, which follow the timed steps.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use gpu_health::{
    Facts,
    collective::{Message, Order, Planner, Reply},
};
use parking_lot::Mutex;

use super::{Cx, load_test, rounds::Rounds};
use crate::{
    settings::Test,
    types::{Capabilities, Completion, GpuId, ModelId, Outcome, Refused, Residency, Time},
};

/// For a worker to end what has hung, and say so.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub(super) struct Collectives {
    /// Made by the first fork, so that a check that was cloned before its run shares nothing.
    shared: Option<Arc<Mutex<Shared>>>,
    pub models: Vec<(Test, ModelId)>,
    /// The GPUs whose latest action got no result.
    hung: HashSet<GpuId>,
    /// This thread's, once they have been added to the plan.
    nodes: Option<BTreeMap<String, Node>>,
    /// Until when it waits for the cards to say whether they can take part.
    facts_due: Option<Time>,
    rounds_recorded: usize,
}

#[derive(Debug, Default)]
struct Shared {
    forks: usize,
    advanced_at: Time,
    /// Each worker's cards, from the threads that have come to the end of the timed steps.
    arrived: Vec<Vec<(String, Cards)>>,
    rounds: Option<Rounds>,
}

type Cards = Vec<(u32, Facts, bool)>;

#[derive(Clone, Debug, Default)]
struct Node {
    gpus: BTreeMap<u32, GpuId>,
    /// The one that takes the node's orders.
    leader: Option<GpuId>,
    /// An order that waits for its model to be loaded, with its time limit, until that time.
    waiting: Option<(Test, Order, Duration, Time)>,
}

impl Collectives {
    pub fn fork(&mut self) {
        self.shared.get_or_insert_default().lock().forks += 1;
    }

    pub fn completed(&mut self, done: &Completion) {
        if done.outcome() == Outcome::TimedOut {
            self.hung.insert(done.gpu());
        } else if !self.hung.is_empty() && done.is_ok() {
            self.hung.remove(&done.gpu());
        }
    }

    /// Called now and then once the timed steps are over. It finishes the run.
    pub fn pump(
        &mut self,
        cx: Cx,
        measure: Duration,
        is_given_work: impl Fn(GpuId) -> bool,
    ) -> Result<(), Refused> {
        let shared = self.shared.get_or_insert_default().clone();
        let shared = &mut *shared.lock();
        // Once a tick, before any thread adds to it, so that their order changes nothing.
        if shared.advanced_at < cx.now() {
            shared.advanced_at = cx.now();
            if shared.rounds.is_none() && shared.arrived.len() > shared.forks {
                shared.rounds = Some(begin(cx, std::mem::take(&mut shared.arrived), measure));
            }
            shared.rounds.iter_mut().for_each(Rounds::advance);
        }
        // The facts from before a test was registered say nothing of it.
        let facts_due = *self.facts_due.get_or_insert_with(|| {
            cx.engine.refresh_facts();
            cx.now() + cx.timeout()
        });
        let has_said = |gpu| {
            let facts = Facts::from_iter(cx.gpu(gpu).facts());
            let is_out = !cx.gpu(gpu).is_ready() || !is_given_work(gpu) || facts.lost.is_some();
            is_out || self.models.iter().all(|(test, _)| facts.tests.contains_key(test))
        };
        let is_idle = |gpu| cx.gpu(gpu).infers_outstanding() + cx.gpu(gpu).loads_outstanding() == 0;
        if self.nodes.is_none()
            && cx.gpus().all(is_idle)
            && (cx.now() >= facts_due || cx.gpus().all(has_said))
        {
            shared.arrived.push(self.list_nodes(cx, is_given_work));
        }
        let (Some(rounds), Some(nodes)) = (&mut shared.rounds, &mut self.nodes) else {
            return Ok(());
        };

        for (gpu, reply) in std::mem::take(&mut cx.engine.out.collective_replies) {
            let read = |bytes: bytes::Bytes| {
                Reply::decode(&bytes)
                    .map_err(|error| format!("its worker's reply cannot be read: {error}"))
            };
            rounds.replies.insert(cx.gpu(gpu).worker().into(), reply.and_then(read));
        }
        if std::mem::replace(&mut self.rounds_recorded, rounds.ended) < rounds.ended {
            for (worker, test, seen) in rounds.planner.evidence() {
                if let Some(&gpu) = nodes.get(worker).and_then(|it| it.gpus.get(seen.gpus.first()?))
                {
                    cx.engine.record_collectives(gpu, test, seen.clone());
                }
            }
        }
        if rounds.is_over {
            cx.finish();
        }
        for (worker, node) in nodes {
            if let Some((test, order, limit)) = rounds.orders.remove(worker) {
                node.waiting = Some((test, order, limit, cx.now() + cx.timeout()));
            }
            if let Some(why) = node.send(cx, &self.models)? {
                node.waiting = None;
                rounds.replies.insert(worker.clone(), Err(why.into()));
            }
        }
        Ok(())
    }

    fn list_nodes(
        &mut self,
        cx: Cx,
        is_given_work: impl Fn(GpuId) -> bool,
    ) -> Vec<(String, Cards)> {
        let nodes = self.nodes.insert(BTreeMap::new());
        for (gpu, card) in cx.gpus().map(|gpu| (gpu, cx.gpu(gpu))) {
            nodes.entry(card.worker().into()).or_default().gpus.insert(card.number(), gpu);
        }
        let list = |(worker, node): (&String, &mut Node)| {
            let card = |(&number, &gpu): (&u32, &GpuId)| {
                let facts = Facts::from_iter(cx.gpu(gpu).facts());
                let is_working =
                    cx.gpu(gpu).is_ready() && facts.lost.is_none() && !self.hung.contains(&gpu);
                (number, facts, is_working && is_given_work(gpu))
            };
            let cards = Vec::from_iter(node.gpus.iter().map(card));
            node.leader = cards.iter().find(|card| card.2).map(|card| node.gpus[&card.0]);
            (worker.clone(), cards)
        };
        nodes.iter_mut().map(list).collect()
    }
}

fn begin(cx: Cx, arrived: Vec<Vec<(String, Cards)>>, measure: Duration) -> Rounds {
    let settings = &cx.engine.settings;
    let baseline = settings.baseline.for_models(&settings.models);
    let mut planner = Planner::new(settings.standard(&Capabilities::WORKER), baseline);
    let mut nodes = Vec::from_iter(arrived.into_iter().flatten());
    // Nodes whose names are next to each other are the likeliest to share a switch.
    nodes.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    nodes.into_iter().for_each(|(worker, cards)| planner.add(&worker, cards));
    Rounds::new(planner, measure, cx.timeout())
}

impl Node {
    /// Sends the order that waits, if it can. Returns why not, if it never will.
    fn send(
        &mut self,
        cx: Cx,
        models: &[(Test, ModelId)],
    ) -> Result<Option<&'static str>, Refused> {
        let Some((test, order, limit, until)) = &self.waiting else { return Ok(None) };
        let model = models.iter().find(|known| known.0 == *test).map(|known| known.1);
        let Some((gpu, model)) = self.leader.filter(|&gpu| cx.gpu(gpu).is_ready()).zip(model)
        else {
            return Ok(Some("its connection ended"));
        };
        match cx.gpu(gpu).residency(model) {
            Residency::Resident => {
                cx.engine.send_collective(gpu, model, order.encode().into(), *limit + GRACE);
                self.waiting = None;
            }
            _ if cx.now() > *until => return Ok(Some("its model could not be loaded")),
            Residency::Absent => load_test(cx, gpu, model)?,
            _ => {}
        }
        Ok(None)
    }
}
