//! `incomplete`: the user's floors name no card that was tested, so nothing was held to them.

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{Conclusion, Finding, Kind, catalogue::is_same_name, text::printable};

pub(super) const RULE: Rule = Rule::new(Kind::Incomplete, Needs::Nothing, judge);

fn judge(case: &Case) -> Ruling {
    let mut ruling = case.each(|_| Conclusion::NotApplicable);
    let names = || case.standard.floors.names().filter(|_| case.standard.has_tests());
    let unused = Vec::from_iter(
        names().filter(|name| !case.cards().any(|it| is_same_name(it.model(), name))),
    );
    let (false, Stage::End, Some(card)) = (unused.is_empty(), case.stage, case.cards().next())
    else {
        return ruling;
    };
    let [listed, example] = [&unused.join(", "), card.model()].map(|text| printable(text, 300));
    let message =
        format!("--floors names {listed}, and no card has such a name; one is called {example}");
    // A site's file may cover models that are not in this run.
    if unused.len() < names().count() {
        ruling.note = Some(message);
    } else {
        let finding =
            Finding::new(message).remedy("Spell the name as nvidia-smi -L does, and run again.");
        ruling.findings.push(finding.text("cause", "unused-floors").text("check", "floors"));
    }
    ruling
}
