//! What the threads of one GPU's process share.

use std::{os::unix::net::UnixStream, sync::OnceLock};

use clockwork_proto::Status;
use gpu_health::Facts;
use parking_lot::Mutex;
use worker_core::PAGE_BYTES;

use crate::{
    driver::{self, Address, Attributes, Context, Device, Stream},
    kernels::MAX_PAGES,
    messages::{self, Fault, Report, SharedClock},
    pages::Pages,
};

/// Pages after the cache's own, in which a new model is profiled.
pub const PROFILING_PAGES: u32 = MAX_PAGES as u32;

/// The free memory that the memory test has taken. It holds the lock while it runs.
#[derive(Default)]
pub struct Spare {
    pub start: Option<Address>,
    pub was_given_up: bool,
}

pub struct Card {
    pub id: u32,
    pub device: Device,
    pub attributes: Attributes,
    pub context: Context,
    /// Runs every workload, so that none overlaps another.
    pub stream: Stream,
    pub clock: SharedClock,
    pub cache_pages: u32,
    pub arena: Address,
    pub pages: Pages,
    pub spare: Mutex<Spare>,
    pub supervisor: Mutex<UnixStream>,
    /// The first CUDA error. What was queued before it is in an unknown state, so it is final.
    pub breakdown: OnceLock<Fault>,
    /// A fault that no action could be failed for when it was found.
    pub unreported: Mutex<Option<Fault>>,
}

impl Card {
    pub fn page_address(&self, page: u32) -> Address {
        self.arena + u64::from(page) * PAGE_BYTES
    }

    /// Leaves that memory to NCCL, until the memory test next runs.
    pub fn give_up_spare(&self) {
        let mut spare = self.spare.lock();
        if let Some(start) = spare.start.take() {
            // A failure has been reported, and ends this process.
            spare.was_given_up = self.attempt(|| self.context.free(start)).is_ok();
        }
    }

    pub fn report(&self, report: &Report) {
        // If the supervisor has gone, this process is about to follow it.
        let _ = messages::send(&*self.supervisor.lock(), report);
    }

    pub fn state(&self, facts: Facts) {
        let facts = facts.to_wire().into_iter().map(|fact| (fact.key, fact.value));
        self.report(&Report::Facts(facts.collect()));
    }

    /// Makes CUDA calls for this GPU, unless earlier ones have failed.
    pub fn attempt<T>(&self, calls: impl FnOnce() -> driver::Result<T>) -> Result<T, Fault> {
        self.attempt_while("", calls)
    }

    /// `activity` is added to the words for an error.
    pub fn attempt_while<T>(
        &self,
        activity: &str,
        calls: impl FnOnce() -> driver::Result<T>,
    ) -> Result<T, Fault> {
        if let Some(fault) = self.breakdown.get() {
            return Err(fault.clone());
        }
        self.context.enter().and_then(|()| calls()).map_err(|error| {
            let break_down = || {
                let cause = format!("{error} {activity}").trim_end().to_owned();
                self.report(&Report::Broken(cause.clone()));
                Fault::new(Status::RUNTIME_ERROR, cause)
            };
            self.breakdown.get_or_init(break_down).clone()
        })
    }

    /// Has the next load or Infer to finish fail with this.
    pub fn report_later(&self, fault: Fault) {
        self.unreported.lock().get_or_insert(fault);
    }

    /// An action's outcome, or in its place a fault that is still to be reported.
    pub fn or_unreported<T>(&self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        outcome.and_then(|done| self.unreported.lock().take().map_or(Ok(done), Err))
    }
}
