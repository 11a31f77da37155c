//! Holds the clock in each window's Infers to its settled value and to its peers', for `throttled`.

use gpu_health::{
    Kind,
    evidence::{Clock, SUSTAINED_WINDOWS, Throttling},
    peers::highest,
};

use crate::detectors::{
    checker::{Checker, slot},
    records::{GpuRecord, Records},
    streak::Streak,
};

/// A card that is hardly used lowers its clock by design.
const MIN_CLOCKS: u64 = 8;

/// By GPU.
#[derive(Default)]
pub(super) struct Clocks(Vec<Watch>);

#[derive(Default)]
struct Watch {
    /// The latest windows' means, newest last; 0 before there are any.
    recent_mhz: [f64; SUSTAINED_WINDOWS as usize],
    /// Its clock after the warm-up, or the highest that it has sustained since.
    settled_mhz: f64,
    low: Streak,
}

impl Watch {
    fn add(&mut self, mhz: f64, clock: &mut Clock) {
        self.recent_mhz[0] = mhz;
        self.recent_mhz.rotate_left(1);
        let sustained =
            if clock.windows == 0 { mhz } else { self.recent_mhz.into_iter().fold(mhz, f64::min) };
        self.settled_mhz = self.settled_mhz.max(sustained);
        clock.windows += 1;
        if clock.windows >= SUSTAINED_WINDOWS {
            let ceiling = self.recent_mhz.into_iter().fold(mhz, f64::max);
            clock.lowest_mhz = Some(clock.lowest_mhz.map_or(ceiling, |known| known.min(ceiling)));
        }
    }
}

impl Checker for Clocks {
    fn kind(&self) -> Kind {
        Kind::Throttled
    }

    fn window_closed(&mut self, run: &mut Records) {
        let mean = |gpu: &mut GpuRecord| {
            let (sum, count) =
                (gpu.clock_mhz.1 >= MIN_CLOCKS).then(|| std::mem::take(&mut gpu.clock_mhz))?;
            Some((gpu.index, gpu.like_group, sum as f64 / count as f64))
        };
        let means: Vec<_> = run.gpus.iter_mut().filter_map(mean).collect();
        let peers = highest(means.iter().map(|&(_, group, mhz)| (group, mhz)));
        for (gpu, group, mhz) in means {
            let (watch, clock) = (slot(&mut self.0, gpu), &mut run.fleet.cards[gpu].clock);
            watch.add(mhz, clock);
            let usual_mhz = peers.get(&group).map_or(0.0, |&mhz| mhz).max(watch.settled_mhz);
            let seen =
                Throttling { mhz, usual_mhz, is_against_peers: usual_mhz > watch.settled_mhz };
            let low = seen.is_fault(&run.standard).then_some((-mhz, seen));
            run.gpus[gpu].was_clock_low = low.is_some();
            run.has_changed |= watch.low.add(low, run.now, &mut clock.episode);
        }
    }
}
