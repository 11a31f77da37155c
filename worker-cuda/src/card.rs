//! What the threads of one GPU share.

use std::sync::OnceLock;

use clockwork_proto::Status;
use parking_lot::Mutex;
use worker_core::{Failure, PAGE_BYTES};

use crate::{
    driver::{self, Address, Context},
    health::Health,
    kernels::MAX_PAGES,
};

/// Pages after the cache's own, in which a new model is profiled.
pub const PROFILING_PAGES: u32 = MAX_PAGES as u32;

pub struct Card {
    pub id: u32,
    pub context: Context,
    pub health: Health,
    pub cache_pages: u32,
    arena: Address,
    /// The first CUDA error. What was queued before it is in an unknown state, so it is final.
    breakdown: OnceLock<Failure>,
    /// A fault that no action could be failed for when it was found.
    unreported: Mutex<Option<Failure>>,
}

impl Card {
    /// Allocates the arena.
    pub fn new(
        id: u32,
        context: Context,
        health: Health,
        cache_pages: u32,
    ) -> driver::Result<Self> {
        let arena = context.allocate(u64::from(cache_pages + PROFILING_PAGES) * PAGE_BYTES)?;
        let (breakdown, unreported) = Default::default();
        Ok(Self { id, context, health, cache_pages, arena, breakdown, unreported })
    }

    pub fn page_address(&self, page: u32) -> Address {
        self.arena + u64::from(page) * PAGE_BYTES
    }

    /// Makes CUDA calls for this GPU, unless earlier ones have failed.
    pub fn attempt<T>(&self, calls: impl FnOnce() -> driver::Result<T>) -> Result<T, Failure> {
        if let Some(failure) = self.breakdown.get() {
            return Err(failure.clone());
        }
        self.context.enter().and_then(|()| calls()).map_err(|error| {
            let cause = || format!("{error}; it takes no more work until the worker is restarted");
            self.breakdown.get_or_init(|| self.fault(&cause())).clone()
        })
    }

    /// Logs a fault of this GPU, and words it for the controller.
    pub fn fault(&self, cause: &str) -> Failure {
        let message = format!("GPU {}: {cause}", self.id);
        tracing::error!("{message}");
        Failure::new(Status::RUNTIME_ERROR, message)
    }

    /// Has the next load or Infer to finish fail with this.
    pub fn report_later(&self, failure: Failure) {
        self.unreported.lock().get_or_insert(failure);
    }

    pub fn take_unreported(&self) -> Option<Failure> {
        self.unreported.lock().take()
    }
}
