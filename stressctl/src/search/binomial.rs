//! The exact binomial test of whether few enough requests miss.

use statrs::distribution::{Binomial, DiscreteCDF};

use super::probe::Outcome;

#[derive(Clone, Copy, Debug)]
pub struct Test {
    allowed_share: f64,
    risk: f64,
}

impl Test {
    /// Both are fractions, over 0 and under 1.
    pub fn new(must_meet: f64, confidence: f64) -> Self {
        Self { allowed_share: 1.0 - must_meet, risk: 1.0 - confidence }
    }

    /// How many requests it takes to pass when none misses.
    pub fn fewest_to_pass(self) -> u64 {
        (self.risk.ln() / (1.0 - self.allowed_share).ln()).ceil() as u64
    }

    /// It passes if a fleet at the very limit would seldom miss so few, and fails if it would
    /// seldom miss so many.
    pub fn decide(self, requests: u64, misses: u64) -> Outcome {
        match Binomial::new(self.allowed_share, requests) {
            Ok(at_the_limit) if at_the_limit.cdf(misses) <= self.risk => Outcome::Pass,
            Ok(at_the_limit) if misses > 0 && at_the_limit.sf(misses - 1) <= self.risk => {
                Outcome::Fail
            }
            _ => Outcome::Undecided,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p99_at_99_percent_confidence() {
        let test = Test::new(0.99, 0.99);
        assert_eq!(test.fewest_to_pass(), 459);
        for (requests, misses, outcome) in [
            (0, 0, Outcome::Undecided),
            (458, 0, Outcome::Undecided),
            (459, 0, Outcome::Pass),
            (661, 1, Outcome::Undecided),
            (662, 1, Outcome::Pass),
            (1000, 18, Outcome::Undecided),
            (1000, 19, Outcome::Fail),
            (30, 30, Outcome::Fail),
            (20_000_000, 190_000, Outcome::Pass),
            (20_000_000, 200_000, Outcome::Undecided),
            (20_000_000, 210_000, Outcome::Fail),
        ] {
            assert_eq!(test.decide(requests, misses), outcome, "{misses} of {requests}");
        }
    }
}
