//! The `throttled` finding, from the clock that each Infer's result carries.

use super::{
    Finding, Kind, Names,
    judge::{SUSTAINED_WINDOWS, Watch, medians},
};
use crate::Time;

/// A card that is hardly used lowers its clock by design.
const MIN_SAMPLES: u64 = 8;

#[derive(Clone, Copy)]
struct Throttling {
    mhz: f64,
    usual_mhz: f64,
    is_against_peers: bool,
    first_seen: Time,
}

#[derive(Default)]
pub(super) struct ClockWatch {
    sum_mhz: u64,
    count: u64,
    /// The latest windows' means, newest last; 0 before there are any.
    recent_mhz: [f64; SUSTAINED_WINDOWS as usize],
    /// Its clock after the warm-up, or the highest that it has sustained since.
    settled_mhz: f64,
    windows: u32,
    low_windows: u32,
    worst: Option<Throttling>,
    /// The last reasons that the worker gave for throttling.
    pub reasons: Option<String>,
}

impl ClockWatch {
    #[inline]
    pub fn add(&mut self, mhz: u32) {
        self.sum_mhz += u64::from(mhz);
        self.count += u64::from(mhz != 0);
    }

    pub fn is_throttled(&self) -> bool {
        self.worst.is_some()
    }

    pub fn is_tested(&self) -> bool {
        self.windows >= SUSTAINED_WINDOWS
    }

    fn close_window(&mut self) -> Option<f64> {
        if self.count < MIN_SAMPLES {
            return None;
        }
        let mhz = std::mem::take(&mut self.sum_mhz) as f64 / std::mem::take(&mut self.count) as f64;
        self.recent_mhz[0] = mhz;
        self.recent_mhz.rotate_left(1);
        let sustained =
            if self.windows == 0 { mhz } else { self.recent_mhz.into_iter().fold(mhz, f64::min) };
        self.settled_mhz = self.settled_mhz.max(sustained);
        self.windows += 1;
        Some(mhz)
    }
}

/// Returns whether anything new was found.
pub(super) fn close_window(gpus: &mut [Watch], threshold: f64, now: Time) -> bool {
    let means: Vec<_> = gpus.iter_mut().map(|watch| watch.clock.close_window()).collect();
    let peers = medians(
        gpus.iter().zip(&means).filter_map(|(watch, mhz)| Some((watch.make, (*mhz)?))),
        true,
    );
    let mut is_news = false;
    for (watch, mhz) in gpus.iter_mut().zip(means) {
        let (clock, Some(mhz)) = (&mut watch.clock, mhz) else { continue };
        let usual_mhz =
            peers.get(&watch.make).map_or(clock.settled_mhz, |peers| peers.max(clock.settled_mhz));
        clock.low_windows =
            if mhz < usual_mhz * (1.0 - threshold) { clock.low_windows + 1 } else { 0 };
        if clock.low_windows >= SUSTAINED_WINDOWS && clock.worst.is_none_or(|worst| mhz < worst.mhz)
        {
            is_news |= clock.worst.is_none();
            let first_seen = clock.worst.map_or(now, |worst| worst.first_seen);
            clock.worst = Some(Throttling {
                mhz,
                usual_mhz,
                is_against_peers: usual_mhz > clock.settled_mhz,
                first_seen,
            });
        }
    }
    is_news
}

pub(super) fn finding(watch: &Watch, names: &Names<'_>) -> Option<Finding> {
    let Throttling { mhz, usual_mhz, is_against_peers, first_seen } = watch.clock.worst?;
    let whose = if is_against_peers { "on like GPUs" } else { "earlier" };
    let message = format!("its clock stayed at {mhz:.0} MHz against {usual_mhz:.0} MHz {whose}");
    let mut finding = names
        .finding(Kind::Throttled, Some(watch.place), message)
        .count("clock_mhz", mhz as i64)
        .count("reference_mhz", usual_mhz as i64)
        .count("first_at_ns", first_seen.0);
    if let Some(reasons) = &watch.clock.reasons {
        finding.message += &format!("; the card says: {reasons}");
        finding = finding.text("reasons", reasons);
    }
    Some(finding)
}
