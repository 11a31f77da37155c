//! The run's tokens as a merge needs them.

use super::{Percentiles, Times, TokenRecorder, TokenTally};
use crate::report::for_merge::TokenTimes;

impl TokenRecorder {
    /// The fleet's, and each model's.
    pub fn export(&self) -> (TokenTimes, Vec<TokenTimes>) {
        let export = |tally: &TokenTally<Percentiles>| {
            [&tally.ttft, &tally.itl, &tally.tpot].map(|Times(spread, all)| all.export(spread))
        };
        (export(&self.fleet), self.models.iter().map(export).collect())
    }
}
