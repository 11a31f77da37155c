//! `slow-gpu` by the rates of the burn-in tests, against the best like GPUs and its own run.

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Evidence, Finding, Kind, Test, peers::highest};

pub(super) const RULE: Rule = Rule::new(Kind::SlowGpu, Needs::Work, judge);

/// At their power cap sound cards settle at different clocks, so they may differ by more.
const LEEWAY: f64 = 1.5;
/// A half second varies more than a whole run does.
const WINDOW_LEEWAY: f64 = 4.0;

/// Links have a rule of their own.
fn tests(card: &Evidence) -> impl Iterator<Item = Test> {
    card.tests.keys().copied().filter(|&test| !test.is_copy() && card.rate(test).is_some())
}

fn judge(case: &Case) -> Ruling {
    let best = highest(case.peers().flat_map(|card| {
        tests(card).filter_map(|test| Some(((card.model(), test), card.rate(test)?)))
    }));
    let limit = |leeway: f64| 1.0 + leeway * case.standard.slow_threshold;
    case.each(|card| {
        let shortfall = |test| {
            let (rate, lowest) = card.rate(test).zip(card.lowest_rate(test))?;
            match best.get(&(card.model(), test)) {
                Some(&best) if best / rate > limit(LEEWAY) => Some((test, rate, best, true)),
                _ => (rate / lowest > limit(WINDOW_LEEWAY)).then_some((test, lowest, rate, false)),
            }
        };
        let worst = tests(card).filter_map(shortfall).max_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
        let finding = worst.filter(|_| case.stage > Stage::Interval).map(|(test, rate, usual, is_of_peers)| {
            let unit = test.unit().0;
            let (message, reference) = match is_of_peers {
                true => (format!("{test} reached {rate:.1} {unit}, against {usual:.1} on like GPUs"), "peers"),
                false => (format!("{test} fell to {rate:.1} {unit} for a time, against {usual:.1} over the run"), "earlier"),
            };
            Finding::new(message)
                .remedy(Kind::BelowSpec.remedy())
                .model(test.model())
                .text("action", "infer")
                .text("reference", reference)
                .number("value", rate)
                .number("ratio", usual / rate)
        });
        let has_peer = tests(card).any(|test| best.contains_key(&(card.model(), test)));
        match has_peer || (case.standard.is_check() && card.has_burned()) {
            false if !card.has_only_burned() => Conclusion::found_or(finding, Conclusion::NotApplicable),
            is_tested => Conclusion::of(finding, is_tested, "no like GPU ran the same burn-in tests"),
        }
    })
}
