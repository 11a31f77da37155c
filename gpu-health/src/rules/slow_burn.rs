//! `slow-gpu` by the rates of the burn-in tests, against the best like GPUs.

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Evidence, Finding, Kind, Test, peers::highest};

pub(super) const RULE: Rule = Rule::new(Kind::SlowGpu, Needs::Work, judge);

/// At their power cap sound cards settle at different clocks, so they may differ by more.
const LEEWAY: f64 = 1.5;

/// Links are left to their floors, since like cards sit in unlike slots.
fn rates(card: &Evidence) -> impl Iterator<Item = ((&str, Test), f64)> {
    let tests = card.tests.keys().filter(|test| !test.is_link());
    tests.filter_map(|&test| Some(((card.model(), test), card.rate(test)?)))
}

fn judge(case: &Case) -> Ruling {
    let best = highest(case.cards().flat_map(rates));
    case.each(|card| {
        let compared = rates(card).filter_map(|(key, rate)| Some((key.1, rate, *best.get(&key)?)));
        let worst = compared.max_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
        let Some((test, rate, best)) = worst else {
            return match card.has_only_burned() {
                true => Conclusion::NotTested("no like GPU ran the same burn-in tests".into()),
                false => Conclusion::NotApplicable,
            };
        };
        let (ratio, unit) = (best / rate, test.unit().0);
        if ratio <= 1.0 + LEEWAY * case.standard.slow_threshold || case.stage == Stage::Interval {
            return Conclusion::Passed;
        }
        Conclusion::Found(vec![
            Finding::new(format!(
                "{test} reached {rate:.1} {unit}, against {best:.1} on like GPUs"
            ))
            .model(test.model())
            .text("action", "infer")
            .text("reference", "peers")
            .number("value", rate)
            .number("ratio", ratio),
        ])
    })
}
