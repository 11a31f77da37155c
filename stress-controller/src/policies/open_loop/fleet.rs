//! Which requests wait for each model, and which GPUs hold it.
//!
//! A request is given to a GPU only when that has room in its window, so one that stalls holds up
//! no more than its window. It follows that while a model has a queue, all its holders are full.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use slab::Slab;

use super::{Cx, builder::Options};
use crate::types::{Content, GpuId, MAX_OUTSTANDING, ModelId, Refused, Request, Residency, Time};

/// How many of the longest-waiting models a review considers loading.
const REVIEWED_MODELS: usize = 64;
/// An LLM server batches and queues for itself, so holding requests back would hide what it can do.
const LLM_WINDOW: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
pub(super) struct Waiting {
    pub due: Time,
    pub lag: Duration,
    pub is_cold: bool,
    pub content: Content,
}

impl Waiting {
    pub fn end(self, cx: Cx, fate: impl FnOnce(Time) -> Request) {
        cx.record(fate(self.due).cold_start(self.is_cold).lag(self.lag));
    }
}

#[derive(Debug, Default)]
pub(super) struct Model {
    pub queue: VecDeque<Waiting>,
    pub holders: Vec<GpuId>,
    /// Where the search for the least loaded holder starts, so that equals take turns.
    pub next_holder: usize,
    pub loads: usize,
    pub is_unplaced: bool,
    /// It is not considered for a further GPU before this.
    pub spread_from: Time,
    /// The median of how much longer its Infers take than their profiles say.
    pub overhead: Duration,
}

#[derive(Debug, Default)]
pub(super) struct GpuQueue {
    pub held: Vec<ModelId>,
    /// By model.
    pub last_used: Vec<Time>,
    /// The profiled time of its outstanding Infers, and when the first of them began.
    pub work: Duration,
    pub working_since: Time,
    pub load_backoff: Duration,
    pub loads_from: Time,
    /// What it has yet to preload, last first.
    pub preloads: Vec<ModelId>,
}

/// An outstanding Infer.
#[derive(Debug)]
pub(super) struct Flight {
    pub requests: Vec<Waiting>,
    pub exec: Duration,
    pub expected: Time,
}

#[derive(Debug)]
pub(super) struct Placement {
    pub options: Options,
    pub models: Vec<Model>,
    pub cards: Vec<GpuQueue>,
    pub ready: Vec<GpuId>,
    /// Where the search for a GPU to load on starts.
    pub next_ready: usize,
    /// The models that have a queue, by when its first request was due.
    pub waiting: BTreeSet<(Time, ModelId)>,
    /// Models that no GPU holds, and that none could load when they were asked for.
    pub unplaced: VecDeque<ModelId>,
    pub flights: Slab<Flight>,
    /// Emptied batches, kept for their memory.
    pub spare_batches: Vec<Vec<Waiting>>,
    pub loads: usize,
    backlog: u32,
}

impl Placement {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            models: Vec::new(),
            cards: Vec::new(),
            ready: Vec::new(),
            next_ready: 0,
            waiting: BTreeSet::new(),
            unplaced: VecDeque::new(),
            flights: Slab::new(),
            spare_batches: Vec::new(),
            loads: 0,
            backlog: 0,
        }
    }

    pub fn begin(&mut self, cx: Cx) {
        self.models.resize_with(cx.models().len(), Model::default);
        let share = cx.share().end - cx.share().start;
        self.options.max_backlog = (f64::from(self.options.max_backlog) * share).ceil() as u32;
        if !self.options.is_max_infers_given && cx.gpus().any(|gpu| cx.gpu(gpu).is_llm()) {
            let share = MAX_OUTSTANDING / 2 / cx.gpus().len();
            self.options.max_infers = LLM_WINDOW.min(share) as u32;
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    pub fn is_loading(&self) -> bool {
        self.loads > 0
    }

    pub fn add(&mut self, cx: Cx, gpu: GpuId, preloads: bool) {
        self.cards.resize_with(cx.gpus().len(), GpuQueue::default);
        let card = &mut self.cards[gpu.index()];
        card.last_used = vec![Time::ZERO; self.models.len()];
        if preloads {
            // Its own share first, so that the fleet holds as many different models as it can.
            let is_own = |model: &ModelId| model.index() % cx.gpus().len() == gpu.index();
            card.preloads = cx.models().collect();
            card.preloads.sort_by_key(|model| (is_own(model), std::cmp::Reverse(*model)));
        }
        self.ready.push(gpu);
        for model in cx.models() {
            if cx.gpu(gpu).residency(model) == Residency::Resident {
                self.cards[gpu.index()].held.push(model);
                self.models[model.index()].holders.push(gpu);
            }
        }
        let exec = |model| Some((cx.gpu(gpu).profile(model).exec_time(1)?, model));
        if let Some((slo, (exec, model))) =
            self.options.slos.whole.zip(cx.models().filter_map(exec).max())
            && exec > slo
        {
            let path = cx.model_path(model);
            cx.note(format!(
                "{path} takes {exec:.2?} by its profile, so it cannot meet an SLO of {slo:?}"
            ));
        }
    }

    pub fn remove(&mut self, gpu: GpuId) {
        self.ready.retain(|&ready| ready != gpu);
        for model in self.cards.get_mut(gpu.index()).map(std::mem::take).unwrap_or_default().held {
            self.models[model.index()].holders.retain(|&holder| holder != gpu);
        }
    }

    pub fn stop_preloading(&mut self) {
        self.cards.iter_mut().for_each(|card| card.preloads.clear());
    }

    /// Brings the lists of who holds what into line with the controller's records.
    pub fn refile(&mut self, cx: Cx, gpu: GpuId, model: ModelId) {
        // A GPU that has not been added yet is filed when it is.
        let card = self.cards.get_mut(gpu.index()).filter(|card| !card.last_used.is_empty());
        let Some(card) = card else { return };
        let holders = &mut self.models[model.index()].holders;
        let is_held = cx.gpu(gpu).residency(model) == Residency::Resident;
        match card.held.iter().position(|&held| held == model) {
            None if is_held => {
                card.held.push(model);
                card.last_used[model.index()] = cx.now();
                holders.push(gpu);
            }
            Some(index) if !is_held => {
                card.held.swap_remove(index);
                holders.retain(|&holder| holder != gpu);
            }
            _ => {}
        }
    }

    pub fn arrive(
        &mut self,
        cx: Cx,
        due: Time,
        model: ModelId,
        content: Content,
    ) -> Result<(), Refused> {
        cx.announce_request(due);
        let state = &mut self.models[model.index()];
        let request =
            Waiting { due, lag: cx.now() - due, is_cold: state.holders.is_empty(), content };
        if self.backlog >= self.options.max_backlog {
            request.end(cx, Request::dropped);
            return Ok(());
        }
        self.backlog += 1;
        state.queue.push_back(request);
        if state.queue.len() == 1 {
            self.waiting.insert((due, model));
            if let Some(gpu) = self.least_loaded_holder(cx, model) {
                self.send_batch(cx, gpu, model)?;
            }
        }
        self.consider_loading(cx, model)
    }

    /// Removes the first `count` of a model's queue, and hands them to `each`.
    pub fn take(&mut self, model: ModelId, count: usize, each: impl FnMut(Waiting)) {
        let queue = &mut self.models[model.index()].queue;
        let Some(first) = queue.front().filter(|_| count > 0) else { return };
        self.waiting.remove(&(first.due, model));
        queue.drain(..count).for_each(each);
        self.waiting.extend(queue.front().map(|first| (first.due, model)));
        self.backlog -= count as u32;
    }

    pub fn shed_older_than(&mut self, cx: Cx, time: Time) {
        while let Some(&(_, model)) = self.waiting.first().filter(|(due, _)| *due < time) {
            let queue = &self.models[model.index()].queue;
            let count = queue.iter().take_while(|request| request.due < time).count();
            self.take(model, count, |request| request.end(cx, Request::shed));
        }
    }

    /// Sheds what has waited too long, and tries again for loads that found no place.
    pub fn review(&mut self, cx: Cx) -> Result<(), Refused> {
        let slos = self.options.slos.whole.into_iter().chain(self.options.slos.ttft);
        let time_limit = slos.fold(cx.timeout(), Duration::min);
        self.shed_older_than(cx, cx.now() - time_limit);
        let oldest: Vec<_> =
            self.waiting.iter().take(REVIEWED_MODELS).map(|entry| entry.1).collect();
        oldest.into_iter().try_for_each(|model| self.consider_loading(cx, model))
    }

    /// Gives a GPU whatever it has room for. Loads go first, since they need idle models to evict.
    pub fn put_to_work(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        if !cx.gpu(gpu).is_ready() || gpu.index() >= self.cards.len() {
            return Ok(());
        }
        self.preload(cx, gpu)?;
        self.load_unplaced(cx, gpu)?;
        self.fill_window(cx, gpu)
    }
}
