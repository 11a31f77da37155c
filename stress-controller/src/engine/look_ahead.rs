//! Fetches what a batch of results will touch, so that its cache misses overlap.

use clockwork_io::prefetch;

use super::Session;
use crate::types::GpuId;

/// The records of fewer GPUs stay in the cache.
const LEAST_GPUS: usize = 256;
/// A result touches three of a GPU's slots, so fetching more than this many would cost more.
const MOST_SLOTS: usize = 64;

impl Session {
    #[inline]
    pub fn gains_by_looking_ahead(&self) -> bool {
        self.engine.gpus.len() >= LEAST_GPUS
    }

    /// The worker's results with these ids are next. It changes nothing but speed.
    #[inline]
    pub fn look_ahead(&mut self, worker: u32, ids: impl Iterator<Item = i32>) {
        let Self { engine, hooks } = self;
        let mut gpus: Vec<GpuId> = std::mem::take(&mut engine.gpus_ahead);
        gpus.clear();
        for id in ids {
            if let Some(work) = engine.pending.get_mut(id, worker).and_then(|it| it.work())
                && gpus.last() != Some(&work.gpu)
            {
                gpus.push(work.gpu);
                prefetch(&engine.gpus[work.gpu.index()]);
                engine.accumulator.prefetch_record(work.gpu);
            }
        }
        let session = &engine.workers[worker as usize];
        prefetch(&session.profiles[..session.profiles.len().min(1)]);
        prefetch(&session.model_ids[..session.model_ids.len().min(MOST_SLOTS)]);
        hooks.prefetch(&gpus);
        // By now the records have come, and with them the pointers to the rest.
        for &gpu in &gpus {
            let slots = &engine.gpus[gpu.index()].slots[..];
            if slots.len() <= MOST_SLOTS {
                prefetch(slots);
            }
            engine.accumulator.prefetch_sums(gpu);
        }
        engine.gpus_ahead = gpus;
    }
}
