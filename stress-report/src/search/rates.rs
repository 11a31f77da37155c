//! Which rate to try next: double or halve until the answer is bracketed, then bisect.

#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub min: f64,
    pub start: f64,
    pub max: f64,
    pub precision: f64,
}

/// To four digits, which is finer than any precision that can be asked for.
pub fn rounded(rate: f64) -> f64 {
    format!("{rate:.3e}").parse().unwrap_or(rate)
}

impl Rates {
    pub fn next(self, highest_passed: Option<f64>, lowest_not_passed: Option<f64>) -> Option<f64> {
        let Self { min, start, max, precision } = self;
        match (highest_passed, lowest_not_passed) {
            (None, None) => Some(start),
            (Some(low), None) => (low < max).then(|| (2.0 * low).min(max)),
            (None, Some(high)) => (high > min).then(|| rounded(high / 2.0).max(min)),
            (Some(low), Some(high)) => Some(rounded((low * high).sqrt()))
                .filter(|&middle| high > low * (1.0 + precision) && low < middle && middle < high),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn climb(capacity: f64, precision: f64) -> (Option<f64>, Vec<f64>) {
        let rates = Rates { min: 10.0, start: 250.0, max: 1e6, precision };
        let (mut passed, mut not_passed, mut tried) = (None, None, Vec::new());
        while let Some(rate) = rates.next(passed, not_passed) {
            *if rate <= capacity { &mut passed } else { &mut not_passed } = Some(rate);
            tried.push(rate);
        }
        (passed, tried)
    }

    #[test]
    fn it_doubles_then_bisects_and_stays_within_its_limits() {
        assert_eq!(
            climb(600.0, 0.1),
            (Some(594.6), vec![250.0, 500.0, 1000.0, 707.1, 594.6, 648.4])
        );
        assert_eq!(climb(9.0, 0.1), (None, vec![250.0, 125.0, 62.5, 31.25, 15.62, 10.0]));
        assert_eq!(climb(2e6, 0.1).0, Some(1e6));
    }

    proptest! {
        #[test]
        fn it_ends_just_under_the_capacity(capacity in 10.0..1e6f64, precision in 0.002..0.5f64) {
            let found = climb(capacity, precision).0.unwrap();
            prop_assert!(found <= capacity && capacity <= found * (1.0 + precision));
        }
    }
}
