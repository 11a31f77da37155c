//! What the checks of servers keep of each model's times.

use std::collections::BTreeMap;

use crate::{
    detectors::{checker::Served, records::GpuRecord},
    stats::Sketch,
    types::{GpuId, nanos},
};

pub(super) const MS: f64 = 1e6;
/// Fewer Infers make no point of a series.
pub(super) const LEAST_PER_POINT: u64 = 2;
/// On each side of a comparison.
pub(super) const LEAST_INFERS: u64 = 20;

#[derive(Default)]
pub(super) struct Times {
    pub count: u64,
    sketch: Sketch,
}

impl Times {
    pub fn add(&mut self, ns: u64) {
        self.count += 1;
        self.sketch.record(ns);
    }

    pub fn at(&self, quantile: f64) -> f64 {
        self.sketch.quantile(quantile) as f64
    }
}

/// The time that tells a server's speed: for a stream, the time for each token.
pub(super) fn speed_ns(served: &Served) -> Option<u64> {
    match served.tokens.as_ref().filter(|answer| answer.stream.is_some()) {
        Some(answer) => answer.pace().map(nanos),
        None => Some(served.sample.measured.e2e_ns),
    }
}

/// A check's state for each GPU, and each of the settings' models on it.
pub(super) struct ByModel<T>(pub BTreeMap<(usize, u32), T>);

impl<T> Default for ByModel<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Default> ByModel<T> {
    pub fn of(&mut self, gpu: GpuId, entry: u32) -> &mut T {
        self.0.entry((gpu.index(), entry)).or_default()
    }

    pub fn on(&self, gpu: &GpuRecord) -> impl Iterator<Item = (u32, &T)> + Clone {
        let models = self.0.range((gpu.index, 0)..=(gpu.index, u32::MAX));
        models.map(|(&(_, entry), state)| (entry, state))
    }
}
