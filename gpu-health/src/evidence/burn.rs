//! What a GPU did in the burn-in tests.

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
    /// The longest that each of those took, for half a second on end.
    pub slowest_ns: Option<u64>,
    /// For how long the card was at work on it. Only format 1 lacks this.
    pub ran_ns: Option<u64>,
    /// The highest of the power readings that were of this test alone, and how many there were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_w: Option<(f64, u32)>,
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
        offered.stored_floor.or_else(|| standard.floors.of(test, self))
    }

    /// The rate of its slowest half second, or of the whole run if that is lower.
    pub(crate) fn lowest_rate(&self, test: Test) -> Option<f64> {
        let (whole, evidence) = (self.rate(test)?, &self.tests[&test]);
        let slowest = evidence.slowest_ns.map(|ns| TestTimes { count: 1, device_ns: ns as f64 });
        Some(slowest.and_then(|it| evidence.rate(test, it)).map_or(whole, |rate| rate.min(whole)))
    }

    /// For a summary. A rate that shared a link is shown with no floor.
    pub(crate) fn shown_rate(&self, test: Test, standard: &Standard) -> Rate {
        let (it, round) = (&self.tests[&test], |figure: f64| (figure * 1e3).round() / 1e3);
        let is_shared = self.rate(test).is_none() && it.has_run();
        let value = self.rate(test).or(it.rate(test, it.all)).map(round);
        Rate {
            value,
            lowest: self.lowest_rate(test).map(round).filter(|&lowest| Some(lowest) < value),
            floor: self.floor(test, standard).filter(|_| !is_shared).map(round),
            power_w: it.power_w.map(|(watts, _)| watts),
            skipped: it.skipped.clone(),
            ..Rate::unknown(test)
        }
    }
}
