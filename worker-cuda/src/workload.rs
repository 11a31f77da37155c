//! What a GPU runs.

use std::ops::Range;

use clockwork_proto::Status;
use worker_core::PAGE_BYTES;

use crate::{
    card::Card,
    driver::{self, Pinned, Stream},
    kernels,
    lane::Submitted,
    messages::{Fault, Inferred, Profile, Run},
};

/// A registered model on one GPU. Nothing unregisters a model, so each lives as long as the process.
pub trait Workload: Sync {
    /// What a load copies.
    fn weights(&self) -> &'static Weights;

    /// Its sizes, and its times on this GPU.
    fn profile(&'static self, max_batch: u32) -> Result<Profile, Fault>;

    /// Launches one Infer, and says how to wait for its result and check it. No other Infer that is
    /// under way has the same `slot`.
    fn submit(&'static self, run: Run, slot: usize) -> Submitted<Inferred>;
}

/// Weights on the host, shared by all copies of a model.
#[derive(Debug)]
pub struct Weights {
    pinned: Pinned,
    /// One for each page.
    pub checksums: Vec<u64>,
}

impl Weights {
    pub fn pin(card: &Card, floats: &[f32]) -> Result<&'static Self, Fault> {
        let bytes = bytemuck::cast_slice(floats);
        let pinned =
            card.context.enter().and_then(|()| card.context.pin(bytes)).map_err(|error| {
                let message =
                    format!("cannot pin {} MiB of host memory: {error}", bytes.len() >> 20);
                Fault::new(Status::RUNTIME_ERROR, message)
            })?;
        let checksums = floats.chunks(PAGE_BYTES as usize / 4).map(kernels::checksum).collect();
        Ok(Box::leak(Box::new(Self { pinned, checksums })))
    }

    pub fn bytes(&self) -> u64 {
        self.pinned.bytes().len() as u64
    }

    /// The bytes that go in the model's `index`th page.
    pub fn part(&self, index: usize) -> Range<usize> {
        let page = PAGE_BYTES as usize;
        index * page..self.pinned.bytes().len().min((index + 1) * page)
    }

    pub fn upload(&self, stream: &Stream, index: usize, to: driver::Address) -> driver::Result<()> {
        stream.upload(&self.pinned, self.part(index), to)
    }
}
