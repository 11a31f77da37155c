//! A GPU's burn-in tests as a merge needs them.

use serde::{Deserialize, Serialize};

use super::{Burns, Times};

#[derive(Default, Serialize, Deserialize)]
pub(in crate::detectors) struct SavedBurns {
    /// By the settings' models.
    tests: Vec<SavedTest>,
    memory_passes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct SavedTest {
    work: Option<u64>,
    skipped: Option<String>,
    floor: Option<f64>,
    /// The count and the summed device time: of all, and of those that shared no link.
    times: [(u64, f64); 2],
}

impl Burns {
    pub fn save(&self) -> SavedBurns {
        let tests = self.tests.iter().map(|record| SavedTest {
            work: record.work,
            skipped: record.skipped.clone(),
            floor: record.floor,
            times: [record.all, record.alone].map(|times| (times.count, times.device_ns)),
        });
        SavedBurns { tests: tests.collect(), memory_passes: self.memory_passes }
    }

    pub fn restore(&mut self, saved: &SavedBurns) {
        self.memory_passes = saved.memory_passes;
        for (record, saved) in self.tests.iter_mut().zip(&saved.tests) {
            (record.work, record.floor) = (saved.work, saved.floor);
            record.skipped.clone_from(&saved.skipped);
            [record.all, record.alone] =
                saved.times.map(|(count, device_ns)| Times { count, device_ns });
        }
    }
}
