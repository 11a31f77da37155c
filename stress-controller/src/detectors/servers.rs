//! The checks for GPUs without lanes or profiles, whose Infers run side by side.
//!
//! Their times pass through a general-purpose host, whose scheduler adds milliseconds at random.
//! So they are judged by percentiles and not means, and with an allowance beyond the threshold.

pub(super) mod drift;
mod growth;
pub(super) mod interference;
pub(super) mod memory;
pub(super) mod replies;
pub(super) mod slow;
pub(super) mod stall;
pub(super) mod unrun;

use super::{
    checker::Served,
    records::{GpuRecord, Records},
    series::Excess,
};
use crate::{
    report::{finding::Finding, kind::Kind},
    stats::Sketch,
    types::{GpuId, Nanos, nanos},
};

#[cfg(test)]
mod tests;
mod trace;

use std::collections::BTreeMap;

pub(super) const MS: f64 = 1e6;
/// A rise must be this much, or else as long as the fastest Infers take end to end.
pub(super) const ALLOWANCE_NS: f64 = 2.0 * MS;
/// The time for each token is a mean over many, so the scheduler moves it less.
const TOKEN_ALLOWANCE_NS: f64 = 0.5 * MS;
/// Fewer Infers make no point of a series.
pub(super) const LEAST_PER_POINT: u64 = 2;
/// On each side of a comparison.
pub(super) const LEAST_INFERS: u64 = 20;

#[derive(Default)]
pub(super) struct Times {
    count: u64,
    sketch: Sketch,
}

impl Times {
    fn add(&mut self, ns: u64) {
        self.count += 1;
        self.sketch.record(ns);
    }

    fn at(&self, quantile: f64) -> f64 {
        self.sketch.quantile(quantile) as f64
    }
}

/// What tells a server's speed. An answer's whole time goes with its length, so for a stream it is
/// the time for each token.
#[derive(Clone, Copy)]
pub(super) struct Yardstick {
    figure: &'static str,
    allowance_ns: f64,
}

impl Yardstick {
    const END_TO_END: Self = Self { figure: "median end-to-end", allowance_ns: ALLOWANCE_NS };
    const PER_TOKEN: Self = Self { figure: "median per-token", allowance_ns: TOKEN_ALLOWANCE_NS };

    fn of(run: &Records) -> Self {
        if run.capabilities.streams { Self::PER_TOKEN } else { Self::END_TO_END }
    }

    fn measure(served: &Served) -> Option<u64> {
        match served.tokens.as_ref().filter(|answer| answer.stream.is_some()) {
            Some(answer) => answer.pace().map(nanos),
            None => Some(served.sample.measured.e2e_ns),
        }
    }
}

/// A check's state for each GPU, and each of the settings' models on it.
pub(super) struct ByModel<T>(BTreeMap<(usize, u32), T>);

impl<T> Default for ByModel<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Default> ByModel<T> {
    fn of(&mut self, gpu: GpuId, entry: u32) -> &mut T {
        self.0.entry((gpu.index(), entry)).or_default()
    }

    fn on(&self, gpu: &GpuRecord) -> impl Iterator<Item = (u32, &T)> + Clone {
        let models = self.0.range((gpu.index, 0)..=(gpu.index, u32::MAX));
        models.map(|(&(_, entry), state)| (entry, state))
    }
}

/// `against` has a `{}` for the reference time.
pub(super) fn slower(
    kind: Kind,
    (gpu, entry): (&GpuRecord, u32),
    (excess, figure): (Excess, &str),
    against: &str,
    run: &Records,
) -> Finding {
    let against = against.replace("{}", &Nanos(excess.reference_ns).to_string());
    let message = format!("its Infers' {figure} time was {} {against}", Nanos(excess.ns));
    (excess.explain(run.finding(kind, Some(gpu.place), message)))
        .model(run.model_path(entry))
        .text("action", "infer")
        .text("figure", figure)
}
