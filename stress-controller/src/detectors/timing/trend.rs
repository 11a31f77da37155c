//! Looks for a steady rise at every time scale, in memory that does not grow with the run.

use gpu_health::evidence::Excess;

use crate::detectors::records::series::Moments;

/// A trend is this many means, each higher than the last. A single step makes two rises at most.
const POINTS: usize = 5;
/// Each of a trend's rises is at least this share of the whole.
const LEAST_STEP: f64 = 0.1;
/// The whole rise is at least this many standard errors.
const LEAST_SIGNIFICANCE: f64 = 6.0;
/// The last one's five points span 15 days.
const LEVELS: usize = 20;

/// Single precision is far finer than any threshold, and a fleet has many of these.
#[derive(Clone, Copy, Debug)]
struct Point {
    mean: f32,
    variance_of_mean: f32,
}

/// The latest means at one time scale. Each level's points are twice as long as the one before's.
#[derive(Clone, Copy, Debug)]
struct Level {
    /// Oldest first. NaN, which is part of no rise, until there have been enough.
    earlier: [Point; POINTS - 1],
    samples_in_latest: f32,
}

#[derive(Debug)]
pub(super) struct Trend {
    windows: u64,
    levels: [Level; LEVELS],
    /// The largest ratio of a rise that was steady but for one step, as when it ends between points.
    pub nearly_steady: f64,
}

impl Default for Trend {
    fn default() -> Self {
        let unknown = Point { mean: f32::NAN, variance_of_mean: f32::NAN };
        let empty = Level { earlier: [unknown; POINTS - 1], samples_in_latest: 0.0 };
        Self { windows: 0, levels: [empty; LEVELS], nearly_steady: 1.0 }
    }
}

impl Trend {
    /// Adds a window, and gives the largest steady rise that ends with it.
    pub fn extend(&mut self, mut latest: Moments) -> Option<Excess> {
        self.windows += 1;
        // Every second point of a level pairs with the one before it, for the next level.
        let reached = 1 + self.windows.trailing_zeros() as usize;
        let rises = self.levels.iter_mut().take(reached).filter_map(|level| {
            let [first, second, third, before] = level.earlier;
            let point = Point {
                mean: latest.mean()? as f32,
                variance_of_mean: latest.variance_of_mean() as f32,
            };
            let before_moments = Moments::with(
                level.samples_in_latest as u64,
                before.mean.into(),
                before.variance_of_mean.into(),
            );
            *level = Level {
                earlier: [second, third, before, point],
                samples_in_latest: latest.count as f32,
            };
            latest = before_moments.merged(latest);
            let (rise, flat_steps) = significant_rise([first, second, third, before, point])?;
            if flat_steps == 1 {
                self.nearly_steady = self.nearly_steady.max(rise.ratio());
            }
            (flat_steps == 0).then_some(rise)
        });
        rises.max_by(|a, b| a.ratio().total_cmp(&b.ratio()))
    }

    pub fn is_long_enough(&self) -> bool {
        self.windows >= POINTS as u64
    }
}

/// With how many of its steps are too small a share of it.
fn significant_rise(points: [Point; POINTS]) -> Option<(Excess, usize)> {
    let means = points.map(|point| f64::from(point.mean));
    let (first, last) = (means[0], means[POINTS - 1]);
    let variances: f64 = points.iter().map(|point| f64::from(point.variance_of_mean)).sum();
    let noise = (variances * 2.0 / POINTS as f64).sqrt();
    let is_rise = |pair: &&[f64]| pair[1] - pair[0] >= LEAST_STEP * (last - first);
    let flat_steps = POINTS - 1 - means.windows(2).filter(is_rise).count();
    (last - first > LEAST_SIGNIFICANCE * noise)
        .then_some((Excess { ns: last, reference_ns: first }, flat_steps))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest rise in windows of 100 samples that have these means and a 10% spread.
    fn largest_ratio(means: impl Iterator<Item = f64>) -> Option<f64> {
        let mut trend = Trend::default();
        let windows = means.map(|mean| Moments::with(100, mean, (mean / 100.0).powi(2)));
        windows.filter_map(|window| trend.extend(window)).map(Excess::ratio).reduce(f64::max)
    }

    #[test]
    fn a_rise_over_two_weeks_is_found_though_each_window_is_lost_in_the_noise() {
        let windows = (POINTS as u32) << (LEVELS - 1);
        let mean = |window| 3e6 * (1.0 + 0.1 * f64::from(window) / f64::from(windows));
        // From the middle of the first fifth to the middle of the last.
        assert!((largest_ratio((0..windows).map(mean)).unwrap() - 1.09 / 1.01).abs() < 1e-4);
        assert_eq!(largest_ratio((0..1000).map(mean)), None);
    }

    #[test]
    fn a_rise_that_ends_before_the_last_point_is_nearly_steady() {
        let mut trend = Trend::default();
        for mean in [100.0, 102.0, 104.0, 106.0, 106.0] {
            assert!(trend.extend(Moments::with(100, mean, 0.01)).is_none());
        }
        assert_eq!(trend.nearly_steady, 1.06);
    }

    #[test]
    fn a_single_step_is_no_trend_at_any_scale() {
        for step_at in [1, 3, 100, 777] {
            let mean = |window| if window < step_at { 3e6 } else { 6e6 };
            assert_eq!(largest_ratio((0..4096).map(mean)), None);
        }
    }
}
