//! Whether one card is slower than it was.

use stress_controller::report::{GpuSummary, Stats};

use crate::report::page::{text, time};

/// Standard errors. It is strict because a comparison tests thousands of GPUs.
const DEVIATIONS: f64 = 4.0;
const FEWEST_ACTIONS: u64 = 10;

#[derive(Clone, Copy)]
pub struct Tolerance {
    pub tolerance: f64,
    /// How far the fleet's Infer and load times differ by chance, as shares. `None` where mean
    /// times cannot be compared, as in a check, whose tests take turns.
    pub fleet_noise: Option<[f64; 2]>,
    /// The GPUs were given a mix of work, so their times count as shares of their profiles.
    pub is_mixed: bool,
}

impl Tolerance {
    /// Each way in which the second is slower.
    pub fn slowdowns(&self, [before, after]: [&GpuSummary; 2]) -> Vec<String> {
        let rates = after.rates.iter().filter_map(|(test, now)| {
            let then = before.rates.get(test)?;
            // A run keeps a link's floor only if the card had its turn alone.
            let was_shared = test.parse().is_ok_and(gpu_health::Test::is_link)
                && then.floor.and(now.floor).is_none();
            let (from, to) = (then.value?, now.value?);
            (to < from * (1.0 - self.tolerance) && !was_shared).then(|| {
                let (test, unit, percent) =
                    (text(test), text(&now.unit), 100.0 * (to / from - 1.0));
                format!("{test} {from:.1} -> {to:.1} {unit} ({percent:+.1}%)")
            })
        });
        let lanes =
            [("Infer", [&before.infer, &after.infer]), ("load", [&before.load, &after.load])];
        let lanes = lanes.into_iter().zip(self.fleet_noise.into_iter().flatten());
        let times = lanes.filter_map(|((lane, stats), noise)| {
            Some(format!("{lane} {}", self.longer(stats, noise)?))
        });
        rates.chain(times).collect()
    }

    fn longer(&self, stats @ [before, after]: [&Stats; 2], fleet_noise: f64) -> Option<String> {
        let (from, to) = (before.exec_ns.as_ref()?.mean, after.exec_ns.as_ref()?.mean);
        let profiles = before.profiled_ns.zip(after.profiled_ns).filter(|_| self.is_mixed);
        let change = to / from / profiles.map_or(1.0, |(before, after)| after / before) - 1.0;
        let [Some(first), Some(second)] = stats.map(greatest_error) else { return None };
        let allowed = self.tolerance.max(fleet_noise).max(DEVIATIONS * first.hypot(second));
        (change > allowed).then(|| {
            let against = if profiles.is_some() { " against its profile" } else { "" };
            let [from, to] = [from, to].map(|ns| time(Some(ns)));
            format!("device mean {from} -> {to} ({:+.1}%{against})", 100.0 * change)
        })
    }
}

/// The standard error of the mean device time at most, as a share. A GPU's variance is not stored,
/// but cannot exceed (max - mean)(mean - min), by the Bhatia-Davis inequality.
fn greatest_error(stats: &Stats) -> Option<f64> {
    let times = stats.exec_ns.as_ref().filter(|_| stats.count >= FEWEST_ACTIONS)?;
    let variance = (times.max as f64 - times.mean) * (times.mean - times.min as f64);
    Some((variance.max(0.0) / stats.count as f64).sqrt() / times.mean)
}
