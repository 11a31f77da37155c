//! A trial's `report.html`, which leads to those of its cases.

use maud::html;

use super::{
    REPORT,
    page::{self, counted, text},
};
use crate::folder::{CASES, StoredTrial};

/// `verdicts` has one for each case.
pub(super) fn render(trial: &StoredTrial, verdicts: &[String]) -> String {
    let verdict = match trial.verdict.as_deref() {
        Some("pass") if verdicts.iter().all(|verdict| verdict == "PASS") => "PASS",
        Some("pass") => "PASS, with remarks",
        Some(_) => "FAIL",
        None => "INCOMPLETE",
    };
    let body = html! {
        @if let Some(reason) = &trial.reason { p.caveat { (text(reason)) } }
        table {
            tr { th { "case" } th.words { "verdict" } }
            @for (case, verdict) in trial.cases.iter().zip(verdicts) {
                tr {
                    td { a href={ (CASES) "/" (case.number) "-" (case.name) "/" (REPORT) } { (case.number) ", " (text(&case.name)) } }
                    td.words.tone.(page::tone(verdict)) { (verdict) }
                }
            }
        }
    };
    let details = html! { (counted(verdicts.len(), "case")) " stored a run or a search" };
    page::document("trial", verdict, details, body)
}
