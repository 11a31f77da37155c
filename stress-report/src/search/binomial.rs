//! The exact binomial test of whether few enough requests miss.

use serde::{Deserialize, Serialize};
use statrs::distribution::{Binomial, DiscreteCDF};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Decision {
    Pass,
    Fail,
    Undecided,
}

#[derive(Clone, Copy, Debug)]
pub struct BinomialTest {
    allowed_share: f64,
    risk: f64,
}

impl BinomialTest {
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
    pub fn decide(self, requests: u64, misses: u64) -> Decision {
        match Binomial::new(self.allowed_share, requests) {
            Ok(at_the_limit) if at_the_limit.cdf(misses) <= self.risk => Decision::Pass,
            Ok(at_the_limit) if misses > 0 && at_the_limit.sf(misses - 1) <= self.risk => {
                Decision::Fail
            }
            _ => Decision::Undecided,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p99_at_99_percent_confidence() {
        let test = BinomialTest::new(0.99, 0.99);
        assert_eq!(test.fewest_to_pass(), 459);
        for (requests, misses, outcome) in [
            (0, 0, Decision::Undecided),
            (458, 0, Decision::Undecided),
            (459, 0, Decision::Pass),
            (661, 1, Decision::Undecided),
            (662, 1, Decision::Pass),
            (1000, 18, Decision::Undecided),
            (1000, 19, Decision::Fail),
            (30, 30, Decision::Fail),
            (20_000_000, 190_000, Decision::Pass),
            (20_000_000, 200_000, Decision::Undecided),
            (20_000_000, 210_000, Decision::Fail),
        ] {
            assert_eq!(test.decide(requests, misses), outcome, "{misses} of {requests}");
        }
    }
}
