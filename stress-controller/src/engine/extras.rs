//! What only some links tell: counters, memory, digests, and Infers that run side by side.

use std::{sync::Arc, time::Duration};

use clockwork_proto::ActionKind;

use super::{
    Engine,
    pending::{Pending, Work},
    schedule::Phase,
};
use crate::{
    collector::GpuEntry,
    detectors::{Incident, Period, Served, Unload},
    stats::Sample,
    types::{Answered, Counted, Extras, ModelId, Readings, Residency, Time},
};

impl Engine {
    pub(super) fn served(
        &mut self,
        action: &Pending,
        sample: Sample,
        waiting_since: Time,
        tokens: Option<Arc<Answered>>,
    ) {
        let (gpu, entry) = (sample.gpu, sample.entry);
        let (lanes, since) = (&self.gpus[gpu.index()].lanes, waiting_since.max(action.submitted));
        // A stream shows life with each token, and may have waited since before the last one ended.
        let stream = tokens.as_ref().and_then(|answer| answer.stream.as_ref());
        let (since, waited) =
            stream.map_or((since, self.now - since), |it| (action.submitted, it.silence));
        let served = Served {
            sample,
            tokens,
            period: match self.schedule.phase {
                Phase::WarmingUp => Period::WarmUp,
                Phase::Measuring => Period::Measured,
                _ => Period::Drain,
            },
            waited: if self.schedule.can_blame(since, self.now) { waited } else { Duration::ZERO },
            concurrency: lanes.infer.outstanding + 1,
            beside_move: lanes.load.outstanding > 0 || lanes.load.waiting_since > action.submitted,
        };
        let measured = self.schedule.measured_from..=self.schedule.measured_until;
        self.write_of(gpu, GpuEntry::Served { served, measured });
        if sample.kind == ActionKind::LoadWeights {
            self.write_of(gpu, GpuEntry::LoadEnded { entry });
        }
    }

    #[cold]
    pub(super) fn read_extras(
        &mut self,
        action: &Pending,
        work: Work,
        is_done: bool,
        extras: Extras,
    ) {
        extras.notes.iter().for_each(|note| self.journal.note(note));
        let state = &mut self.gpus[work.gpu.index()];
        state.models_overlap |= extras.models_overlap;
        state.slots[work.model.index()].takes_no_infers |= extras.takes_no_infers;
        let entry = self.workload.models[work.model.index()];
        if let Some(digest) = extras.digest {
            self.write_of(work.gpu, GpuEntry::Digest { entry, batch: work.batch, digest });
        }
        if let Some(counted) = &extras.counted {
            self.counted(action.worker, entry, counted);
        }
        if is_done && action.kind == ActionKind::EvictWeights {
            let missed =
                |problem| self.journal.note(&format!("a sample of memory was missed: {problem}"));
            let readings = extras.memory.and_then(|memory| memory.map_err(missed).ok());
            self.unloaded(work, readings);
        }
    }

    fn unloaded(
        &mut self,
        Work { gpu, model, load_changes, .. }: Work,
        readings: Option<[Readings; 2]>,
    ) {
        let (view, entry) = (self.gpu(gpu), self.workload.models[model.index()]);
        let others =
            (0..self.workload.models.len() as u32).map(ModelId).filter(|&other| other != model);
        let (mut resident, mut is_alone) = (Vec::new(), view.state.load_changes == load_changes);
        for other in others {
            match view.residency(other) {
                Residency::Resident => resident.push(other.0),
                Residency::Absent => {}
                _ => is_alone = false,
            }
        }
        let unload = Unload { gpu, entry, readings, resident, is_alone };
        self.write_of(gpu, GpuEntry::Unloaded(Box::new(unload)));
    }

    /// What a worker with one GPU has counted for a model's latest Infers.
    pub fn counted(&mut self, worker: u32, entry: u32, counted: &Counted) {
        let gpu = self.workers[worker as usize].gpus.values().next();
        if let (Phase::Measuring, Some(&gpu)) = (self.schedule.phase, gpu) {
            self.write_of(gpu, GpuEntry::Counted { entry, counted: *counted });
        }
    }

    /// A worker is not as it was found.
    pub fn not_restored(&mut self, worker: u32, problem: String) {
        // A run that never started has no findings.
        if !self.schedule.has_started() {
            tracing::warn!(worker = self.workers[worker as usize].name, "{problem}");
        }
        self.journal.note(&problem);
        self.incident(self.workers.place_of(worker), Incident::NotRestored, problem);
    }
}
