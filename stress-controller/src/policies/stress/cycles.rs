//! Ends a run once every model has been loaded and evicted often enough on every GPU.

use std::time::Duration;

use super::Stress;
use crate::{
    engine::Context,
    types::{ActionKind, Completion, GpuId, ModelId, Outcome, Refused, Time},
};

/// How long a run measures if none of its workers loads and evicts.
const WITHOUT_CHURN: Duration = Duration::from_secs(10);

type Cx<'a, 'b> = &'a mut Context<'b, Stress>;

#[derive(Debug)]
struct CycleCount {
    /// For each model: its cycles, and whether it is in one that began after the warm-up.
    models: Vec<(u32, bool)>,
    unfinished: usize,
    given_up: Vec<ModelId>,
    /// From then on the run does not wait for it, since it is gone or cannot load.
    excused_from: Time,
}

#[derive(Debug)]
pub(super) struct Cycles {
    wanted: u32,
    gpus: Vec<Option<CycleCount>>,
}

impl Cycles {
    pub fn new(wanted: u32) -> Self {
        Self { wanted, gpus: Vec::new() }
    }

    pub fn gpu_ready(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        self.gpus.resize_with(cx.gpus().len(), || None);
        let is_fixed = |model| cx.gpu(gpu).can_load() && !cx.gpu(gpu).can_move(model);
        let had = |model| (if is_fixed(model) { self.wanted } else { 0 }, false);
        let progress = self.gpus[gpu.index()].get_or_insert_with(|| CycleCount {
            models: cx.models().map(had).collect(),
            unfinished: cx.models().filter(|&model| !is_fixed(model)).count(),
            given_up: Vec::new(),
            excused_from: Time::MAX,
        });
        progress.excused_from = Time::MAX;
        if cx.gpu(gpu).can_load() {
            return Ok(());
        }
        cx.note(format!(
            "a worker that does not load has no cycles, and gets {WITHOUT_CHURN:?} of Infers"
        ));
        self.excuse(cx, gpu, cx.measured_from() + WITHOUT_CHURN)
    }

    pub fn gpu_lost(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        self.excuse(cx, gpu, cx.now() + cx.timeout())
    }

    fn excuse(&mut self, cx: Cx, gpu: GpuId, from: Time) -> Result<(), Refused> {
        if let Some(Some(progress)) = self.gpus.get_mut(gpu.index()) {
            progress.excused_from = from;
        }
        let check = |stress: &mut Stress, cx: Cx| {
            stress.cycles.iter().for_each(|cycles| cycles.check(cx));
            Ok(())
        };
        cx.set_timer_then(from, check).map(drop)
    }

    /// A load that fails counts as a cycle, or a broken model would hold the run for ever.
    pub fn moved(&mut self, cx: Cx, done: &Completion) {
        let Some(Some(progress)) = self.gpus.get_mut(done.gpu().index()) else { return };
        let (cycles, is_in_one) = &mut progress.models[done.model().index()];
        let is_load = done.kind() == ActionKind::LoadWeights;
        if is_load {
            *is_in_one = cx.now() >= cx.measured_from();
        }
        // One that will not unload is never loaded again, so each try counts.
        let has_failed = !done.is_ok() && done.outcome() != Outcome::Lost;
        if has_failed || (done.is_ok() && !is_load && *is_in_one) {
            let was_unfinished = *cycles < self.wanted;
            (*cycles, *is_in_one) = (cycles.saturating_add(1), false);
            // Each further try on a server would take minutes.
            if done.outcome() == Outcome::TimedOut && cx.gpu(done.gpu()).is_server() {
                *cycles = self.wanted.max(*cycles);
                progress.given_up.push(done.model());
                let name = cx.model_path(done.model());
                cx.note(format!(
                    "{name:?} is given up, since a load or an unload of it did not end"
                ));
            }
            if was_unfinished && *cycles >= self.wanted {
                progress.unfinished -= 1;
            }
            if progress.unfinished == 0 {
                self.check(cx);
            }
        }
    }

    pub fn given_up(&self, gpu: GpuId) -> &[ModelId] {
        self.gpus.get(gpu.index()).and_then(Option::as_ref).map_or(&[], |it| &it.given_up)
    }

    pub fn check(&self, cx: Cx) {
        let is_done = |gpu: &CycleCount| gpu.unfinished == 0 || cx.now() >= gpu.excused_from;
        if self.gpus.iter().flatten().all(is_done) {
            cx.finish();
        }
    }

    pub fn stopping(&self, cx: Cx) {
        if let Some(gpu) = cx.gpus().find(|&gpu| !cx.gpu(gpu).can_load()) {
            let worker = cx.gpu(gpu).worker();
            cx.mark_incomplete(format!("{worker} does not load and unload, so it had no cycles"));
        }
        let least =
            self.gpus.iter().flatten().flat_map(|gpu| &gpu.models).map(|&(cycles, _)| cycles).min();
        if let Some(least) = least.filter(|&least| least < self.wanted) {
            cx.mark_incomplete(format!(
                "a model had been through {least} of its {} cycles",
                self.wanted
            ));
        }
    }
}
