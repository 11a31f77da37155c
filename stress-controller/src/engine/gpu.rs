//! What a policy can read of one GPU.

use std::collections::BTreeMap;

use super::{residency::GpuState, worker::WorkerSession};
use crate::types::{ModelId, Profile, Residency};

/// What the controller knows of one GPU, from [`Context::gpu`](crate::Context::gpu).
///
/// Methods that take a [`ModelId`] panic if it is another controller's.
#[derive(Clone, Copy)]
pub struct Gpu<'a> {
    pub(crate) state: &'a GpuState,
    pub(crate) worker: &'a WorkerSession,
}

impl<'a> Gpu<'a> {
    /// Its worker's address, as it was spelled.
    pub fn worker(self) -> &'a str {
        &self.worker.name
    }

    /// Its number on that worker.
    pub fn number(self) -> u32 {
        self.state.number
    }

    /// What its worker last said of the card, such as its `name` and `temperature_c`. It is asked
    /// every 5 s.
    pub fn facts(self) -> &'a BTreeMap<String, String> {
        &self.state.facts
    }

    /// Whether the check for `interference` would like a few Infers to run with no load under way.
    /// A policy that always has a load outstanding should send none while this holds, or that check
    /// may be left untested. It holds for some tens of milliseconds, and seldom.
    #[inline]
    pub fn wants_loads_paused(self) -> bool {
        self.state.pause.infers > 0
    }

    /// Whether it takes actions at present.
    #[inline]
    pub fn is_ready(self) -> bool {
        self.state.is_ready
    }

    /// Whether it is an inference server. One of those has no lanes: it runs all that it is sent
    /// side by side, so an Infer must wait for its load to end. It has no profile and no pages.
    #[inline]
    pub fn is_server(self) -> bool {
        self.worker.capabilities.is_server()
    }

    /// Whether it takes loads and evicts. A server that does not has all the run's models loaded.
    pub fn can_load(self) -> bool {
        self.worker.capabilities.can_load
    }

    /// Whether it takes loads and evicts of this model. The base model of adapters stays loaded.
    #[inline]
    pub fn can_move(self, model: ModelId) -> bool {
        self.can_load() && !self.worker.is_fixed(model)
    }

    /// How many models a server holds before it unloads one by itself, if it says.
    pub fn most_models(self) -> Option<u32> {
        self.worker.capabilities.room
    }

    /// Whether it is an LLM server, which batches all that it is sent and counts tokens.
    #[inline]
    pub fn is_llm(self) -> bool {
        self.worker.capabilities.kind.is_llm()
    }

    /// Whether some of the run's models have turned out to share parts on a server, as an ensemble
    /// and its step do. An evict then frees only what no other resident model needs.
    pub fn models_overlap(self) -> bool {
        self.state.models_overlap
    }

    /// False once a load has shown that a server's model cannot be sent Infers.
    pub fn can_infer(self, model: ModelId) -> bool {
        !self.state.slots[model.index()].takes_no_infers
    }

    /// Whether it holds the model.
    #[inline]
    pub fn residency(self, model: ModelId) -> Residency {
        self.state.slots[model.index()].residency()
    }

    /// Its worker's profile of the model.
    #[inline]
    pub fn profile(self, model: ModelId) -> &'a Profile {
        self.worker.profile(model)
    }

    /// Its outstanding loads.
    #[inline]
    pub fn loads_outstanding(self) -> u32 {
        self.state.loads
    }

    /// Its outstanding Infers.
    #[inline]
    pub fn infers_outstanding(self) -> u32 {
        self.state.lanes.infer.outstanding
    }

    /// Its outstanding Infers of one model.
    #[inline]
    pub fn infers_outstanding_of(self, model: ModelId) -> u32 {
        self.state.slots[model.index()].infers
    }

    /// The size of its cache, if the worker says. For a minute after the cache turns out to be full
    /// too early, this is the size that it then had.
    #[inline]
    pub fn cache_pages(self) -> Option<u32> {
        (self.state.total_pages != 0).then_some(self.state.usable_pages)
    }

    /// The pages that will be free once the outstanding loads and evicts have run.
    #[inline]
    pub fn free_pages(self) -> Option<u32> {
        self.cache_pages()
            .map(|pages| u64::from(pages).saturating_sub(self.state.claimed_pages) as u32)
    }
}

impl std::fmt::Debug for Gpu<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} GPU {}", self.worker(), self.number())
    }
}
