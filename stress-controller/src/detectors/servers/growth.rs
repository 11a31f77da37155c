//! Tells growth that goes on from growth that levels off, and from noise.

use super::trace::{Trace, mean, parts, scatter};

/// Healthy servers' heaps creep by less than these.
const LEAST_BYTES_PER_STEP: f64 = 64.0 * 1024.0;
const LEAST_BYTES_IN_ALL: f64 = 2.0 * 1024.0 * 1024.0;
/// The growth is at least this many standard errors.
const LEAST_SIGNIFICANCE: f64 = 5.0;
/// The slowest third of the later steps grows at least this share of their mean.
const LEAST_SHARE: f64 = 0.4;

/// The later half of some steps in memory. The first ones fill caches and pools, and are ignored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub bytes_per_step: f64,
    pub steps: u64,
    /// Steady growth of more than this a step would be seen.
    pub resolution: f64,
    pub goes_on: bool,
}

impl Growth {
    pub fn of(steps: &Trace, least_steps: usize) -> Option<Self> {
        let all = &steps.points;
        let later = &all[all.len().checked_sub((all.len() / 2).max(3))?..];
        let (bytes_per_step, count) = (mean(later), later.len() as f64);
        let steps = count * steps.values_per_point();
        let resolution = (LEAST_SIGNIFICANCE * scatter(later) / count.sqrt())
            .max(LEAST_BYTES_IN_ALL / steps)
            .max(LEAST_BYTES_PER_STEP);
        let is_steady =
            parts::<3>(later).into_iter().all(|third| mean(third) >= LEAST_SHARE * bytes_per_step);
        let goes_on = is_steady && bytes_per_step > resolution;
        (all.len() >= least_steps).then_some(Self {
            bytes_per_step,
            steps: steps as u64,
            resolution,
            goes_on,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn goes_on(mebibytes: impl IntoIterator<Item = f64>) -> Option<bool> {
        let mut steps = Trace::default();
        mebibytes.into_iter().for_each(|step| steps.push(step * 1048576.0));
        Growth::of(&steps, 4).map(|growth| growth.goes_on)
    }

    #[test]
    fn only_growth_that_lasts_to_the_end_goes_on() {
        assert_eq!(goes_on([9.0; 3]), None);
        assert_eq!(goes_on([90.0, 1.1, 0.9, 1.0]), Some(true));
        assert_eq!(goes_on([0.0, 0.0, 64.0].repeat(6)), Some(true), "a heap that grows in chunks");
        assert_eq!(goes_on([0.1; 2000]), Some(true), "a small leak in a long run");
        assert_eq!(goes_on([[9.0; 8].as_slice(), &[0.0; 2]].concat()), Some(false));
        assert_eq!(goes_on((0..12).map(|step| 900.0 * 0.6f64.powi(step))), Some(false));
        assert_eq!(goes_on([0.0, 0.0, 0.0, 0.0, 0.0, 50.0]), Some(false), "one jump");
        assert_eq!(goes_on([0.1; 12]), Some(false));
        assert_eq!(goes_on([30.0, -20.0].repeat(6)), Some(false));
    }
}
