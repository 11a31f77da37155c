//! The device times of one kind of work on one GPU, reduced to what the checks need.

use gpu_health::evidence::{Mean, Task};

use crate::stats::DeviceSums;

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::detectors) struct Moments {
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

    /// `None` with so few samples that jitter alone could move it past a threshold.
    pub fn summary(&self) -> Option<Mean> {
        let (count, ns) = (self.count, self.sum / self.count as f64);
        (count >= Mean::LEAST_COUNT).then(|| Mean { count, ns, variance: self.variance_of_mean() })
    }

    pub fn mean(&self) -> Option<f64> {
        self.summary().map(|mean| mean.ns)
    }

    pub fn margin(&self) -> f64 {
        self.summary().map_or(0.0, Mean::margin)
    }

    pub fn variance_of_mean(&self) -> f64 {
        let count = self.count as f64;
        (self.squares / count - (self.sum / count).powi(2)).max(0.0) / (count - 1.0)
    }
}

/// A value for Infers that ran alone, and one for those that ran beside a load.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::detectors) struct Sides<T> {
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
pub(in crate::detectors) struct WarmUp {
    pub before: Moments,
    pub alone: Moments,
    pub after: Moments,
}

#[derive(Debug)]
pub(in crate::detectors) struct Series {
    /// Counts from 0 over the fleet, so that a check can keep state of its own for each.
    pub index: usize,
    pub task: Task,
    /// Samples since the last window that had enough.
    pub open: Sides<Moments>,
    earlier: Moments,
    pub warmup: WarmUp,
}

impl Series {
    pub fn new(index: usize, task: Task) -> Self {
        let (open, earlier, warmup) = Default::default();
        Self { index, task, open, earlier, warmup }
    }

    /// The window that is closing, if it has enough samples. If not, they count toward the next.
    pub fn window(&self) -> Option<Moments> {
        Some(self.open.both()).filter(|window| window.count >= Mean::LEAST_COUNT)
    }

    pub fn begin_window(&mut self) {
        if let Some(window) = self.window() {
            (self.earlier, self.open) = (self.earlier.merged(window), Sides::default());
        }
    }

    pub fn whole_run(&self) -> Moments {
        self.earlier.merged(self.open.both())
    }
}
