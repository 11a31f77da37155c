//! What each GPU did in the burn-in tests.
//!
//! These hold a card at its power cap, where its clock falls by design. So they are judged by their
//! rates, and neither they nor the work beside them go to the checks of time and clock.

mod saved;

use std::time::Duration;

pub(super) use self::saved::SavedBurns;
use super::{
    facts::Facts,
    floor::floor,
    records::{GpuRecord, Records},
};
use crate::{
    settings::Test,
    stats::Sample,
    types::{GpuId, Time},
};

/// A card's clock is taken to be back up this long after a test.
pub(crate) const RECOVERY: Duration = Duration::from_millis(1500);
/// A card has its worker's links to itself once it has ended this many tests of them in a row.
const ALONE_AFTER: u32 = 3;

#[derive(Default)]
pub(super) struct TestRecord {
    pub test: Option<Test>,
    /// In one Infer.
    work: Option<u64>,
    pub skipped: Option<String>,
    pub floor: Option<f64>,
    all: Times,
    /// Those that shared no link.
    alone: Times,
}

#[derive(Clone, Copy, Default)]
struct Times {
    count: u64,
    device_ns: f64,
}

impl TestRecord {
    pub fn has_run(&self) -> bool {
        self.all.count > 0
    }

    /// The rate by which the card may be judged. One Infer is enough, so that a card cannot
    /// escape by being too slow to end many.
    pub fn own_rate(&self) -> Option<f64> {
        self.rate(self.alone)
    }

    pub fn any_rate(&self) -> Option<f64> {
        self.own_rate().or(self.rate(self.all))
    }

    fn rate(&self, Times { count, device_ns }: Times) -> Option<f64> {
        let work = self.work? as f64 * count as f64;
        (count > 0).then_some(work / device_ns / self.test?.unit().1)
    }
}

#[derive(Default)]
pub(super) struct Burns {
    /// By the settings' models; empty if none is a test.
    pub tests: Vec<TestRecord>,
    pub recovered_at: Time,
    pub memory_passes: Option<u64>,
    last_test: Option<Test>,
}

/// The GPU of a worker that last ended a test of its links, and how many it has in a row.
pub(super) type LinkUser = (usize, u32);

impl GpuRecord {
    pub(super) fn tests(&self) -> impl Iterator<Item = (Test, &TestRecord)> {
        self.burns.tests.iter().filter_map(|record| Some((record.test?, record)))
    }

    pub(super) fn has_burned(&self) -> bool {
        self.tests().any(|(_, record)| record.has_run())
    }
}

impl Records {
    pub(super) fn new_burns(&self) -> Burns {
        let models = self.settings.models.iter().filter(|_| self.has_tests);
        let tests = models.map(|model| Test::of_model(&model.path));
        let tests = tests.map(|test| TestRecord { test, ..Default::default() }).collect();
        Burns { tests, ..Default::default() }
    }

    pub(super) fn read_tests(&mut self, gpu: GpuId, facts: Facts<'_>) {
        let burns = &mut self.gpus[gpu.index()].burns;
        burns.memory_passes = burns.memory_passes.max(facts.count("memory_passes"));
        for record in &mut burns.tests {
            let Some(test) = record.test else { continue };
            let Some(said) = facts.text(test.fact()) else { continue };
            record.skipped = said.strip_prefix("skipped:").map(|why| why.trim().into());
            record.work = said.parse().ok().filter(|&work| work > 0).or(record.work);
            record.floor = floor(test, facts, &self.settings.floors).or(record.floor);
        }
    }

    /// A test's Infer succeeded.
    pub fn burned(&mut self, sample: &Sample, is_measured: bool, now: Time) {
        let gpu = &mut self.gpus[sample.gpu.index()];
        gpu.burns.recovered_at = now + RECOVERY;
        let record = &mut gpu.burns.tests[sample.entry as usize];
        let (Some(test), true, Some(device_ns @ 1..)) =
            (record.test, is_measured, sample.measured.device_ns)
        else {
            return;
        };
        let add = |times: &mut Times| {
            (times.count, times.device_ns) = (times.count + 1, times.device_ns + device_ns as f64)
        };
        add(&mut record.all);
        let is_repeat = gpu.burns.last_test.replace(test) == Some(test);
        let (user, in_a_row) = &mut self.link_users[gpu.place.worker as usize];
        if test.is_link() {
            *in_a_row = if *user == gpu.index { in_a_row.saturating_add(1) } else { 1 };
            *user = gpu.index;
        }
        let is_alone = match (test.is_link(), self.settings.level) {
            (false, _) => true,
            (true, None) => *in_a_row >= ALONE_AFTER && !sample.beside_load,
            // A health check gives each card a turn, and later mixes the tests.
            (true, Some(_)) => is_repeat || record.all.count == 1,
        };
        if is_alone {
            // The first may have had to wake the card up.
            if record.all.count == 2 {
                record.alone = Times::default();
            }
            add(&mut record.alone);
        }
    }
}
