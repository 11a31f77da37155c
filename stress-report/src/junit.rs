//! `junit.xml`: a case for each GPU, and one for the run, for a CI system to show.

use std::{collections::BTreeMap, fs, io::Read, path::Path};

use gpu_health::facts::key;
use maud::{Markup, PreEscaped, html};
use stress_controller::{
    findings::{Finding, Kind, Severity},
    report::{GpuStatus, Summary},
};

use crate::{
    Error,
    cards::{Card, is_cut_short, kinds},
    files,
    report::page,
    stored::SUMMARY,
};

const FACTS: [&str; 7] =
    [key::HOST, key::NAME, key::SERIAL, key::PCI_ADDRESS, key::UUID, key::DRIVER, key::VBIOS];
pub(crate) const JUNIT: &str = "junit.xml";
const WHOLE_RUN: &str = "stressctl";

enum Outcome {
    Passed,
    Skipped(String),
    Failed { kinds: String, message: String },
}

struct Case<'a> {
    suite: &'a str,
    name: String,
    outcome: Outcome,
    details: Vec<String>,
}

/// Whether the folder has a `junit.xml` that another tool wrote.
pub(crate) fn is_foreign(folder: &Path) -> bool {
    let Ok(file) = fs::File::open(folder.join(JUNIT)) else { return false };
    let mut start = Vec::new();
    let _ = file.take(100).read_to_end(&mut start);
    !String::from_utf8_lossy(&start).contains(&format!("<testsuites name=\"{WHOLE_RUN}\""))
}

/// Before a run: removes a `junit.xml` that could be taken for that run's, and says whether there
/// was one. Without `overwrite`, that is only one left by a run that did not start.
pub fn clear(folder: &Path, overwrite: bool) -> Result<bool, Error> {
    let path = folder.join(JUNIT);
    let is_stale =
        path.exists() && (overwrite || !(is_foreign(folder) || folder.join(SUMMARY).exists()));
    is_stale.then(|| fs::remove_file(&path)).transpose().map_err(Error::writing(&path))?;
    Ok(is_stale)
}

/// After a run that did not start: writes a `junit.xml` that fails, unless there is one.
pub fn fail_unless_written(folder: &Path, cause: &str) -> Result<(), Error> {
    if folder.join(JUNIT).exists() {
        return Ok(());
    }
    let message = format!("the run could not start: {cause}");
    let outcome = Outcome::Failed { kinds: Kind::Incomplete.to_string(), message };
    let case =
        Case { suite: WHOLE_RUN, name: "the run as a whole".into(), outcome, details: Vec::new() };
    fs::create_dir_all(folder).map_err(Error::writing(folder))?;
    files::replace(&folder.join(JUNIT), document(&[case], 0, None))
}

pub(crate) fn render(summary: &Summary) -> String {
    let is_cut_short = is_cut_short(summary);
    let mut cases: Vec<_> =
        Card::all(summary).iter().map(|card| of_card(card, is_cut_short)).collect();
    // So that the file fails whenever the run does, even with no GPU to blame.
    let findings: Vec<_> = summary.findings.iter().filter(|it| it.worker.is_none()).collect();
    if !findings.is_empty() {
        let outcome = failure(&findings, "").unwrap_or(Outcome::Passed);
        let details = findings.into_iter().map(describe).collect();
        cases.push(Case { suite: WHOLE_RUN, name: "the run as a whole".into(), outcome, details });
    }
    document(&cases, summary.measured_ns, summary.started_at.as_deref())
}

/// For a run that could not start without these workers.
pub(crate) fn render_unreachable(workers: &[(String, String)]) -> String {
    let cases = workers.iter().map(|(worker, cause)| {
        let (kinds, message) =
            (Kind::MissingWorker.to_string(), format!("cannot reach it: {cause}"));
        let outcome = Outcome::Failed { kinds, message };
        Case { suite: worker, name: worker.clone(), outcome, details: Vec::new() }
    });
    document(&Vec::from_iter(cases), 0, None)
}

fn of_card<'a>(card: &Card<'a>, is_cut_short: bool) -> Case<'a> {
    let label = card.gpu.map(|gpu| gpu.card_label()).unwrap_or_default();
    let not_tested = card.gpu.iter().flat_map(|gpu| &gpu.not_tested).map(Kind::to_string);
    let not_tested =
        not_tested.reduce(|all, one| all + ", " + &one).map(|it| format!("not tested: {it}"));
    let outcome = failure(&card.findings, &label).unwrap_or_else(|| match card.findings.first() {
        Some(finding) if card.gpu.is_none() => Outcome::Skipped(headline(finding)),
        _ if is_cut_short => Outcome::Skipped("the run was cut short".into()),
        _ if card.status == GpuStatus::Untested => {
            Outcome::Skipped("it did no measured work, or missed a check that was asked for".into())
        }
        _ => Outcome::Passed,
    });
    let facts = FACTS.into_iter().filter_map(|key| Some(format!("{key}: {}", card.fact(key)?)));
    let details = card.findings.iter().copied().map(describe).chain(facts).chain(not_tested);
    Case { suite: card.worker, name: card.place(), outcome, details: details.collect() }
}

fn failure(findings: &[&Finding], card_label: &str) -> Option<Outcome> {
    let failures = || findings.iter().copied().filter(|it| it.severity == Severity::Failure);
    let message = headline(failures().next()?) + card_label;
    Some(Outcome::Failed { kinds: kinds(failures()), message })
}

fn headline(finding: &Finding) -> String {
    format!("{}: {}", finding.kind, finding.message)
}

fn describe(finding: &Finding) -> String {
    let severity = if finding.severity == Severity::Failure { "failure" } else { "warning" };
    let action = finding.action.map(|action| format!(" Action: {action}.")).unwrap_or_default();
    format!("{severity} {}.{action} Next: {}", headline(finding), finding.remedy)
}

/// Besides control characters, XML forbids these two however they are escaped.
fn text(outside: &str) -> String {
    page::text(outside).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn counts<'a>(cases: impl Iterator<Item = &'a Case<'a>>) -> (usize, usize) {
    cases.fold((0, 0), |(failed, skipped), case| match case.outcome {
        Outcome::Passed => (failed, skipped),
        Outcome::Skipped(_) => (failed, skipped + 1),
        Outcome::Failed { .. } => (failed + 1, skipped),
    })
}

fn document(cases: &[Case], measured_ns: u64, started_at: Option<&str>) -> String {
    let mut suites = BTreeMap::<_, Vec<_>>::new();
    cases.iter().for_each(|case| suites.entry(case.suite).or_default().push(case));
    let (seconds, (failed, _)) = (format!("{:.3}", measured_ns as f64 / 1e9), counts(cases.iter()));
    let xml = html! {
        (PreEscaped("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"))
        testsuites name=(WHOLE_RUN) tests=(cases.len()) failures=(failed) errors="0" time=(seconds) {
            "\n"
            @for (name, cases) in suites {
                @let (failed, skipped) = counts(cases.iter().copied());
                testsuite name=(text(name)) tests=(cases.len()) failures=(failed) errors="0"
                    skipped=(skipped) time=(seconds) timestamp=[started_at.map(text)] {
                    "\n" @for case in cases { (element(case)) "\n" }
                }
                "\n"
            }
        }
        "\n"
    };
    xml.into_string()
}

fn element(case: &Case) -> Markup {
    let details = Vec::from_iter(case.details.iter().map(|line| text(line))).join("\n");
    html! {
        testcase classname=(text(case.suite)) name=(text(&case.name)) {
            @match &case.outcome {
                Outcome::Failed { kinds, message } => failure type=(kinds) message=(text(message)) { (details) },
                Outcome::Skipped(why) => { skipped message=(text(why)) {} system-out { (details) } },
                Outcome::Passed => system-out { (details) },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_outside_stays_text() {
        let xml = render_unreachable(&[("a\"><b".into(), "&]]>\u{0}\u{1b}\u{ffff}".into())]);
        assert!(xml.contains("name=\"a&quot;&gt;&lt;b\""), "{xml}");
        assert!(xml.contains("&amp;]]&gt;\\u{0}\\u{1b}\u{fffd}\""), "{xml}");
    }
}
