//! ResNets as a workload. `network` lists the layers, `weights` packs them, `plan` turns them into
//! kernels, and `runner` runs those.

mod library;
mod network;
mod plan;
mod profile;
mod runner;
mod weights;

use self::network::Network;
pub use self::{
    library::Library,
    runner::{BATCH_SIZES, Runner},
    weights::uniform,
};
use crate::{
    gpu::Gpu,
    lane::Submitted,
    messages::{Fault, Inferred, Profile, Run},
    workload::{Weights, Workload},
};

pub struct ResNet {
    gpu: &'static Gpu,
    network: Network,
    weights: &'static Weights,
}

impl Workload for ResNet {
    fn weights(&self) -> &'static Weights {
        self.weights
    }

    fn profile(&'static self, max_batch: u32) -> Result<Profile, Fault> {
        profile::measure(self, max_batch)
    }

    fn submit(&'static self, run: Run, slot: usize) -> Submitted<Inferred> {
        self.gpu.resnets.submit(&self.gpu.card, self.network, run, slot)
    }
}
