//! The tests that join cards. A slow one is `below-spec`, a wrong sum `corrupt-output`, and one that
//! fails, hangs or falls back to sockets `link-degraded`.

mod between_nodes;
mod coverage;
mod within_node;

pub(super) use self::coverage::rates;
use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{
    Conclusion, Finding, Kind, NextAction, Rate, Test, collective::nodes::LikeNodes,
    evidence::Trial,
};

pub(super) const SLOW: Rule =
    Rule::new(Kind::BelowSpec, Needs::Work, |it| judge(Kind::BelowSpec, it));
pub(super) const WRONG: Rule =
    Rule::new(Kind::CorruptOutput, Needs::Work, |it| judge(Kind::CorruptOutput, it));
pub(super) const FAILED: Rule = Rule::new(Kind::LinkDegraded, Needs::Work, |case| Ruling {
    cards: coverage::conclusions(case),
    note: between_nodes::note(case),
    ..judge(Kind::LinkDegraded, case)
});

const ALIKE_REMEDY: &str = "Look for a cause that they share, such as a firewall or an NCCL_* setting; NCCL_DEBUG=INFO shows NCCL's log. If nccl-tests passes, the test is at fault: please report it.";

fn judge(kind: Kind, case: &Case) -> Ruling {
    let mut findings = Vec::new();
    // Until the last round, a sound node may have met only bad ones.
    if case.stage == Stage::End {
        for like in LikeNodes::all(case.fleet, case.standard, Test::Allreduce) {
            findings.extend(within_node::findings(&like));
        }
        findings.extend(between_nodes::findings(case));
    }
    findings.retain(|finding| finding.kind == kind);
    Ruling { findings, ..case.each(|_| Conclusion::NotApplicable) }
}

/// The gravest thing that some bad trials show. Its message goes on to say with whom.
fn describe(test: Test, bad: &[&Trial], like: &LikeNodes) -> Finding {
    let (kind, finding) = if let Some(sample) = bad.iter().find_map(|it| it.wrong.as_ref()) {
        (Kind::CorruptOutput, Finding::new("all-reduce gave wrong sums").text("sample", sample))
    } else if let Some(sample) = bad.iter().find_map(|it| it.failure.as_ref()) {
        (Kind::LinkDegraded, Finding::new("all-reduce failed").text("sample", sample))
    } else {
        let rate = bad.iter().filter_map(|it| it.gb_s).fold(0.0, f64::max);
        let finding = Finding::new(format!("all-reduce at {} GB/s", Rate::spell(rate)));
        let figures = [("value", Some(rate)), ("usual", like.usual), ("floor", like.floor)];
        let known = figures.into_iter().filter_map(|(key, figure)| Some((key, figure?)));
        (
            Kind::BelowSpec,
            known.fold(finding.text("unit", "GB/s"), |it, (key, figure)| it.number(key, figure)),
        )
    };
    let finding =
        finding.model(test.model()).text("cause", test.name()).action(NextAction::Inspect);
    Finding { kind, ..finding }
}

/// Ends the message of [`describe`], after `whom`.
fn conclude(mut finding: Finding, whom: &str, like: &LikeNodes) -> Finding {
    let is_usual = |usual: &f64| Some(*usual) > like.floor;
    let detail = match (finding.evidence.get("sample"), like.usual.filter(is_usual), like.floor) {
        (Some(sample), ..) => format!(": {sample}"),
        (_, Some(usual), _) => format!(", against {}", Rate::spell(usual)),
        (.., floor) => format!(", under its floor of {}", Rate::spell(floor.unwrap_or(0.0))),
    };
    finding.message += &format!(" {whom}{detail}");
    finding
}

/// These tests have never run on real machines, so what strikes every node may be our own fault.
fn on_every_node(mut finding: Finding, like: &LikeNodes) -> Finding {
    finding.message += &match like.nodes.len() {
        1 => {
            "; there is no like node to compare, so the test or its settings may be at fault".into()
        }
        all => format!(
            "; all {all} like nodes did the same, so the test or its settings may be at fault"
        ),
    };
    finding.remedy(ALIKE_REMEDY).action(NextAction::Retest)
}
