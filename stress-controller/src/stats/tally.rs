//! Counts and sums, and the reports that they become.

mod export;

use clockwork_proto::ActionKind;
use hdrhistogram::Histogram;

use super::{
    sketch::FineSketch,
    sums::{Extremes, Sums},
};
use crate::{
    report::{Distribution, Stats, tallies::Buckets},
    types::{Cache, Counted},
};

pub(super) const QUANTILES: [f64; 5] = [0.5, 0.9, 0.95, 0.99, 0.999];

/// Arrays by kind hold LoadWeights, Infer and, where there is a third, EvictWeights.
pub(super) const INFER: usize = 1;
pub(super) const EVICT: usize = 2;

#[inline]
pub(super) fn index(kind: ActionKind) -> usize {
    match kind {
        ActionKind::LoadWeights => 0,
        ActionKind::Infer => INFER,
        _ => EVICT,
    }
}

/// Count, sum, minimum and maximum of some durations.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spread {
    pub count: u64,
    sum: f64,
    min: u64,
    max: u64,
}

impl Default for Spread {
    fn default() -> Self {
        Self { count: 0, sum: 0.0, min: u64::MAX, max: 0 }
    }
}

impl Spread {
    #[inline]
    pub fn add(&mut self, ns: u64) {
        self.merge(&Self { count: 1, sum: ns as f64, min: ns, max: ns });
    }

    fn add_all(&mut self, count: u64, sum: u64, Extremes { min, max }: Extremes) {
        self.merge(&Self { count, sum: sum as f64, min, max });
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    /// Durations of which only the sum is known, so that their mean stands for each.
    pub fn add_sum(&mut self, count: u64, sum: f64) {
        if count > 0 {
            let mean = sum / count as f64;
            self.merge(&Self { count, sum, min: mean as u64, max: mean.ceil() as u64 });
        }
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }

    pub fn distribution(&self, quantile: impl Fn(f64) -> Option<u64>) -> Option<Distribution> {
        let (mean, min, max) = (self.mean()?, self.min, self.max);
        let [p50, p90, p95, p99, p999] =
            QUANTILES.map(|share| Some(quantile(share)?.clamp(min, max)));
        Some(Distribution { min, mean, p50, p90, p95, p99, p999, max })
    }
}

/// One kind of action.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub errors: u64,
    profiled_count: u64,
    profiled_sum: f64,
    exec: Spread,
    e2e: Spread,
    /// Set if `exec` is from a server's counters: the time for which those Infers kept it busy.
    counted_busy_ns: Option<f64>,
    /// Set if a cache could answer: how many it did.
    cache_hits: Option<u64>,
}

impl Tally {
    pub fn add(&mut self, sums: &Sums) {
        if sums.like.profiled_ns != 0 {
            self.profiled_count += sums.count;
            self.profiled_sum += sums.like.profiled_ns as f64 * sums.count as f64;
        }
        self.e2e.add_all(sums.count, sums.e2e_ns, sums.e2e);
        self.exec.add_all(sums.device_count(), sums.device_ns(), sums.device);
    }

    pub fn add_counted(&mut self, counted: &Counted) {
        self.exec.add_sum(counted.count, counted.parts_ns[2]);
        *self.counted_busy_ns.get_or_insert(0.0) += counted.busy_ns;
        if counted.cache == Cache::Own || counted.cache_hits > 0 {
            *self.cache_hits.get_or_insert(0) += counted.cache_hits;
        }
    }

    pub fn is_counted(&self) -> bool {
        self.counted_busy_ns.is_some()
    }

    pub fn merged(mut self, other: &Self) -> Self {
        if let Some(busy_ns) = other.counted_busy_ns {
            *self.counted_busy_ns.get_or_insert(0.0) += busy_ns;
        }
        if let Some(hits) = other.cache_hits {
            *self.cache_hits.get_or_insert(0) += hits;
        }
        self.errors += other.errors;
        self.profiled_count += other.profiled_count;
        self.profiled_sum += other.profiled_sum;
        self.exec.merge(&other.exec);
        self.e2e.merge(&other.e2e);
        self
    }

    /// `quantile` is given 0 for device time or 1 for end-to-end time, and a share.
    pub fn stats(
        &self,
        period_ns: u64,
        gpus: usize,
        quantile: impl Fn(usize, f64) -> Option<u64>,
    ) -> Stats {
        let period_ns = (period_ns > 0).then_some(period_ns as f64);
        // Counters are not read at the very ends of a period, so only their mean belongs to it.
        let counted = (self.exec.count + self.cache_hits.unwrap_or(0)) as f64;
        let busy_ns = self
            .counted_busy_ns
            .map_or(self.exec.sum, |busy_ns| busy_ns / counted * self.e2e.count as f64);
        Stats {
            count: self.e2e.count,
            errors: self.errors,
            per_second: period_ns.map(|period_ns| self.e2e.count as f64 * 1e9 / period_ns),
            // An action counts whole in the period in which it ends, though it may have begun before.
            efficiency: period_ns
                .filter(|_| self.exec.count > 0)
                .map(|period_ns| (busy_ns / period_ns / gpus as f64).min(1.0)),
            profiled_ns: (self.profiled_count > 0)
                .then(|| self.profiled_sum / self.profiled_count as f64),
            exec_ns: self
                .exec
                .distribution(|share| quantile(0, share).filter(|_| !self.is_counted())),
            e2e_ns: self.e2e.distribution(|share| quantile(1, share)),
            cache_hit_rate: self.cache_hits.map(|hits| hits as f64 / counted),
        }
    }
}

/// Durations with percentiles to three digits. It grows to fit the longest.
#[derive(Clone, Debug)]
pub(super) struct Percentiles(Histogram<u64>);

impl Default for Percentiles {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within hdrhistogram's range"))
    }
}

impl Percentiles {
    #[inline]
    pub fn record(&mut self, ns: u64) {
        // It fails only beyond 146 years.
        let _ = self.0.record(ns);
    }

    pub fn add_sketch(&mut self, sketch: &FineSketch) {
        sketch.filled().for_each(|(ns, count)| _ = self.0.record_n(ns, count));
    }

    pub fn at(&self, quantile: f64) -> Option<u64> {
        Some(self.0.value_at_quantile(quantile))
    }

    pub fn buckets(&self) -> Buckets {
        Buckets::of(&self.0)
    }

    pub fn clear(&mut self) {
        if !self.0.is_empty() {
            self.0.reset();
        }
    }
}

/// A [`Tally`] with percentiles of device time and of end-to-end time.
#[derive(Clone, Debug, Default)]
pub(super) struct FullTally {
    pub tally: Tally,
    pub percentiles: [Percentiles; 2],
}

impl FullTally {
    pub fn merged(mut self, other: &Self) -> Self {
        self.tally = self.tally.merged(&other.tally);
        for (mine, theirs) in self.percentiles.iter_mut().zip(&other.percentiles) {
            // Both resize themselves, so the other's values always fit.
            let _ = mine.0.add(&theirs.0);
        }
        self
    }

    pub fn clear(&mut self) {
        self.tally = Tally::default();
        self.percentiles.iter_mut().for_each(Percentiles::clear);
    }

    pub fn stats(&self, period_ns: u64, gpus: usize) -> Stats {
        self.tally.stats(period_ns, gpus, |which, share| self.percentiles[which].at(share))
    }
}
