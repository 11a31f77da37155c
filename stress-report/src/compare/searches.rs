//! Two searches side by side.

use std::{collections::BTreeSet, path::Path};

use stress_controller::{findings::Severity, report::Verdict};

use super::{Comparison, row};
use crate::{
    Error, json,
    report::{findings::describe, page::rate},
    search::{self, binomial::Decision, results::SearchResults},
    stored::folder_of,
};

/// A search only brackets its rate, so the lower must have been refused one that the higher passed.
fn is_lower(low: &SearchResults, high: &SearchResults, tolerance: f64) -> bool {
    let Some(passed) = high.rate else { return false };
    let allowed = passed * (1.0 - tolerance);
    let is_refused = low.probes.iter().any(|probe| match probe.outcome {
        Decision::Pass => false,
        Decision::Fail => probe.rate <= passed,
        Decision::Undecided => probe.rate < allowed && !probe.brief,
    });
    low.rate < Some(allowed) && (is_refused || (low.rate.is_none() && low.verdict == Verdict::Fail))
}

impl Comparison {
    pub(super) fn add_searches(&mut self, paths: [&Path; 2], tolerance: f64) -> Result<(), Error> {
        let [before, after] = paths.map(|path| json::read(&folder_of(path).join(search::JSON)));
        let (before, after): (SearchResults, SearchResults) = (before?, after?);
        self.add_settings(&before.settings, &after.settings);

        let is_lower = |low, high| is_lower(low, high, tolerance);
        let change = before.rate.zip(after.rate).map(|(before, after)| after / before - 1.0);
        let judged = match change {
            _ if is_lower(&after, &before) => "WORSE",
            _ if is_lower(&before, &after) => "better",
            Some(change) if change.abs() <= tolerance => "same",
            _ => "not judged",
        };
        let change = change.map_or("-".into(), |share| format!("{:+.1}%", 100.0 * share));
        let [a, b] = [before.rate, after.rate].map(rate);
        self.lines.extend([
            row("", ["A", "B", "change", ""], ""),
            row("highest rate", [&a, &b, &change, ""], judged),
            format!("\nA: {}; {}", before.banner(), before.headline()),
            format!("B: {}; {}", after.banner(), after.headline()),
        ]);
        self.worse.extend(is_lower(&after, &before).then(|| "highest rate".into()));

        let has_same_workers = before.settings["workers"] == after.settings["workers"];
        let [known, found] =
            [&before, &after].map(|search| {
                let failures =
                    search.faults().into_iter().filter(|it| it.severity == Severity::Failure);
                Vec::from_iter(failures.map(|it| {
                    ((it.kind, it.worker.as_ref().filter(|_| has_same_workers), it.gpu), it)
                }))
            });
        let known = BTreeSet::from_iter(known.into_iter().map(|(key, _)| key));
        let new = Vec::from_iter(
            found.into_iter().filter(|(key, _)| !known.contains(key)).map(|it| it.1),
        );
        for alike in new.chunk_by(|a, b| a.kind == b.kind) {
            self.lines.extend(
                alike.iter().map(|it| format!("new {} failure: {}", it.kind, describe(it))),
            );
            self.worse.push(format!("a new {} failure", alike[0].kind));
        }
        Ok(())
    }
}
