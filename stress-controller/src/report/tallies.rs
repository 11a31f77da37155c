//! What a metrics exporter needs of an interval, and its JSON leaves out.

#![allow(missing_docs)]

use crate::types::Outcome;

/// Arrays hold LoadWeights, Infer and EvictWeights.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tallies {
    /// Device time and then end-to-end time.
    pub times: [[Buckets; 2]; 3],
    pub request_latency: Buckets,
    /// TTFT, ITL and TPOT.
    pub token_times: [Buckets; 3],
    pub unanswered: [Unanswered; 3],
}

/// The errors that were not a worker's answer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Unanswered {
    pub timed_out: u64,
    pub lost: u64,
}

impl Unanswered {
    pub(crate) fn count(&mut self, outcome: Outcome) {
        self.timed_out += u64::from(outcome == Outcome::TimedOut);
        self.lost += u64::from(outcome == Outcome::Lost);
    }
}

const STEPS_NS: [u64; 6] = [10_000, 15_000, 20_000, 30_000, 50_000, 70_000];
/// From 10 us to 100 s.
const BOUNDS: usize = 7 * STEPS_NS.len() + 1;

/// How many durations were at most each bound and over the one before. The last has the rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Buckets(pub [u64; BOUNDS + 1]);

impl Default for Buckets {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Buckets {
    pub fn bounds_ns() -> [u64; BOUNDS] {
        let steps = STEPS_NS.len();
        std::array::from_fn(|index| STEPS_NS[index % steps] * 10u64.pow((index / steps) as u32))
    }

    /// It reads only from the shortest to the longest, since every interval of every run pays.
    pub(crate) fn of(histogram: &hdrhistogram::Histogram<u64>) -> Self {
        let (mut buckets, mut from, longest) = (Self::default(), histogram.min(), histogram.max());
        for (count, bound) in buckets.0.iter_mut().zip(Self::bounds_ns()) {
            if from <= bound.min(longest) {
                *count = histogram.count_between(from, bound.min(longest));
                from = histogram.next_non_equivalent(bound);
            }
        }
        buckets.0[BOUNDS] = histogram.len() - buckets.0.iter().sum::<u64>();
        buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_duration_is_counted_once_under_the_first_bound_that_holds_it() {
        let mut histogram = hdrhistogram::Histogram::new(3).unwrap();
        for ns in [0, 2_730_000, 3_000_000, 3_010_000, 500_000_000_000] {
            histogram.record(ns).unwrap();
        }
        let bounds = Buckets::bounds_ns().into_iter().chain([u64::MAX]);
        let filled = bounds.zip(Buckets::of(&histogram).0).filter(|&(_, count)| count > 0);
        let expected = [(10_000, 1), (3_000_000, 2), (5_000_000, 1), (u64::MAX, 1)];
        assert_eq!(Vec::from_iter(filled), expected);
        histogram.reset();
        assert_eq!(Buckets::of(&histogram), Buckets::default());
    }
}
