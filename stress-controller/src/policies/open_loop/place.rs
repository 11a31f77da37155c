//! Decides when a model is loaded, on which GPU, and what makes way for it.

use std::time::Duration;

use super::{Cx, View, fleet::Placement};
use crate::types::{Action, ActionKind, Completion, GpuId, ModelId, Refused, Residency};

/// In a larger fleet a load goes to the best of this many GPUs, taken in turn.
const CANDIDATES: usize = 64;
/// How often a model that has a queue is considered for a further GPU.
const SPREAD_EVERY: Duration = Duration::from_micros(500);
/// Stands in for the load time of a model that has no profile.
const USUAL_LOAD_TIME: Duration = Duration::from_millis(100);
const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// A server runs a load beside an unload, so one with little room must finish the unload first.
fn is_making_room(cx: View, gpu: GpuId) -> bool {
    let view = cx.gpu(gpu);
    view.most_models().is_some()
        && cx.models().any(|model| view.residency(model) == Residency::Evicting)
}

impl Placement {
    /// Loads a model that has a queue, if no GPU holds it or another could help those that do.
    pub fn consider_loading(&mut self, cx: Cx, model: ModelId) -> Result<(), Refused> {
        let state = &mut self.models[model.index()];
        let Some(first) = state.queue.front() else { return Ok(()) };
        let (holders, waited) = (state.holders.len(), cx.now() - first.due);
        // The holders at most double with each round of loads.
        let has_enough = state.loads >= holders.clamp(1, state.queue.len())
            || holders + state.loads >= self.ready.len();
        if has_enough || cx.now() < state.spread_from {
            return Ok(());
        }
        state.spread_from = cx.now() + SPREAD_EVERY;

        let count = self.ready.len();
        let candidates =
            (0..count.min(CANDIDATES)).map(|step| self.ready[(self.next_ready + step) % count]);
        let mut ranked: Vec<_> = candidates
            .filter(|&gpu| self.may_load(cx, gpu, model))
            .filter_map(|gpu| {
                let (view, must_evict) = (cx.gpu(gpu), !self.has_room(cx, gpu, model, 0, 0));
                // A short queue is chance, and not worth another model's place.
                let load_time = view.profile(model).load_time().unwrap_or(USUAL_LOAD_TIME);
                let time_limit =
                    self.options.slos.whole.map_or(load_time, |slo| load_time.min(slo / 4));
                let would_help = view.infers_outstanding() < self.options.max_infers
                    && (!must_evict || waited >= time_limit);
                let load = view.infers_outstanding() + view.loads_outstanding();
                let held = self.cards[gpu.index()].held.len();
                (holders == 0 || would_help).then_some(((must_evict, load, held), gpu))
            })
            .collect();
        self.next_ready =
            (self.next_ready + if count > CANDIDATES { CANDIDATES } else { 1 }) % count;
        ranked.sort_by_key(|&(rank, _)| rank);
        for (_, gpu) in ranked {
            if self.try_load(cx, gpu, model)? {
                return Ok(());
            }
        }
        let state = &mut self.models[model.index()];
        if holders == 0 && !std::mem::replace(&mut state.is_unplaced, true) {
            self.unplaced.push_back(model);
        }
        Ok(())
    }

    pub fn load_unplaced(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        while let Some(&model) = self.unplaced.front() {
            let state = &self.models[model.index()];
            let is_wanted = !state.queue.is_empty() && state.holders.len() + state.loads == 0;
            if is_wanted && !(self.may_load(cx, gpu, model) && self.try_load(cx, gpu, model)?) {
                break;
            }
            self.models[model.index()].is_unplaced = false;
            self.unplaced.pop_front();
        }
        Ok(())
    }

    pub fn preload(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        while cx.gpu(gpu).loads_outstanding() < self.options.max_loads
            && let Some(model) = self.cards[gpu.index()].preloads.pop()
        {
            if self.may_load(cx, gpu, model) && self.has_room(cx, gpu, model, 0, 0) {
                self.load(cx, gpu, model)?;
            }
        }
        Ok(())
    }

    fn may_load(&self, cx: View, gpu: GpuId, model: ModelId) -> bool {
        let view = cx.gpu(gpu);
        view.is_ready()
            && view.residency(model) == Residency::Absent
            && view.loads_outstanding() < self.options.max_loads
            && cx.now() >= self.cards[gpu.index()].loads_from
            && !is_making_room(cx, gpu)
    }

    /// Whether the model would fit after evicting so many models, of so many pages.
    fn has_room(&self, cx: View, gpu: GpuId, model: ModelId, evicted: usize, pages: u32) -> bool {
        let view = cx.gpu(gpu);
        let held = self.cards[gpu.index()].held.len() + view.loads_outstanding() as usize - evicted;
        let needed = view.profile(model).pages().unwrap_or(0);
        // An empty cache is always tried, since it may have more room than it last did.
        held == 0
            || (held < self.options.max_resident as usize
                && view.most_models().is_none_or(|most| held < most as usize)
                && view.free_pages().is_none_or(|free| needed <= free.saturating_add(pages)))
    }

    /// Loads it if there is room, or if evicting idle models makes enough. Otherwise evicts none.
    fn try_load(&mut self, cx: Cx, gpu: GpuId, model: ModelId) -> Result<bool, Refused> {
        let (mut victims, mut pages) = (Vec::new(), 0);
        while !self.has_room(cx, gpu, model, victims.len(), pages) {
            let (view, card) = (cx.gpu(gpu), &self.cards[gpu.index()]);
            let is_idle = |held: &&ModelId| {
                view.infers_outstanding_of(**held) == 0
                    && self.models[held.index()].queue.is_empty()
                    && !victims.contains(*held)
                    && view.can_move(**held)
            };
            let oldest =
                card.held.iter().filter(is_idle).min_by_key(|held| card.last_used[held.index()]);
            let Some(&victim) = oldest.filter(|_| self.options.evicts) else { return Ok(false) };
            pages += view.profile(victim).pages().unwrap_or(0);
            victims.push(victim);
        }
        // A large model that was picked late can make a small one's eviction needless.
        for index in (0..victims.len()).rev() {
            let without = pages - cx.gpu(gpu).profile(victims[index]).pages().unwrap_or(0);
            if self.has_room(cx, gpu, model, victims.len() - 1, without) {
                victims.remove(index);
                pages = without;
            }
        }
        for victim in victims {
            cx.submit(gpu, Action::evict(victim))?;
            self.refile(cx, gpu, victim);
        }
        // Then a review sends the load.
        if is_making_room(cx, gpu) { Ok(true) } else { self.load(cx, gpu, model).map(|()| true) }
    }

    fn load(&mut self, cx: Cx, gpu: GpuId, model: ModelId) -> Result<(), Refused> {
        cx.submit(gpu, Action::load(model))?;
        self.models[model.index()].loads += 1;
        self.loads += 1;
        Ok(())
    }

    /// A load or an evict ended.
    pub fn move_ended(&mut self, cx: Cx, done: &Completion) {
        let is_load = done.kind() == ActionKind::LoadWeights;
        self.models[done.model().index()].loads -= usize::from(is_load);
        self.loads -= usize::from(is_load);
        self.refile(cx, done.gpu(), done.model());
        let card = &mut self.cards[done.gpu().index()];
        if !done.is_ok() {
            card.load_backoff = (2 * card.load_backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            card.loads_from = cx.now() + card.load_backoff;
            card.preloads.clear();
        } else if is_load {
            card.load_backoff = Duration::ZERO;
        }
    }
}
