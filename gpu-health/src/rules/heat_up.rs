//! A check that kept a card far cooler than like cards has not shown that it can take the heat.

use super::{Case, Needs, Rule, Ruling, work_done::starved_hosts};
use crate::{Conclusion, Evidence, Kind, Test, peers::highest};

pub(super) const RULE: Rule = Rule::new(Kind::Overheating, Needs::Work, judge);

/// DCGM's power test asks for the same share of its target.
const LEAST_SHARE: f64 = 0.75;
/// One reading alone may have come in a pause.
const LEAST_READINGS: u32 = 2;

/// The test that heated it, the power that it reached, and its limit.
fn heat_up(card: &Evidence) -> Option<(Test, f64, f64)> {
    let is_skipped = card.tests.get(&Test::Bf16)?.skipped.is_some();
    let test = if is_skipped { Test::Fp32 } else { Test::Bf16 };
    let (watts, _) = card.tests.get(&test)?.power_w.filter(|it| it.1 >= LEAST_READINGS)?;
    // A slice's reading is of its whole card.
    let &limit = card.facts.power_limit_w.lowest().filter(|&&it| it > 0.0 && !card.is_mig())?;
    Some((test, watts, limit))
}

fn judge(case: &Case) -> Ruling {
    if !case.standard.is_check() {
        return case.each(|_| Conclusion::NotApplicable);
    }
    let best = highest(case.peers().filter_map(|card| {
        heat_up(card).map(|(test, watts, limit)| ((card.model(), test), (watts / limit).min(1.0)))
    }));
    let starved = starved_hosts(case);
    let ruling = case.each(|card| {
        let why = heat_up(card).filter(|_| !starved.contains(&*card.worker)).and_then(|(test, watts, limit)| {
            let &usual = best.get(&(card.model(), test)).filter(|&&it| watts / limit < LEAST_SHARE * it)?;
            Some(format!(
                "its heat-up reached only {watts:.0} W of {limit:.0} W, where like cards reached {:.0}% of their limit",
                100.0 * usual
            ))
        });
        why.map_or(Conclusion::NotApplicable, |why| Conclusion::Incomplete(why.into()))
    });
    let is_cool = |card: &Evidence| {
        heat_up(card).is_some_and(|(_, watts, limit)| watts < LEAST_SHARE * limit)
    };
    let note = case.count(is_cool).map(|gpus| {
        format!("the heat-up brought {gpus} to under 75% of the power limit, so cooling and power were not fully stressed")
    });
    Ruling { note, ..ruling }
}
