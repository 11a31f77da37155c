//! What the tests that run on every SM share: an action's length, and the words for a wrong result.

use std::collections::BTreeSet;

use gpu_health::Test;

use super::Stop;
use crate::{card::Card, driver::Attributes};

/// The tests and compute capabilities whose kernel has given right answers on a real card.
const PROVEN: &[(Test, (u32, u32))] = &[];
/// An action's length at the card's peak rate.
const PLANNED_MICROSECONDS: u64 = 30_000;
/// An action is made no longer once it takes this long, as on a card far below its peak.
const LONG_ENOUGH_NS: u64 = 60_000_000;
/// A controller keeps 300 characters of a message.
const SMS_NAMED: usize = 4;

/// The clocks of all its SMs in an action of the planned length.
pub fn planned_clocks(&Attributes { sm_count, clock_mhz, .. }: &Attributes) -> u64 {
    u64::from(sm_count) * u64::from(clock_mhz) * PLANNED_MICROSECONDS
}

/// Works up to the planned rounds, which are the same for like cards so that their times compare.
/// `run` makes that many, and gives their device time.
pub fn work_up_to(planned: u64, mut run: impl FnMut(u32) -> Result<u64, Stop>) -> Result<(), Stop> {
    let planned = planned.clamp(1, 1 << 20) as u32;
    for halvings in (0..=planned.ilog2()).rev() {
        if run(planned >> halvings)? > LONG_ENOUGH_NS {
            break;
        }
    }
    Ok(())
}

/// One launch's wrong result.
#[derive(Debug)]
pub struct Wrong {
    /// None if no SM can be named.
    pub sms: BTreeSet<u32>,
    /// Every block went wrong in the same way, as they would if the kernel were at fault.
    pub is_alike_on_all: bool,
    pub what: String,
}

impl Wrong {
    pub fn silent(count: usize, blocks: usize) -> Self {
        let what = format!("{count} of {blocks} blocks gave no whole answer");
        Self { sms: BTreeSet::new(), is_alike_on_all: count == blocks, what }
    }

    /// `again` is what came of working the same seed once more.
    pub fn stop(self, test: Test, card: &Card, seed: u32, again: Option<Self>) -> Stop {
        let is_proven = PROVEN.contains(&(test, card.attributes.compute_capability));
        let message = self.describe(seed, again);
        if self.is_alike_on_all && !is_proven {
            Stop::Doubtful(message)
        } else {
            Stop::Wrong(message)
        }
    }

    fn describe(&self, seed: u32, again: Option<Self>) -> String {
        let Self { sms, what, .. } = self;
        let mut names: Vec<_> = sms.iter().take(SMS_NAMED).map(|sm| format!("SM {sm}")).collect();
        names
            .extend((sms.len() > SMS_NAMED).then(|| format!("and {} more", sms.len() - SMS_NAMED)));
        let place = match names.join(", ") {
            names if names.is_empty() => names,
            _ if self.is_alike_on_all => "wrong answers on every SM, ".into(),
            names => format!("wrong answers on {names}, "),
        };
        let repeat = match again {
            None => "it did not repeat",
            Some(again) if again.sms.is_disjoint(sms) && !sms.is_empty() => "it repeated elsewhere",
            Some(_) => "it repeated",
        };
        format!("{place}{what}; with seed {seed} again, {repeat}")
    }
}
