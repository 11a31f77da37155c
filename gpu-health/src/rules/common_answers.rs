//! `corrupt-output`: a card's SMs agree with each other, and not with like cards'.

use std::collections::{BTreeMap, HashMap};

use super::{Case, Needs, Rule, Ruling};
use crate::{
    Conclusion, Evidence, Finding, Kind, NextAction, Test, facts::CommonAnswer, text::counting,
};

pub(super) const RULE: Rule = Rule::new(Kind::CorruptOutput, Needs::Work, judge);

fn answers(card: &Evidence) -> impl Iterator<Item = &CommonAnswer> {
    let all = card.facts.common_answers.last().into_iter().flat_map(|list| &list.items);
    // A worker keeps the answers of tests that an earlier run registered.
    all.filter(|it| card.tests.contains_key(&it.test))
}

/// The driver compiles the kernel, so another may give other bits.
fn question<'a>(
    card: &'a Evidence,
    answer: &CommonAnswer,
) -> (&'a str, Option<&'a String>, Test, u32) {
    (card.model(), card.facts.driver.last(), answer.test, answer.question)
}

fn judge(case: &Case) -> Ruling {
    let mut votes = HashMap::<_, BTreeMap<u32, u64>>::new();
    for card in case.peers() {
        for it in answers(card) {
            *votes.entry(question(card, it)).or_default().entry(it.answer).or_default() += 1;
        }
    }
    let finding = |card, it: &CommonAnswer| {
        let (votes, test) = (&votes[&question(card, it)], it.test);
        let others = votes.iter().filter(|&(&answer, _)| answer != it.answer);
        let (own, most) = (votes[&it.answer], *others.map(|(_, count)| count).max()?);
        let message = format!(
            "{test}: its SMs agree on a problem, but their bits differ from those of {}",
            counting(most, "like card")
        );
        let finding = Finding::new(message).model(test.model()).text("cause", "outvoted");
        (own <= most).then(|| match own == most {
            true => finding.action(NextAction::Retest).remedy(
                "It is not known which side is wrong. Run again beside more like cards, or with --baseline.",
            ),
            false => finding.action(NextAction::Replace).remedy(
                "Take the card out of service, and send this report to its vendor.",
            ),
        })
    };
    case.each(|card| {
        let findings = answers(card).filter_map(|it| finding(card, it));
        Conclusion::found_or(findings, Conclusion::NotApplicable)
    })
}
