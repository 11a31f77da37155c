//! `below-spec`: a burn-in test's rate is under the floor for that kind of card.

use std::collections::BTreeMap;

use super::{Case, Needs, Rule, Ruling, Stage, collectives, slow_pairs};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, Rate, Standard, Test};

pub(super) const RULE: Rule = Rule::new(Kind::BelowSpec, Needs::Work, judge).unless(|standard| {
    (!standard.has_tests()).then_some("it needs a burn-in test, such as --model burn/bf16")
});

fn why_not_judged(card: &Evidence, test: Test, standard: &Standard) -> Option<String> {
    let evidence = &card.tests[&test];
    let why = match (&evidence.skipped, card.rate(test), card.floor(test, standard)) {
        // Whether it may skip the test is for `corrupt-output` to say.
        (Some(_), ..) => return None,
        _ if test.is_collective() => return None,
        (_, None, _) if test.is_link() && evidence.has_run() => {
            "ran too little while the links were otherwise idle"
        }
        (_, None, _) => "ran too little to give a rate",
        (.., None) if test.needs_a_floor() => "has no floor for this card",
        _ => return None,
    };
    Some(format!("{test} {why}"))
}

/// Each card's rates, for a summary. The peer test's leaves out a partner that is to blame.
pub fn rates(case: &Case) -> Vec<BTreeMap<String, Rate>> {
    let blame = slow_pairs::blame(case);
    let rate = |card: &Evidence, test: Test| {
        let mut rate = card.shown_rate(test, case.standard);
        match blame.get(&(&*card.worker, card.gpu)).filter(|_| test == Test::Nvlink) {
            Some(Some((lowest, _))) => rate.lowest = Some(*lowest),
            Some(None) if rate.is_low() => {
                let sound = card.peer_gb_s.values().filter(|&&it| Some(it) >= rate.floor);
                match sound.copied().reduce(f64::min) {
                    Some(sound) => (rate.value, rate.lowest) = (Some(sound), None),
                    None => rate.floor = None,
                }
            }
            _ => {}
        }
        (test.to_string(), rate)
    };
    let of_card = |(card, joint): (&Evidence, Vec<_>)| {
        let mut rates = BTreeMap::from_iter(card.tests.keys().map(|&test| rate(card, test)));
        rates.extend(joint);
        rates
    };
    case.cards().zip(collectives::rates(case)).map(of_card).collect()
}

fn judge(case: &Case) -> Ruling {
    if !case.standard.has_tests() {
        return case.each(|_| Conclusion::NotApplicable);
    }
    let blame = slow_pairs::blame(case);
    // For a test that can be judged: its floor, and if it fell short, its rate and with which peers.
    let measure = |card: &Evidence, test| {
        let (rate, floor) = card.lowest_rate(test).zip(card.floor(test, case.standard))?;
        let by_pairs = blame.get(&(&*card.worker, card.gpu)).filter(|_| test == Test::Nvlink);
        Some((floor, by_pairs.cloned().unwrap_or((rate < floor).then(|| (rate, String::new())))))
    };
    // By model and test: how many cards were judged, and how many fell short.
    let mut counts = BTreeMap::<_, (u32, u32)>::new();
    for (card, &test) in case.cards().flat_map(|card| card.tests.keys().map(move |it| (card, it))) {
        if let Some((_, shortfall)) = measure(card, test) {
            let (judged, short) = counts.entry((card.model(), test)).or_default();
            (*judged, *short) = (*judged + 1, *short + u32::from(shortfall.is_some()));
        }
    }
    let finding = |card: &Evidence, test: Test| {
        let (floor, Some((rate, peers))) = measure(card, test)? else { return None };
        let unit = test.unit().0;
        let message =
            format!("{test} reached {rate:.1} {unit}, under its floor of {floor:.1}{peers}");
        let mut finding = Finding::new(message)
            .model(test.model())
            .text("cause", test.name())
            .text("unit", unit)
            .number("value", rate)
            .number("floor", floor);
        match counts[&(card.model(), test)] {
            (judged @ 2.., short) if short == judged => {
                finding.message +=
                    &format!("; so did all {judged} like cards, so the floor may not suit them");
                let remedy = "Look for a cause that they share, such as a power limit. If they are sound, give your own with --floors, in a new check.";
                Some(finding.remedy(remedy).action(NextAction::Retest))
            }
            _ => Some(finding),
        }
    };
    let has_unjudged_link = |card: &Evidence| {
        let mut links = card.tests.keys().filter(|test| test.is_link());
        links.any(|&test| card.rate(test).is_some() && card.floor(test, case.standard).is_none())
    };
    let note = case.count(has_unjudged_link).map(|gpus| format!(
        "the machine sets the rate of a link, and no floor is known for one of those of {gpus}; --baseline or --floors would give one"
    ));
    let ruling = case.each(|card| {
        let tests = card.tests.keys().copied();
        let gaps = tests.clone().filter_map(|test| why_not_judged(card, test, case.standard));
        let gaps = gaps.reduce(|all, one| all + ", " + &one);
        // A test that has only just begun gives a poor mean.
        let findings =
            tests.filter(|_| case.stage > Stage::Interval).filter_map(|it| finding(card, it));
        Conclusion::found_or(
            findings,
            gaps.map_or(Conclusion::Passed, |it| Conclusion::NotTested(it.into())),
        )
    });
    Ruling { note, ..ruling }
}
