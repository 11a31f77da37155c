//! A tally as a merge needs it.

use super::{FullTally, Percentiles, Spread};
use crate::report::for_merge::{ActionTimes, Times};

impl Percentiles {
    /// Each bucket's highest value, and its count.
    fn counts(&self) -> Vec<(u64, u64)> {
        self.0.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value())).collect()
    }

    pub fn export(&self, spread: &Spread) -> Times {
        Times { count: spread.count, histogram: self.counts() }
    }
}

impl FullTally {
    pub fn export(&self) -> ActionTimes {
        let Self { tally, percentiles: [exec, e2e] } = self;
        ActionTimes {
            profiled: tally.profiled_count,
            cache_hits: tally.cache_hits.unwrap_or(0),
            exec: exec.export(&tally.exec),
            e2e: e2e.export(&tally.e2e),
        }
    }
}
