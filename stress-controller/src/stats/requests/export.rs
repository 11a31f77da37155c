//! The run's requests as a merge needs them.

use super::RequestCounter;
use crate::report::for_merge::Times;

impl RequestCounter {
    pub fn export(&self) -> [Times; 2] {
        self.tallies[1].times.each_ref().map(|(spread, percentiles)| percentiles.export(spread))
    }
}
