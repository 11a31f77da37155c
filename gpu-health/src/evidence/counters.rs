//! What only consecutive readings show, and so no fact's lowest or highest value can.

use serde::{Deserialize, Serialize};

use super::Moment;
use crate::{
    Facts,
    facts::{Link, Slowdown, Value},
};

/// An idle card lowers its PCIe generation by design, though not its width.
const LOADED_PERCENT: f64 = 50.0;
/// A link takes a moment to speed up, and facts are a little old when they come.
const SLOW_READINGS: u32 = 2;
/// Readings that are closer together may be the same one of the driver's.
const APART_NS: u64 = 900_000_000;
const MINUTE_NS: f64 = 60e9;
/// The error rate that PCIe allows, as in DCGM: 16 a minute on Gen4 x16, and 31 on Gen5 x16.
const ERRORS_PER_GIGABIT: f64 = 1e-3;

/// The card's own reasons for a lowered clock.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Slowdowns {
    /// The last that it gave, or those of the first fault.
    pub reasons: Option<String>,
    /// How many readings in a row have given a faulty one. It stays once there are two.
    pub faulty_readings: u32,
    /// Of the readings under work whose clock is judged.
    pub capped: Capped,
    /// Of those that followed a low clock.
    pub capped_when_low: Capped,
    #[serde(skip)]
    faulty_since_ns: u64,
}

/// How many readings showed the power cap and nothing worse, and of how many.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capped(pub u64, pub u64);

impl Capped {
    /// A card at its cap shows that in most readings, and not in all.
    pub(crate) fn is_usual(self) -> bool {
        self.0 > 0 && self.0 >= self.1 - self.1 / 2
    }
}

impl Slowdowns {
    pub(super) fn read(&mut self, facts: &Facts, moment: Moment) {
        use Slowdown::*;
        let given = facts.throttle_reasons.as_ref().filter(|list| !list.items.is_empty());
        let reasons = given.map_or(&[][..], |list| &list.items);
        for (Capped(capped, all), counts) in [
            (&mut self.capped, moment.has_worked),
            (&mut self.capped_when_low, moment.was_clock_low),
        ] {
            if counts && !moment.is_burning {
                (*capped, *all) = (*capped + u64::from(reasons == [SwPowerCap]), *all + 1);
            }
        }
        if self.faulty_readings == 0 {
            self.faulty_since_ns = moment.at_ns;
        }
        if self.faulty_readings < 2 {
            let in_a_row = 1 + u32::from(moment.at_ns >= self.faulty_since_ns + APART_NS);
            let count = |reason: &Slowdown| match reason {
                HwThermalSlowdown | HwPowerBrakeSlowdown => 2,
                // These can show for a moment while a sound card changes state.
                HwSlowdown | SwThermalSlowdown => in_a_row,
                Other(name) if name.contains("slowdown") => in_a_row,
                _ => 0,
            };
            self.faulty_readings = reasons.iter().map(count).max().unwrap_or(0);
            self.reasons = given.map(Value::spell).or(self.reasons.take());
        }
    }
}

/// The PCIe link's speed under load, and its replays.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PcieEvidence {
    /// It was at its best generation while the card was working.
    pub was_at_full_speed: bool,
    /// The generation at which it stayed while the card was working, if that was a lower one.
    pub slow_generation: Option<u32>,
    /// The first period of a minute or so with too many replays, or else the latest.
    pub replays: Option<Replays>,
    /// Replays have been counted over a whole minute.
    pub has_whole_minute: bool,
    #[serde(skip)]
    slow_readings: u32,
    /// When the present minute began, and the count then.
    #[serde(skip)]
    minute_began: Option<(u64, u64)>,
}

/// Packets that were sent again in some period.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Replays {
    pub count: u64,
    pub period_ns: u64,
}

impl Replays {
    /// The most that a sound link has in a minute.
    pub(crate) fn limit(link: Link) -> f64 {
        (link.gigabits() * ERRORS_PER_GIGABIT * 60.0).ceil()
    }

    pub(crate) fn minutes(self) -> f64 {
        self.period_ns as f64 / MINUTE_NS
    }

    pub(crate) fn are_too_many(self, link: Link) -> bool {
        self.count as f64 > Self::limit(link) * self.minutes().max(1.0)
    }
}

impl PcieEvidence {
    pub(super) fn read(&mut self, facts: &Facts, moment: Moment) {
        let Some(best) = facts.pcie_link_max else { return };
        if let Some(link) = facts.pcie_link {
            let is_loaded =
                moment.has_worked && facts.utilization_pct.is_none_or(|it| it >= LOADED_PERCENT);
            let is_slow = link.generation < best.generation;
            self.was_at_full_speed |= is_loaded && !is_slow;
            self.slow_readings = if is_loaded && is_slow { self.slow_readings + 1 } else { 0 };
            if self.slow_readings >= SLOW_READINGS {
                self.slow_generation.get_or_insert(link.generation);
            }
        }
        let is_settled = self.replays.is_some_and(|it| it.are_too_many(best));
        if let Some(count) = facts.pcie_replays.filter(|_| !is_settled) {
            // The counter starts again when the driver does.
            let now = (moment.at_ns, count);
            let began = self.minute_began.filter(|it| it.1 <= count).unwrap_or(now);
            let period_ns = moment.at_ns.saturating_sub(began.0);
            let is_whole =
                self.replays.insert(Replays { count: count - began.1, period_ns }).minutes() >= 1.0;
            self.has_whole_minute |= is_whole;
            self.minute_began = Some(if is_whole { now } else { began });
        }
    }
}
