//! Fetches what a batch of results will touch, so that its cache misses overlap.

use clockwork_io::prefetch;

use super::{Context, Session, session::Prefetch};
use crate::types::GpuId;

/// The records of so many results fit in the first cache.
pub(crate) const LOOK_AHEAD: u32 = 64;
/// The records of fewer GPUs stay in the cache.
const LEAST_GPUS: usize = 256;
/// A result touches three of a GPU's slots, so fetching more than this many would cost more.
const MOST_SLOTS: usize = 64;

impl<P> Context<'_, P> {
    pub(crate) fn prefetch_with(&mut self, prefetch: Prefetch<P>) {
        self.callbacks.prefetch = prefetch;
    }
}

impl Session {
    #[inline]
    pub fn gains_by_looking_ahead(&self) -> bool {
        self.engine.gpus.len() >= LEAST_GPUS
    }

    /// The worker's results with these ids are next. It changes nothing but speed.
    #[inline]
    pub fn look_ahead(&mut self, worker: u32, ids: impl Iterator<Item = i32>) {
        let (engine, mut gpus, mut count) = (&mut self.engine, [GpuId(0); LOOK_AHEAD as usize], 0);
        for id in ids.take(gpus.len()) {
            if let Some(work) = engine.pending.get_mut(id, worker).and_then(|it| it.work())
                && gpus[..count].last() != Some(&work.gpu)
            {
                (gpus[count], count) = (work.gpu, count + 1);
                prefetch(&engine.gpus[work.gpu.index()]);
                engine.journal.accumulator.prefetch_record(work.gpu);
            }
        }
        let session = &engine.workers[worker as usize];
        prefetch(&session.profiles[..session.profiles.len().min(1)]);
        prefetch(&session.model_ids[..session.model_ids.len().min(MOST_SLOTS)]);
        self.hooks.prefetch(&gpus[..count]);
        // By now the records have come, and with them the pointers to the rest.
        for &gpu in &gpus[..count] {
            let slots = &engine.gpus[gpu.index()].slots[..];
            if slots.len() <= MOST_SLOTS {
                prefetch(slots);
            }
            engine.journal.accumulator.prefetch_sums(gpu);
        }
    }
}
