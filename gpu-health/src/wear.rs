//! What a card's figures say over several runs, though each run may have passed.

use std::fmt;

use strum::VariantArray;

use crate::{Test, facts::key, text::Count};

/// A lasting fall in a rate of more than this share is wear. SuperBench's rules use the same.
const RATE_FALL: f64 = 0.05;
/// So is a lasting rise in the peak temperature of more than this, in °C.
const HEAT_RISE: f64 = 8.0;
/// The most runs that stand for each end of a trend.
const MOST_AT_AN_END: usize = 7;
/// A change must also be this many times the usual step from one run to the next.
const TIMES_THE_NOISE: f64 = 2.0;
/// Fewer like cards cannot show that a change is the whole fleet's.
const LEAST_PEERS: usize = 3;

/// A count of a card's errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
#[allow(missing_docs)]
pub enum Counter {
    Corrected,
    Uncorrected,
    RemappedRows,
    RetiredPages,
    PcieReplays,
    NvlinkErrors,
}

impl Counter {
    /// Each in its place in a card's readings.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its fact, what it counts, and the least rise that a sound card does not show in a month.
    fn about(self) -> (&'static str, &'static str, u64) {
        match self {
            Self::Corrected => (key::ECC_CORRECTED, "corrected errors", 1000),
            Self::Uncorrected => (key::ECC_UNCORRECTED, "uncorrected errors", 1),
            Self::RemappedRows => (key::REMAPPED_ROWS, "remapped rows", 2),
            Self::RetiredPages => (key::RETIRED_PAGES, "retired pages", 2),
            Self::PcieReplays => (key::PCIE_REPLAYS, "PCIe replays", 1000),
            Self::NvlinkErrors => (key::NVLINK_ERRORS, "NVLink errors", 100),
        }
    }

    /// The fact that gives it.
    pub fn key(self) -> &'static str {
        self.about().0
    }

    /// Whether the card keeps it for life. The others start again when the driver is loaded.
    pub fn is_for_life(self) -> bool {
        matches!(self, Self::RemappedRows | Self::RetiredPages)
    }

    /// How much it rose over these readings, which are in order of time.
    pub fn rise(self, readings: &[u64]) -> u64 {
        let step = |pair: &[u64]| {
            pair[1].checked_sub(pair[0]).unwrap_or(if self.is_for_life() { 0 } else { pair[1] })
        };
        readings.windows(2).map(step).fold(0, u64::saturating_add)
    }

    /// Such as `5,000 new corrected errors`, if it rose by more than a sound card's does.
    pub fn leap(self, readings: &[u64]) -> Option<String> {
        let rise = self.rise(readings);
        (rise >= self.about().2).then(|| format!("{} new {self}", Count(rise)))
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.about().1)
    }
}

/// A figure that stays level on a sound card, in like runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gauge {
    /// What it reaches in a test.
    Rate(Test),
    /// Its peak temperature.
    Temperature,
}

/// Where a gauge began, and where it is now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trend {
    /// The median of its first runs.
    pub from: f64,
    /// The median of its last.
    pub to: f64,
    noise: f64,
}

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

impl Trend {
    /// Of at least three values, in order of time.
    pub fn of(values: &[f64]) -> Option<Self> {
        let count = (values.len() / 3).min(MOST_AT_AN_END);
        let from = median(values[..count].iter().copied())?;
        let to = median(values[values.len() - count..].iter().copied())?;
        let noise = median(values.windows(2).map(|pair| (pair[1] - pair[0]).abs()))?;
        // Values that only ever move one way have no noise to speak of.
        let is_steady = values.is_sorted() || values.iter().rev().is_sorted();
        Some(Self { from, to, noise: if is_steady { 0.0 } else { noise } })
    }
}

impl Gauge {
    /// Each of them.
    pub fn all() -> impl Iterator<Item = Self> {
        // An all-reduce has one rate for a whole node, which says nothing of one card's wear.
        Test::ALL
            .iter()
            .copied()
            .filter(|test| !test.is_collective())
            .map(Self::Rate)
            .chain([Self::Temperature])
    }

    /// Whether it changes when the card is moved, and so must be followed afresh.
    pub fn depends_on_place(self) -> bool {
        !matches!(self, Self::Rate(test) if !test.is_copy())
    }

    /// Such as `TFLOP/s`.
    pub fn unit(self) -> &'static str {
        if let Self::Rate(test) = self { test.unit().0 } else { "°C" }
    }

    /// How far it has moved the wrong way, in limits.
    fn loss(self, Trend { from, to, .. }: Trend) -> f64 {
        match self {
            Self::Rate(_) => (1.0 - to / from) / RATE_FALL,
            Self::Temperature => (to - from) / HEAT_RISE,
        }
    }

    /// Which of these like cards are wearing. What most of them share, as from a new driver or a warm
    /// season, is taken off first.
    pub fn wearing(self, trends: &[Trend]) -> Vec<bool> {
        let shared = median(trends.iter().map(|&trend| self.loss(trend)));
        let shared = shared.filter(|_| trends.len() >= LEAST_PEERS).map_or(0.0, |it| it.max(0.0));
        let is_wearing = |&trend: &Trend| {
            self.loss(trend) - shared > 1.0
                && (trend.to - trend.from).abs() > TIMES_THE_NOISE * trend.noise
        };
        trends.iter().map(is_wearing).collect()
    }
}

impl fmt::Display for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(test) => test.fmt(f),
            Self::Temperature => f.write_str("peak temperature"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_starts_again_still_rises() {
        assert_eq!(Counter::Corrected.rise(&[500, 900, 300, 700]), 1100);
        assert_eq!(Counter::RemappedRows.rise(&[3, 0, 0]), 0);
        assert_eq!(Counter::Corrected.leap(&[9_000_000, 9_000_999]), None);
        assert_eq!(Counter::Corrected.leap(&[0, 1000]).unwrap(), "1,000 new corrected errors");
    }

    #[test]
    fn only_a_lasting_change_that_like_cards_do_not_share_is_wear() {
        let wearing = |cards: &[&[f64]]| {
            let trends = Vec::from_iter(cards.iter().map(|rates| Trend::of(rates).unwrap()));
            Gauge::Rate(Test::Bf16).wearing(&trends)
        };
        let level = &[800.0, 803.0, 798.0, 801.0, 799.0, 802.0, 800.0, 797.0, 801.0][..];
        let falling = &[800.0, 795.0, 797.0, 780.0, 765.0, 750.0, 741.0, 743.0, 730.0][..];
        let one_bad_night = &[800.0, 803.0, 798.0, 801.0, 799.0, 802.0, 800.0, 797.0, 600.0][..];
        let noisy = &[800.0, 700.0, 810.0, 690.0, 790.0, 720.0, 700.0, 805.0, 710.0][..];
        assert_eq!(
            wearing(&[level, falling, one_bad_night, noisy, level]),
            [false, true, false, false, false]
        );
        assert_eq!(wearing(&[falling; 3]), [false; 3]);
        assert_eq!(wearing(&[falling]), [true]);
        assert_eq!(Trend::of(&[800.0, 700.0]), None);
    }
}
