//! Two runs side by side, and whether the second is worse.

mod figures;
mod noise;

use std::{collections::BTreeSet, fmt, io, path::Path};

use serde_json::{Value, json};
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::printable,
};

use self::{
    figures::{FIGURES, Figure, FigureKind},
    noise::Variation,
};
use crate::{Error, StoredRun, report::page::spelled, stored::timeline::Period};

const SETTING_CHARS: usize = 60;

/// Two stored runs side by side. It prints as `stressctl compare` does.
#[derive(Clone, Debug)]
pub struct Comparison {
    lines: Vec<String>,
    /// The ways in which the second is worse.
    worse: Vec<String>,
}

struct Side {
    run: StoredRun,
    totals: Period,
    /// One for each of [`FIGURES`].
    variation: Vec<Variation>,
}

impl Side {
    fn read(path: &Path) -> Result<Self, Error> {
        let (mut variation, mut seen) = (vec![Variation::default(); FIGURES.len()], 0);
        let run = StoredRun::read_with(path, |interval| {
            // The last can be a sliver, whose figures are mostly chance.
            let earlier_ns = interval.end_ns.saturating_sub(interval.length_ns);
            if interval.length_ns >= earlier_ns / u64::max(seen, 1) / 2 {
                let period = Period::of(interval);
                for (figure, variation) in FIGURES.iter().zip(&mut variation) {
                    (figure.read)(&period).into_iter().for_each(|value| variation.add(value));
                }
            }
            seen += 1;
        })?;
        let totals = run.totals();
        if totals.length_ns == 0 {
            let problem = io::Error::other("the run ended before it measured anything");
            return Err(Error::reading(path)(problem));
        }
        Ok(Self { run, totals, variation })
    }

    fn value(&self, figure: &Figure) -> Option<f64> {
        // The intervals give only a bound on a whole run's percentile.
        let is_known = figure.kind != FigureKind::Tail || self.run.summary.is_some();
        (figure.read)(&self.totals).filter(|_| is_known)
    }

    fn gpu_count(&self) -> usize {
        let at_the_start = self.run.fleet.workers.iter().map(|worker| worker.gpus.len()).sum();
        self.run.summary().map_or(at_the_start, |summary| summary.gpus.len())
    }

    fn failures(&self) -> BTreeSet<Kind> {
        let failures = self.run.findings().filter(|finding| finding.severity == Severity::Failure);
        // One that was cut short is said to be so. One that left a check untested has failed.
        let counts = |found: &&Finding| {
            found.kind != Kind::Incomplete || found.evidence.contains_key("check")
        };
        failures.filter(counts).map(|finding| finding.kind).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    Same,
    WithinNoise,
    Better,
    Worse,
    NotJudged,
}

fn judge(
    figure: &Figure,
    [before, after]: [f64; 2],
    variation: [Variation; 2],
    tolerance: f64,
) -> Change {
    let change = after - before;
    if change.abs() <= tolerance * before {
        return Change::Same;
    }
    let is_real = match noise::between(variation, figure.kind) {
        // One bad interval can set a whole run's percentile, so the intervals must agree.
        Some(noise) => {
            change.abs().min((variation[1].mean - variation[0].mean) * change.signum()) > noise
        }
        None if figure.kind == FigureKind::Mean => true,
        None => return Change::NotJudged,
    };
    match is_real {
        false => Change::WithinNoise,
        true if (change > 0.0) == figure.more_is_better => Change::Better,
        true => Change::Worse,
    }
}

fn differing_settings(before: &Value, after: &Value) -> Vec<String> {
    let keys: BTreeSet<_> =
        [before, after].into_iter().flat_map(Value::as_object).flat_map(|all| all.keys()).collect();
    let show =
        |value: Option<String>| printable(value.as_deref().unwrap_or("not set"), SETTING_CHARS);
    keys.into_iter()
        .map(|key| (key, spelled(&before[key]), spelled(&after[key])))
        .filter(|(_, before, after)| before != after)
        .map(|(key, before, after)| {
            format!("  {}: {} -> {}", printable(key, SETTING_CHARS), show(before), show(after))
        })
        .collect()
}

fn row(name: &str, cells: [&str; 4], judged: &str) -> String {
    let [before, after, change, noise] = cells;
    format!("{name:22} {before:>12} {after:>12} {change:>9} {noise:>8}  {judged}").trim_end().into()
}

impl Comparison {
    /// Reads two runs' folders. The second is worse if it has a new kind of failure, or a figure
    /// that is worse by more than both the runs' noise and `tolerance`, where 0.05 is 5%.
    pub fn read(
        before: impl AsRef<Path>,
        after: impl AsRef<Path>,
        tolerance: f64,
    ) -> Result<Self, Error> {
        let (before, after) = (before.as_ref(), after.as_ref());
        let mut lines = vec![format!("A: {before:?}\nB: {after:?}\n")];
        let sides @ [before, after] = &[Side::read(before)?, Side::read(after)?];
        let differences = differing_settings(&before.run.settings, &after.run.settings);
        if !differences.is_empty() {
            lines.push(format!("settings that differ, A -> B:\n{}\n", differences.join("\n")));
        }
        lines.push(row("", ["A", "B", "change", "noise"], ""));
        let [a, b] =
            [before, after].map(|side| spelled(&json!(side.run.verdict())).unwrap_or_default());
        lines.push(row("verdict", [&a, &b, "", ""], ""));
        let [a, b] = [before, after].map(|side| side.gpu_count().to_string());
        lines.push(row("GPUs", [&a, &b, "", ""], ""));

        let mut comparison = Self { lines, worse: Vec::new() };
        comparison.add_figures(sides, tolerance);
        let Self { lines, worse } = &mut comparison;
        let new_failures = &after.failures() - &before.failures();
        worse.extend(new_failures.iter().map(|kind| format!("a new {kind} failure")));
        lines.push(String::new());
        if sides.iter().any(|side| side.totals.intervals < 2) {
            let note =
                "noise takes two intervals of each run to judge, so only the tolerance applies";
            lines.push(format!("note: {note}"));
        }
        let percent = (tolerance * 100.0) as f32;
        lines.push(match worse.is_empty() {
            true => format!("B is no worse than A, within {percent}% and the runs' noise"),
            false => format!("B is WORSE than A: {}", worse.join(", ")),
        });
        Ok(comparison)
    }

    /// Whether the second run is worse than the first.
    pub fn is_worse(&self) -> bool {
        !self.worse.is_empty()
    }

    fn add_figures(&mut self, sides: &[Side; 2], tolerance: f64) {
        let is_open_loop = sides.iter().any(|side| side.totals.requests.is_some());
        for (index, figure) in FIGURES.iter().enumerate() {
            let values = sides.each_ref().map(|side| side.value(figure));
            if values == [None, None] || (is_open_loop && figure.needs_closed_loop) {
                continue;
            }
            let variation = sides.each_ref().map(|side| side.variation[index]);
            let (mut judged, mut change, mut noise) = (Change::NotJudged, None, None);
            if let [Some(before), Some(after)] = values {
                let relative = |amount: f64| (before > 0.0).then(|| 100.0 * amount / before);
                judged = judge(figure, [before, after], variation, tolerance);
                change = relative(after - before);
                noise = noise::between(variation, figure.kind).and_then(relative);
            }
            let [before, after] = values.map(figure.show);
            let change = change.map_or("-".into(), |percent| format!("{percent:+.1}%"));
            let noise = noise.map_or("-".into(), |percent| format!("{percent:.1}%"));
            let word = match judged {
                Change::Same => "same",
                Change::WithinNoise => "within noise",
                Change::Better => "better",
                Change::Worse => "WORSE",
                Change::NotJudged => "not judged",
            };
            self.lines.push(row(figure.name, [&before, &after, &change, &noise], word));
            self.worse.extend((judged == Change::Worse).then(|| figure.name.into()));
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(name: &str, before: &[f64], after: &[f64], whole: Option<[f64; 2]>) -> Change {
        let variation = [before, after].map(|values| {
            let mut variation = Variation::default();
            values.iter().for_each(|&value| variation.add(value));
            variation
        });
        let figure = FIGURES.iter().find(|figure| figure.name == name).unwrap();
        judge(figure, whole.unwrap_or(variation.map(|variation| variation.mean)), variation, 0.05)
    }

    #[test]
    fn a_change_must_exceed_both_the_tolerance_and_the_noise() {
        let of_rates =
            |after: &[f64]| judged("Infers", &[100.0, 101.0, 99.0, 100.0, 100.0], after, None);
        assert_eq!(of_rates(&[96.0; 5]), Change::Same);
        assert_eq!(of_rates(&[90.0, 91.0, 92.0, 91.0, 90.0]), Change::Worse);
        assert_eq!(of_rates(&[60.0, 120.0, 70.0, 115.0, 89.0]), Change::WithinNoise);
        assert_eq!(of_rates(&[110.0; 5]), Change::Better);
    }

    #[test]
    fn one_bad_interval_is_no_regression_of_the_tail() {
        let of_tails =
            |after: &[f64], whole| judged("Infer e2e p99", &[5.0; 5], after, Some([5.0, whole]));
        assert_eq!(of_tails(&[5.0, 5.0, 90.0, 5.0, 5.0], 80.0), Change::WithinNoise);
        assert_eq!(of_tails(&[9.0, 9.5, 9.0, 8.5, 9.0], 9.0), Change::Worse);
        assert_eq!(of_tails(&[9.0], 9.0), Change::NotJudged);
    }
}
