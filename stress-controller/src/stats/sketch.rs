//! Counts of durations in buckets, from the shortest seen to the longest. hdrhistogram always spans
//! from zero, which is too much for each of 8,000 GPUs, or for each model on each thread.

/// One GPU's percentiles: within 1.6% in at most 8 KiB, and far less for a narrow spread.
pub(crate) type Sketch = Counts<6, 32>;
/// It has the buckets of a three-digit hdrhistogram, and so adds to one without loss.
pub(super) type FineSketch = Counts<10, 64>;

/// Each doubling has 2 to the `BITS` buckets. Values more than `DOUBLINGS` below the largest share
/// the first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counts<const BITS: u32, const DOUBLINGS: usize> {
    first_bucket: usize,
    counts: Vec<u32>,
    last_index: usize,
}

impl<const BITS: u32, const DOUBLINGS: usize> Counts<BITS, DOUBLINGS> {
    /// It widens by a quarter of a doubling at a time.
    const STEP: usize = 1 << (BITS - 2);

    #[inline(always)]
    fn bucket(value: u64) -> usize {
        let shift = (value | 1 << BITS).ilog2() - BITS;
        ((shift as usize) << BITS) + (value >> shift) as usize
    }

    fn highest_in(bucket: usize) -> u64 {
        let shift = (bucket >> BITS).saturating_sub(1);
        (((bucket - (shift << BITS)) as u64) << shift) | ((1 << shift) - 1)
    }

    #[inline(always)]
    pub fn record(&mut self, value: u64) {
        let bucket = Self::bucket(value);
        self.last_index = bucket.wrapping_sub(self.first_bucket);
        match self.counts.get_mut(self.last_index) {
            Some(count) if *count < u32::MAX => *count += 1,
            _ => self.record_with_room(bucket),
        }
    }

    /// The next value is likely to be counted nearby.
    #[inline]
    pub fn last_count(&self) -> Option<&u32> {
        self.counts.get(self.last_index)
    }

    #[cold]
    fn record_with_room(&mut self, bucket: usize) {
        let index = self.widen(bucket);
        if self.counts[index] == u32::MAX {
            self.counts.iter_mut().for_each(|count| *count = count.div_ceil(2));
        }
        self.counts[index] += 1;
    }

    /// Makes room for a bucket and returns its index.
    fn widen(&mut self, bucket: usize) -> usize {
        if self.counts.is_empty() {
            self.first_bucket = bucket;
        }
        let end =
            (self.first_bucket + self.counts.len()).max(bucket + 1).next_multiple_of(Self::STEP);
        let first = (self.first_bucket.min(bucket) / Self::STEP * Self::STEP)
            .max(end.saturating_sub(DOUBLINGS << BITS));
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
        Self::highest_in(self.first_bucket + index.unwrap_or(0))
    }

    /// The highest value of each bucket that has any, and its count.
    pub fn filled(&self) -> impl Iterator<Item = (u64, u64)> {
        let filled = self.counts.iter().zip(self.first_bucket..).filter(|&(&count, _)| count > 0);
        filled.map(|(&count, bucket)| (Self::highest_in(bucket), count.into()))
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

        #[test]
        fn a_fine_sketch_adds_to_a_histogram_as_its_values_would(exponents in prop::collection::vec(0.0..50.0f64, 1..100)) {
            let [mut direct, mut added] = [(); 2].map(|()| hdrhistogram::Histogram::<u64>::new(3).unwrap());
            let mut sketch = FineSketch::default();
            for value in exponents.iter().map(|exponent| exponent.exp2() as u64 - 1) {
                direct.record(value).unwrap();
                sketch.record(value);
            }
            sketch.filled().for_each(|(value, count)| added.record_n(value, count).unwrap());
            prop_assert!(direct == added);
        }
    }

    #[test]
    fn the_widest_spread_stays_within_8_kib() {
        let mut sketch = Sketch::default();
        [0, u64::MAX, 1, u64::MAX, u64::MAX].into_iter().for_each(|value| sketch.record(value));
        assert_eq!((sketch.counts.len() * 4, sketch.quantile(0.5)), (8192, u64::MAX));
    }
}
