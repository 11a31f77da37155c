//! `stressctl compare`: two runs side by side, and whether the second is worse.

mod figures;
mod noise;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use serde_json::Value;
use stress_controller::{
    findings::{Finding, Kind, Severity},
    print::printable,
    report::Verdict,
};

use self::{
    figures::{FIGURES, Figure, Nature},
    noise::Scatter,
};
use crate::{
    exit::{Failure, Status},
    flags::values::Share,
    report::page::spelled,
    stored::{self, StoredRun, timeline::Stretch},
};

const SETTING_CHARS: usize = 60;

#[derive(Args)]
pub struct CompareFlags {
    /// The folder of the run to compare against
    #[arg(value_name = "A")]
    before: PathBuf,
    /// The folder of the run to judge
    #[arg(value_name = "B")]
    after: PathBuf,
    /// B may be this much worse than A
    #[arg(long, value_name = "SHARE", default_value = "5%")]
    tolerance: Share,
}

struct Side {
    run: StoredRun,
    whole: Stretch,
    /// One for each of [`FIGURES`].
    scatter: Vec<Scatter>,
    failures: BTreeSet<Kind>,
}

fn failures_among(findings: &[Finding]) -> impl Iterator<Item = Kind> {
    let failures = findings.iter().filter(|finding| finding.severity == Severity::Failure);
    failures.map(|finding| finding.kind).filter(|&kind| kind != Kind::Incomplete)
}

impl Side {
    fn read(path: &Path) -> Result<Self, Failure> {
        let (mut whole, mut scatter) =
            (Stretch::default(), vec![Scatter::default(); FIGURES.len()]);
        let mut failures = BTreeSet::new();
        let run = stored::read_run(&stored::folder_of(path), |interval| {
            let stretch = Stretch::of(interval);
            // The last can be a sliver, whose figures are mostly chance.
            if stretch.length_ns >= whole.length_ns / whole.intervals.max(1) / 2 {
                for (figure, scatter) in FIGURES.iter().zip(&mut scatter) {
                    (figure.read)(&stretch).into_iter().for_each(|value| scatter.add(value));
                }
            }
            whole.extend(&stretch);
            failures.extend(failures_among(&interval.findings));
        })?;
        if let Some(summary) = &run.summary {
            whole.length_ns = summary.measured_ns;
            (whole.load, whole.infer) = (summary.load.clone(), summary.infer.clone());
            whole.requests = summary.requests.clone();
            // A final summary has the last word, since it can explain earlier findings away.
            failures.retain(|_| summary.verdict == Verdict::Incomplete);
            failures.extend(failures_among(&summary.findings));
        }
        if whole.length_ns == 0 {
            return Err(Failure::bad_input(format!(
                "the run in {path:?} ended before it measured anything"
            )));
        }
        Ok(Self { run, whole, scatter, failures })
    }

    fn value(&self, figure: &Figure) -> Option<f64> {
        // The intervals give only a bound on a whole run's percentile.
        let is_known = figure.nature != Nature::Tail || self.run.summary.is_some();
        (figure.read)(&self.whole).filter(|_| is_known)
    }

    fn verdict(&self) -> &'static str {
        match self.run.summary.as_ref().map(|summary| summary.verdict) {
            Some(Verdict::Pass) => "pass",
            Some(Verdict::Fail) => "fail",
            _ => "incomplete",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Same,
    WithinNoise,
    Better,
    Worse,
    NotJudged,
}

fn judge(
    figure: &Figure,
    [before, after]: [f64; 2],
    scatter: [Scatter; 2],
    tolerance: f64,
) -> Outcome {
    let change = after - before;
    if change.abs() <= tolerance * before {
        return Outcome::Same;
    }
    let is_real = match noise::between(scatter, figure.nature) {
        // One bad interval can set a whole run's percentile, so the intervals must agree.
        Some(noise) => {
            change.abs().min((scatter[1].mean - scatter[0].mean) * change.signum()) > noise
        }
        None if figure.nature == Nature::Mean => true,
        None => return Outcome::NotJudged,
    };
    match is_real {
        false => Outcome::WithinNoise,
        true if (change > 0.0) == figure.more_is_better => Outcome::Better,
        true => Outcome::Worse,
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

fn row(name: &str, cells: [&str; 4], outcome: &str) -> String {
    let [before, after, change, noise] = cells;
    format!("{name:22} {before:>12} {after:>12} {change:>9} {noise:>8}  {outcome}")
        .trim_end()
        .into()
}

/// Adds a line for each figure. Returns the names of those in which the second run is worse.
fn compare_figures(sides: &[Side; 2], tolerance: f64, lines: &mut Vec<String>) -> Vec<String> {
    let is_open_loop = sides.iter().any(|side| side.whole.requests.is_some());
    let mut worse = Vec::new();
    for (index, figure) in FIGURES.iter().enumerate() {
        let values = sides.each_ref().map(|side| side.value(figure));
        if values == [None, None] || (is_open_loop && figure.needs_closed_loop) {
            continue;
        }
        let scatter = sides.each_ref().map(|side| side.scatter[index]);
        let (outcome, change, noise) = match values {
            [Some(before), Some(after)] => {
                let relative = |amount: f64| (before > 0.0).then(|| 100.0 * amount / before);
                let noise = noise::between(scatter, figure.nature).and_then(relative);
                (
                    judge(figure, [before, after], scatter, tolerance),
                    relative(after - before),
                    noise,
                )
            }
            _ => (Outcome::NotJudged, None, None),
        };
        let [before, after] = values.map(figure.show);
        let change = change.map_or("-".into(), |percent| format!("{percent:+.1}%"));
        let noise = noise.map_or("-".into(), |percent| format!("{percent:.1}%"));
        let word = match outcome {
            Outcome::Same => "same",
            Outcome::WithinNoise => "within noise",
            Outcome::Better => "better",
            Outcome::Worse => "WORSE",
            Outcome::NotJudged => "not judged",
        };
        lines.push(row(figure.name, [&before, &after, &change, &noise], word));
        worse.extend((outcome == Outcome::Worse).then(|| figure.name.into()));
    }
    worse
}

pub fn run(flags: CompareFlags) -> Result<Status, Failure> {
    let sides = [Side::read(&flags.before)?, Side::read(&flags.after)?];
    let [before, after] = &sides;
    let mut lines = vec![format!("A: {:?}\nB: {:?}\n", flags.before, flags.after)];
    let differences = differing_settings(&before.run.settings, &after.run.settings);
    if !differences.is_empty() {
        lines.push(format!("settings that differ, A -> B:\n{}\n", differences.join("\n")));
    }

    lines.push(row("", ["A", "B", "change", "noise"], ""));
    lines.push(row("verdict", [before.verdict(), after.verdict(), "", ""], ""));
    let gpus = sides.each_ref().map(|side| side.run.gpu_count().to_string());
    lines.push(row("GPUs", [&gpus[0], &gpus[1], "", ""], ""));
    let mut worse = compare_figures(&sides, flags.tolerance.0, &mut lines);
    worse.extend(
        after.failures.difference(&before.failures).map(|kind| format!("a new {kind} failure")),
    );

    lines.push(String::new());
    if sides.iter().any(|side| side.whole.intervals < 2) {
        lines.push(
            "note: noise takes two intervals of each run to judge, so only the tolerance applies"
                .into(),
        );
    }
    lines.push(match &*worse {
        [] => format!("B is no worse than A, within {} and the runs' noise", flags.tolerance),
        _ => format!("B is WORSE than A: {}", worse.join(", ")),
    });
    let _ = writeln!(io::stdout(), "{}", lines.join("\n"));
    Ok(if worse.is_empty() { Status::Passed } else { Status::Failed })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(name: &str, before: &[f64], after: &[f64], whole: Option<[f64; 2]>) -> Outcome {
        let scatter = [before, after].map(|values| {
            let mut scatter = Scatter::default();
            values.iter().for_each(|&value| scatter.add(value));
            scatter
        });
        let figure = FIGURES.iter().find(|figure| figure.name == name).unwrap();
        judge(figure, whole.unwrap_or(scatter.map(|scatter| scatter.mean)), scatter, 0.05)
    }

    #[test]
    fn a_change_must_exceed_both_the_tolerance_and_the_noise() {
        let of_rates =
            |after: &[f64]| outcome("Infers", &[100.0, 101.0, 99.0, 100.0, 100.0], after, None);
        assert_eq!(of_rates(&[96.0; 5]), Outcome::Same);
        assert_eq!(of_rates(&[90.0, 91.0, 92.0, 91.0, 90.0]), Outcome::Worse);
        assert_eq!(of_rates(&[60.0, 120.0, 70.0, 115.0, 89.0]), Outcome::WithinNoise);
        assert_eq!(of_rates(&[110.0; 5]), Outcome::Better);
    }

    #[test]
    fn one_bad_interval_is_no_regression_of_the_tail() {
        let of_tails =
            |after: &[f64], whole| outcome("Infer e2e p99", &[5.0; 5], after, Some([5.0, whole]));
        assert_eq!(of_tails(&[5.0, 5.0, 90.0, 5.0, 5.0], 80.0), Outcome::WithinNoise);
        assert_eq!(of_tails(&[9.0, 9.5, 9.0, 8.5, 9.0], 9.0), Outcome::Worse);
        assert_eq!(of_tails(&[9.0], 9.0), Outcome::NotJudged);
    }
}
