//! What a GPU did in the burn-in tests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Evidence;
use crate::{Rate, Standard, Test};

/// One GPU in one test.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TestEvidence {
    /// The operations or bytes in one Infer.
    pub work: Option<u64>,
    /// Why the worker skipped it.
    pub skipped: Option<String>,
    /// All of its Infers.
    pub all: TestTimes,
    /// Those that shared no link with another card's.
    pub alone: TestTimes,
    /// Its floor, if its run stored that in place of the user's floors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_floor: Option<f64>,
}

/// Some of a test's Infers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TestTimes {
    /// How many succeeded.
    pub count: u64,
    /// Their summed device time.
    pub device_ns: f64,
}

impl TestTimes {
    /// Counts one more.
    pub fn add(&mut self, device_ns: u64) {
        (self.count, self.device_ns) = (self.count + 1, self.device_ns + device_ns as f64);
    }
}

impl TestEvidence {
    pub(crate) fn has_run(&self) -> bool {
        self.all.count > 0
    }

    fn rate(&self, test: Test, TestTimes { count, device_ns }: TestTimes) -> Option<f64> {
        let work = self.work? as f64 * count as f64;
        (count > 0).then_some(work / device_ns / test.unit().1)
    }
}

impl Evidence {
    /// The rate by which the card may be judged. One Infer is enough, so that a card cannot
    /// escape by being too slow to end many.
    pub(crate) fn rate(&self, test: Test) -> Option<f64> {
        self.tests.get(&test).and_then(|it| it.rate(test, it.alone))
    }

    pub(crate) fn floor(&self, test: Test, standard: &Standard) -> Option<f64> {
        let offered =
            self.tests.get(&test).filter(|it| it.work.is_some() || it.skipped.is_some())?;
        offered.stored_floor.or_else(|| standard.floors.of(test, &self.facts))
    }

    /// Each test's rate, for a summary. One that shared a link is shown with no floor.
    pub fn rates(&self, standard: &Standard) -> BTreeMap<String, Rate> {
        let round = |figure: f64| (figure * 1e3).round() / 1e3;
        let rate = |(&test, it): (&Test, &TestEvidence)| {
            let is_shared = self.rate(test).is_none() && it.has_run();
            let rate = Rate {
                value: self.rate(test).or(it.rate(test, it.all)).map(round),
                unit: test.unit().0.into(),
                floor: self.floor(test, standard).filter(|_| !is_shared).map(round),
                skipped: it.skipped.clone(),
            };
            (test.to_string(), rate)
        };
        self.tests.iter().map(rate).collect()
    }
}
