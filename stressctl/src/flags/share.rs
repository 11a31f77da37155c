//! `--share`: one of several controllers takes its part of the workers and of the load.

use std::{fmt, str::FromStr};

use clap::Args;
use serde::{Serialize, Serializer};
use stress_launch::Failure;

use super::{FleetFlags, LoadFlags, VerdictFlags};

/// 2⁶⁴ over the golden ratio, whose multiples are spread more evenly than any other number's.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The other flags, and so the stored settings, stay those of the whole fleet.
#[derive(Args, Clone, Copy, Debug, Serialize)]
pub struct ShareFlag {
    /// Which of a trial's controllers this is
    #[arg(long, hide = true, value_name = "INDEX/COUNT")]
    #[serde(skip_serializing_if = "Option::is_none")]
    share: Option<Share>,
}

/// Workers are dealt out in turn, so that each share has some of every kind.
#[derive(Clone, Copy, Debug)]
struct Share {
    index: usize,
    count: usize,
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let share = numbers.map(|(index, count)| Self { index, count });
        share.filter(|it| it.index < it.count).ok_or("expected INDEX/COUNT, counting from 0")
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl Serialize for Share {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A stretch of the fleet's GPUs, if the shares' are laid end to end.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    from: u64,
    until: u64,
    of: u64,
}

impl Default for Portion {
    fn default() -> Self {
        Self { from: 0, until: 1, of: 1 }
    }
}

impl Portion {
    pub fn is_whole(self) -> bool {
        self.until - self.from == self.of
    }

    pub fn of(self, whole: f64) -> f64 {
        whole * ((self.until - self.from) as f64 / self.of as f64)
    }

    /// Rounded up, so that it is 0 only of 0.
    pub fn of_count(self, whole: u64) -> u64 {
        (u128::from(whole) * u128::from(self.until - self.from)).div_ceil(self.of.into()) as u64
    }

    /// Each request goes to one share, and any stretch of them is split in proportion.
    pub fn requests<T>(self, all: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        let is_own = move |number: u64| {
            let point = (u128::from(number.wrapping_mul(GOLDEN)) * u128::from(self.of)) >> 64;
            (self.from..self.until).contains(&(point as u64))
        };
        all.zip(0..).filter(move |&(_, number)| is_own(number)).map(|(request, _)| request)
    }
}

impl ShareFlag {
    /// This controller's, of a list with an item for each worker.
    pub fn own<T>(self, all: Vec<T>) -> Vec<T> {
        let Share { index, count } = self.share.unwrap_or(Share { index: 0, count: 1 });
        all.into_iter().skip(index).step_by(count).collect()
    }

    /// This controller's part of the load, and the flags that judge its own workers. Workers are
    /// weighed by `--expect-gpus`, and otherwise count alike.
    pub fn narrow(
        self,
        fleet: &FleetFlags,
        verdict: &VerdictFlags,
        workers: usize,
    ) -> Result<(Portion, VerdictFlags), Failure> {
        let (mut verdict, mut gpus) = (verdict.clone(), vec![1; workers]);
        let Some(Share { index, count }) = self.share else {
            return Ok((Portion::default(), verdict));
        };
        if workers < count {
            return Err(Failure::bad_input(format!(
                "--share: {count} shares need as many workers"
            )));
        }
        if verdict.expect_gpus.len() > 1 {
            if verdict.expect_gpus.len() != workers {
                return Err(VerdictFlags::unfit_counts(workers));
            }
            let most = fleet.gpus.unwrap_or(u32::MAX);
            gpus = verdict.expect_gpus.iter().map(|&it| it.min(most).max(1).into()).collect();
            verdict.expect_gpus = self.own(verdict.expect_gpus);
        }
        let before = |index: usize| {
            let shares = (0..count).cycle().zip(&gpus);
            shares.filter(|&(share, _)| share < index).map(|(_, gpus)| gpus).sum::<u64>()
        };
        let [from, until, of] = [index, index + 1, count].map(before);
        let portion = Portion { from, until, of };
        verdict.verify_budget = portion.of_count(verdict.verify_budget);
        Ok((portion, verdict))
    }

    pub fn refuse_gauges(self, LoadFlags { servers, .. }: &LoadFlags) -> Result<(), Failure> {
        let given = [("metrics", !servers.metrics.is_empty()), ("pid", !servers.pid.is_empty())];
        self.share.map_or(Ok(()), |_| super::refuse_given(&given, "a single controller"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_goes_to_one_share_and_any_stretch_is_split_in_proportion() {
        let portions =
            [(0, 4), (4, 12), (12, 13)].map(|(from, until)| Portion { from, until, of: 13 });
        let dealt = portions.map(|portion| Vec::from_iter(portion.requests(0..13_000)));
        let mut all = dealt.concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..13_000));
        for (portion, own) in portions.into_iter().zip(dealt) {
            for from in (0..13_000).step_by(130) {
                let count = own.iter().filter(|&it| (from..from + 130).contains(it)).count();
                assert!((count as f64 - portion.of(130.0)).abs() <= 3.0, "{portion:?}: {count}");
            }
        }
        assert_eq!(Vec::from_iter(Portion::default().requests(0..9)), Vec::from_iter(0..9));
    }
}
