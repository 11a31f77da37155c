//! Turns waiting requests into Infers, and their results into met and missed.

use std::time::Duration;

use super::{
    Cx,
    fleet::{Flight, Placement},
};
use crate::types::{Action, Completion, GpuId, ModelId, Refused, Request, Residency, Time};

/// The least by which one Infer moves the estimate of the overhead.
const OVERHEAD_STEP: Duration = Duration::from_micros(5);

impl Placement {
    /// Of those with room in their window, the one that will be free first.
    pub fn least_loaded_holder(&mut self, cx: Cx, model: ModelId) -> Option<GpuId> {
        let state = &mut self.models[model.index()];
        let count = state.holders.len();
        let mut best = None;
        for index in (0..count).map(|step| (state.next_holder + step) % count) {
            let gpu = state.holders[index];
            let (view, card) = (cx.gpu(gpu), &self.cards[gpu.index()]);
            let infers = view.infers_outstanding();
            if !view.is_ready() || infers >= self.options.max_infers {
                continue;
            }
            let load = ((card.working_since + card.work) - cx.now(), infers);
            if best.is_none_or(|(least, _)| load < least) {
                best = Some((load, index));
            }
            if infers == 0 {
                break;
            }
        }
        let (_, index) = best?;
        state.next_holder = index + 1;
        Some(state.holders[index])
    }

    pub fn fill_window(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        while cx.gpu(gpu).infers_outstanding() < self.options.max_infers
            && let Some(model) = self.longest_waiting(cx, gpu)
        {
            self.send_batch(cx, gpu, model)?;
        }
        Ok(())
    }

    /// Among the models that this GPU holds. It walks whichever list is shorter.
    fn longest_waiting(&self, cx: Cx, gpu: GpuId) -> Option<ModelId> {
        let (held, view) = (&self.cards[gpu.index()].held, cx.gpu(gpu));
        if self.waiting.len() <= held.len() {
            let mut models = self.waiting.iter().map(|&(_, model)| model);
            return models.find(|&model| view.residency(model) == Residency::Resident);
        }
        let first = |&model: &ModelId| Some((self.models[model.index()].queue.front()?.due, model));
        held.iter().filter_map(first).min().map(|(_, model)| model)
    }

    /// Sheds the requests that cannot make it, and sends the next batch of the rest.
    pub fn send_batch(&mut self, cx: Cx, gpu: GpuId, model: ModelId) -> Result<(), Refused> {
        let card = &self.cards[gpu.index()];
        let start = cx.now().max(card.working_since + card.work);
        let (hopeless, size) = self.plan_batch(cx, gpu, model, start);
        self.take(model, hopeless, |request| request.end(cx, Request::shed));
        let Some(first) = self.models[model.index()].queue.front() else { return Ok(()) };

        let exec = cx.gpu(gpu).profile(model).exec_time(size as u32).unwrap_or_default();
        let action = Action::infer(model).batch(size as u32).tag(self.flights.vacant_key() as u64);
        let mut action = match self.options.slos.whole {
            Some(slo) => action.latest(first.due + slo - exec).may_be_late(),
            None => action,
        };
        if cx.gpu(gpu).is_llm() {
            action = first.content.lengths.prompt.into_iter().fold(action, Action::prompt_tokens);
            action = first.content.lengths.output.into_iter().fold(action, Action::output_tokens);
            action = first.content.prompt.into_iter().fold(action, Action::trace_prompt);
            action = action.due(first.due);
        }
        cx.submit(gpu, action)?;
        let mut requests = self.spare_batches.pop().unwrap_or_default();
        self.take(model, size, |request| requests.push(request));
        self.flights.insert(Flight { requests, exec, expected: start + exec });
        let card = &mut self.cards[gpu.index()];
        if cx.gpu(gpu).infers_outstanding() == 1 {
            card.working_since = cx.now();
        }
        card.work += exec;
        Ok(())
    }

    /// How many to shed from the front of the queue, and how many of the next to send.
    fn plan_batch(&self, cx: Cx, gpu: GpuId, model: ModelId, start: Time) -> (usize, usize) {
        let (state, view) = (&self.models[model.index()], cx.gpu(gpu));
        let (queue, profile) = (&state.queue, view.profile(model));
        let largest = self.options.batch.min(profile.batch_sizes().last().unwrap_or(1)) as usize;
        let Some(slo) = self.options.slos.whole else { return (0, queue.len().min(largest)) };
        let exec = |size: usize| profile.exec_time(size as u32).unwrap_or_default();

        for first in 0..queue.len() {
            let (deadline, rest) = (queue[first].due + slo, queue.len() - first);
            // An idle GPU tries the last request regardless, or a high estimate would never fall.
            let is_last_try = rest == 1 && view.infers_outstanding() == 0;
            let start = if is_last_try { start } else { start + state.overhead };
            if start + exec(1) > deadline {
                continue;
            }
            let full = rest.min(largest);
            let size = (2..=full).rev().find(|&size| start + exec(size) <= deadline).unwrap_or(1);
            // Cutting a batch short for its oldest request is no use if the next must be shorter
            // still. Under overload that would leave every batch at size 1.
            let next_ends = start + exec(size) + exec(size.min(rest - size));
            if size == full || next_ends <= queue[first + size].due + slo {
                return (first, size);
            }
        }
        (queue.len(), 0)
    }

    pub fn infer_ended(&mut self, cx: Cx, done: &Completion) {
        let Flight { mut requests, exec, expected } = self.flights.remove(done.tag() as usize);
        let (now, card) = (cx.now(), &mut self.cards[done.gpu().index()]);
        (card.work, card.working_since) = (card.work.saturating_sub(exec), now);
        if let Some(last_used) = card.last_used.get_mut(done.model().index()) {
            *last_used = now;
        }
        // One answer's time says little of the next, whose length is its own.
        if done.is_ok() && !cx.gpu(done.gpu()).is_llm() {
            // Fixed steps towards each sample settle at the median, which a stall hardly moves.
            let overhead = &mut self.models[done.model().index()].overhead;
            let step = (*overhead / 8).max(OVERHEAD_STEP);
            *overhead = (now - expected).clamp(overhead.saturating_sub(step), *overhead + step);
        }
        for request in requests.drain(..) {
            request.end(cx, |due| self.options.slos.judge(due, done));
        }
        self.spare_batches.push(requests);
    }
}
