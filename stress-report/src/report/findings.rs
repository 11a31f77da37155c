//! Findings by kind, and what was not tested.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Markup, html};
use stress_controller::{
    findings::{Check, Finding, Severity},
    print::Count,
    report::Summary,
};

use super::page::{counted, text};

const LISTED_OF_A_KIND: usize = 10;

/// Where it is and what was seen, on one line.
pub fn describe(finding: &Finding) -> String {
    describe_card(finding, None)
}

fn describe_card(finding: &Finding, summary: Option<&Summary>) -> String {
    let label = summary.map(|summary| summary.card_label(finding)).unwrap_or_default();
    let gpu = finding.gpu.map(|gpu| format!(" GPU {gpu}{label}")).unwrap_or_default();
    let worker = finding.worker.as_deref().map(|worker| text(worker) + &gpu);
    let subject: Vec<_> = worker.into_iter().chain(finding.model.as_deref().map(text)).collect();
    let colon = if subject.is_empty() { "" } else { ": " };
    format!("{}{colon}{}", subject.join(", "), text(&finding.message))
}

pub fn list(findings: &[&Finding]) -> Markup {
    list_with_cards(findings, None)
}

/// Names each card by the serial and bus address that the summary has for it.
pub fn list_with_cards(findings: &[&Finding], summary: Option<&Summary>) -> Markup {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &finding in findings {
        // A node's findings have other remedies than its cards'.
        let remedy = finding.is_of_node().then_some(&finding.remedy);
        let key = (Reverse(finding.severity), Reverse(finding.action), finding.kind, remedy);
        groups.entry(key).or_default().push(finding);
    }
    html! {
        @if groups.is_empty() { p { "No findings." } }
        @for ((Reverse(severity), Reverse(action), kind, _), group) in groups {
            @let severity = if severity == Severity::Warning { "warning" } else { "failure" };
            section.finding.(severity) {
                h3 { (kind) " (" (severity) ")" @if let Some(action) = action { ": " (action) } }
                ul {
                    @for finding in group.iter().take(LISTED_OF_A_KIND) { li { (describe_card(finding, summary)) } }
                    @if group.len() > LISTED_OF_A_KIND {
                        li { "and " (Count((group.len() - LISTED_OF_A_KIND) as u64)) " more, in the JSON beside this page" }
                    }
                }
                p { b { "Next: " } (text(&group[0].remedy)) }
            }
        }
    }
}

pub fn checks(summary: &Summary) -> Markup {
    let names = |wanted| {
        let kinds = summary.checks.iter().filter(|&(_, &check)| check == wanted);
        kinds.map(|(kind, _)| kind.to_string()).collect::<Vec<_>>().join(", ")
    };
    let gaps: Vec<_> = summary.coverage.iter().filter(|(_, gpus)| gpus.tested < gpus.of).collect();
    html! {
        @if !gaps.is_empty() {
            section.finding.warning {
                h3 { "Not tested" }
                ul {
                    @for (kind, gpus) in gaps {
                        li {
                            b { (kind) } ", on " (Count(gpus.of - gpus.tested)) " of " (counted(gpus.of as usize, "GPU"))
                            @if let Some(why) = &gpus.why { ": " (text(why)) }
                        }
                    }
                }
            }
        }
        // Older runs have no coverage.
        @let untested = if summary.coverage.is_empty() { names(Check::NotTested) } else { String::new() };
        @for (title, names) in [("Checked and not found", names(Check::Passed)), ("Not tested", untested)] {
            @if !names.is_empty() { p.aside { b { (title) ": " } (names) } }
        }
    }
}
