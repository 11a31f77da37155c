//! The device times of one kind of work on one GPU, reduced to what the checks need.

use clockwork_proto::ActionKind;
use serde::{Deserialize, Serialize};

use super::records::{GpuRecord, Records};
use crate::{
    report::{finding::Finding, kind::Kind},
    stats::DeviceSums,
    types::Nanos,
};

/// With fewer samples, jitter alone could move a mean past a threshold.
pub(super) const MIN_SAMPLES: u64 = 4;
/// Chance moves a mean this far about once in a thousand times.
const STANDARD_ERRORS: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: u64,
    sum: f64,
    squares: f64,
}

impl Moments {
    /// Those of `count` samples of which this much is known.
    pub fn with(count: u64, mean: f64, variance_of_mean: f64) -> Self {
        let samples = count as f64;
        let squares = (variance_of_mean * (samples - 1.0) + mean * mean) * samples;
        Self { count, sum: mean * samples, squares }
    }

    pub fn add_all(&mut self, DeviceSums { count, ns, squares }: DeviceSums) {
        *self = self.merged(Self { count, sum: ns as f64, squares });
    }

    pub fn merged(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
        }
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count >= MIN_SAMPLES).then(|| self.sum / self.count as f64)
    }

    /// How far the true mean may be from [`mean`](Self::mean).
    pub fn margin(&self) -> f64 {
        STANDARD_ERRORS * self.variance_of_mean().sqrt()
    }

    pub fn variance_of_mean(&self) -> f64 {
        let count = self.count as f64;
        (self.squares / count - (self.sum / count).powi(2)).max(0.0) / (count - 1.0)
    }
}

/// Work whose times are comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub entry: u32,
    pub kind: ActionKind,
    pub batch: u32,
}

/// A time that is worse than the one that it is compared with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Excess {
    pub ns: f64,
    pub reference_ns: f64,
}

impl Excess {
    pub fn ratio(self) -> f64 {
        self.ns / self.reference_ns
    }

    /// Adds the figures to a finding, and the rise to its message.
    pub fn explain(self, mut finding: Finding) -> Finding {
        finding.message += &format!(" (+{:.0}%)", 100.0 * (self.ratio() - 1.0));
        finding
            .count("measured_ns", self.ns as i64)
            .count("reference_ns", self.reference_ns as i64)
            .number("ratio", self.ratio())
    }
}

/// A value for Infers that ran alone, and one for those that ran beside a load.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sides<T> {
    pub alone: T,
    pub beside: T,
}

impl<T> Sides<T> {
    pub fn side(&mut self, beside_load: bool) -> &mut T {
        if beside_load { &mut self.beside } else { &mut self.alone }
    }
}

impl Sides<Moments> {
    pub fn both(self) -> Moments {
        self.alone.merged(self.beside)
    }
}

/// The warm-up's Infers: beside a load in its first half, alone, and beside one in its second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WarmUp {
    pub before: Moments,
    pub alone: Moments,
    pub after: Moments,
}

#[derive(Debug)]
pub(super) struct Series {
    /// Counts from 0 over the fleet, so that a check can keep state of its own for each.
    pub index: usize,
    pub key: Key,
    pub profiled_ns: u64,
    /// Samples since the last window that had enough.
    pub open: Sides<Moments>,
    earlier: Moments,
    pub warmup: WarmUp,
}

impl Series {
    pub fn new(index: usize, key: Key) -> Self {
        let (open, earlier, warmup) = Default::default();
        Self { index, key, profiled_ns: 0, open, earlier, warmup }
    }

    /// The window that is closing, if it has enough samples. If not, they count toward the next.
    pub fn window(&self) -> Option<Moments> {
        Some(self.open.both()).filter(|window| window.count >= MIN_SAMPLES)
    }

    pub fn begin_window(&mut self) {
        if let Some(window) = self.window() {
            (self.earlier, self.open) = (self.earlier.merged(window), Sides::default());
        }
    }

    pub fn whole_run(&self) -> Moments {
        self.earlier.merged(self.open.both())
    }

    /// `against` has a `{}` for the reference time.
    pub fn finding(
        &self,
        kind: Kind,
        excess: Excess,
        against: &str,
        gpu: &GpuRecord,
        run: &Records,
    ) -> Finding {
        let Key { entry, batch, .. } = self.key;
        let is_infer = self.key.kind == ActionKind::Infer;
        let work = if is_infer { format!("Infers of batch {batch}") } else { "loads".into() };
        let against = against.replace("{}", &Nanos(excess.reference_ns).to_string());
        let message = format!("{work} took {} {against}", Nanos(excess.ns));
        let finding = (excess.explain(run.finding(kind, Some(gpu.place), message)))
            .model(run.model_path(entry))
            .text("action", if is_infer { "infer" } else { "load" });
        if is_infer { finding.count("batch", batch) } else { finding }
    }
}
