//! Times the burn-in tests.
//!
//! These hold a card at its power cap, where its clock falls by design. So they are judged by their
//! rates, and neither they nor the work beside them go to the checks of time and clock.

use std::{collections::HashMap, time::Duration};

use gpu_health::{Evidence, Test};

use crate::{stats::Sample, types::GpuId};

/// A card's clock is taken to be back up this long after a test.
pub(crate) const RECOVERY: Duration = Duration::from_millis(1500);
/// A card has its worker's links to itself once it has ended this many tests of them in a row.
const ALONE_AFTER: u32 = 3;

#[derive(Default)]
pub(super) struct Burns {
    last_tests: HashMap<GpuId, Test>,
    /// By worker: the GPU that last ended a test of its links, and how many it has in a row.
    link_users: HashMap<u32, (GpuId, u32)>,
}

impl Burns {
    pub fn add(
        &mut self,
        test: Test,
        sample: &Sample,
        worker: u32,
        is_check: bool,
        card: &mut Evidence,
    ) {
        let Some(device_ns @ 1..) = sample.measured.device_ns else { return };
        let times = card.tests.entry(test).or_default();
        times.all.add(device_ns);
        let is_repeat = self.last_tests.insert(sample.gpu, test) == Some(test);
        let (user, in_a_row) = self.link_users.entry(worker).or_insert((sample.gpu, 0));
        if test.is_link() {
            *in_a_row = if *user == sample.gpu { in_a_row.saturating_add(1) } else { 1 };
            *user = sample.gpu;
        }
        let is_alone = match (test.is_link(), is_check) {
            (false, _) => true,
            (true, false) => *in_a_row >= ALONE_AFTER && !sample.beside_load,
            // A health check gives each card a turn, and later mixes the tests.
            (true, true) => is_repeat || times.all.count == 1,
        };
        if is_alone {
            // The first may have had to wake the card up.
            if times.all.count == 2 {
                times.alone = Default::default();
            }
            times.alone.add(device_ns);
        }
    }
}
