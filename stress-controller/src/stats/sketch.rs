//! One GPU's percentiles: within 1.6% in at most 8 KiB, and far less for a narrow spread.
//! hdrhistogram's coarsest setting that meets 2% takes twice that, and always spans from zero.

/// Each doubling has 64 buckets.
const FRACTION_BITS: u32 = 6;
const MAX_BUCKETS: usize = 2048;

#[derive(Clone, Debug, Default)]
pub(crate) struct Sketch {
    first_bucket: usize,
    counts: Vec<u32>,
}

#[inline]
fn bucket(value: u64) -> usize {
    let shift = (value | 1).ilog2().saturating_sub(FRACTION_BITS);
    ((shift as usize) << FRACTION_BITS) + (value >> shift) as usize
}

fn highest_in(bucket: usize) -> u64 {
    let shift = (bucket >> FRACTION_BITS).saturating_sub(1);
    (((bucket - (shift << FRACTION_BITS)) as u64) << shift) | ((1 << shift) - 1)
}

impl Sketch {
    #[inline]
    pub fn record(&mut self, value: u64) {
        let bucket = bucket(value);
        let mut index = bucket.wrapping_sub(self.first_bucket);
        if index >= self.counts.len() {
            index = self.widen(bucket);
        }
        if self.counts[index] == u32::MAX {
            self.counts.iter_mut().for_each(|count| *count = count.div_ceil(2));
        }
        self.counts[index] += 1;
    }

    /// Makes room for a bucket and returns its index. Values over 2³² times smaller than the
    /// largest share the first.
    #[cold]
    fn widen(&mut self, bucket: usize) -> usize {
        if self.counts.is_empty() {
            self.first_bucket = bucket;
        }
        let end = (self.first_bucket + self.counts.len()).max(bucket + 1).next_multiple_of(16);
        let first = (self.first_bucket.min(bucket) / 16 * 16).max(end.saturating_sub(MAX_BUCKETS));
        if (first, end - first) != (self.first_bucket, self.counts.len()) {
            let mut counts = vec![0u32; end - first];
            for (count, old) in self.counts.iter().zip(self.first_bucket..) {
                let merged = &mut counts[old.saturating_sub(first)];
                *merged = merged.saturating_add(*count);
            }
            (self.first_bucket, self.counts) = (first, counts);
        }
        bucket.saturating_sub(first)
    }

    pub fn quantile(&self, quantile: f64) -> u64 {
        let total: u64 = self.counts.iter().copied().map(u64::from).sum();
        let mut left = ((quantile * total as f64).ceil() as u64).max(1);
        let index = self.counts.iter().position(|&count| {
            left = left.saturating_sub(count.into());
            left == 0
        });
        highest_in(self.first_bucket + index.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn percentiles_are_never_under_and_at_most_2_percent_over(exponents in prop::collection::vec(5.0..36.0f64, 1..300)) {
            let mut values: Vec<_> = exponents.iter().map(|exponent| exponent.exp2() as u64).collect();
            let mut sketch = Sketch::default();
            values.iter().for_each(|&value| sketch.record(value));
            values.sort_unstable();
            for quantile in [0.5, 0.9, 0.99] {
                let exact = values[(quantile * values.len() as f64).ceil() as usize - 1];
                prop_assert!((exact..=exact + exact / 50).contains(&sketch.quantile(quantile)));
            }
        }
    }

    #[test]
    fn the_widest_spread_stays_within_8_kib() {
        let mut sketch = Sketch::default();
        [0, u64::MAX, 1, u64::MAX, u64::MAX].into_iter().for_each(|value| sketch.record(value));
        assert_eq!((sketch.counts.len() * 4, sketch.quantile(0.5)), (8192, u64::MAX));
    }
}
