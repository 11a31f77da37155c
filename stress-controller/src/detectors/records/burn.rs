//! Times the burn-in tests.
//!
//! These hold a card at its power cap, where its clock falls by design. So they are judged by their
//! rates, and neither they nor the work beside them go to the checks of time and clock.

use std::{collections::HashMap, time::Duration};

use gpu_health::{Evidence, Test, evidence::WINDOW};

use crate::{
    stats::Sample,
    types::{GpuId, Time, nanos},
};

/// A card's clock is taken to be back up this long after a test.
pub(crate) const RECOVERY: Duration = Duration::from_millis(1500);
/// A power reading is a mean over a second, and may be half a second old.
const POWER_SETTLES: Duration = Duration::from_millis(1500);
/// A card has its worker's links to itself once it has ended this many tests of them in a row.
const ALONE_AFTER: u32 = 3;
/// Fewer slow Infers in a row may be one pause of the host.
const LEAST_SLOW_INFERS: u32 = 3;

#[derive(Default)]
pub(super) struct Burns {
    latest: HashMap<GpuId, Latest>,
    /// By worker: the GPU that last ended a test of its links, and how many it has in a row.
    link_users: HashMap<u32, (GpuId, u32)>,
}

#[derive(Default)]
struct Latest {
    test: Option<Test>,
    /// When the first of its Infers in a row ended, and the last.
    began: Time,
    ended: Time,
    /// Infers in a row that were all slower than the test's slowest window so far.
    slower: Option<Window>,
}

struct Window {
    infers: u32,
    length_ns: u64,
    fastest_ns: u64,
}

impl Burns {
    /// The test that a reading of the card's power would be of, if it is of one alone.
    pub fn settled_test(&self, gpu: GpuId, now: Time) -> Option<Test> {
        let latest = self.latest.get(&gpu)?;
        latest
            .test
            .filter(|test| !test.is_copy())
            .filter(|_| latest.ended - latest.began >= POWER_SETTLES && now - latest.ended < WINDOW)
    }

    /// Returns whether the card had the links to itself, if the test uses them.
    pub fn add(
        &mut self,
        test: Test,
        sample: &Sample,
        (worker, now): (u32, Time),
        is_check: bool,
        card: &mut Evidence,
    ) -> bool {
        let Some(device_ns @ 1..) = sample.measured.device_ns else { return false };
        let (times, latest) =
            (card.tests.entry(test).or_default(), self.latest.entry(sample.gpu).or_default());
        times.all.add(device_ns);
        // Infers overlap in the worker's queue, and a controller that was paused sees one long gap.
        let in_worker_ns = sample.measured.in_worker_ns.unwrap_or(sample.measured.e2e_ns);
        let gap_ns = nanos(now - std::mem::replace(&mut latest.ended, now));
        *times.ran_ns.get_or_insert(0) += gap_ns.min(in_worker_ns).max(device_ns);

        let is_repeat = latest.test.replace(test) == Some(test);
        if !is_repeat {
            latest.began = now;
        }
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
        if is_alone && is_repeat && Some(device_ns) > times.slowest_ns {
            let window = Window { infers: 0, length_ns: 0, fastest_ns: device_ns };
            let Window { infers, length_ns, fastest_ns } = latest.slower.get_or_insert(window);
            (*infers, *length_ns) = (*infers + 1, *length_ns + device_ns);
            *fastest_ns = device_ns.min(*fastest_ns);
            if *infers >= LEAST_SLOW_INFERS && *length_ns >= nanos(WINDOW) {
                times.slowest_ns = latest.slower.take().map(|window| window.fastest_ns);
            }
        } else {
            latest.slower = None;
        }
        is_alone
    }
}
