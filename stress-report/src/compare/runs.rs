//! Two runs side by side: the fleet's figures, and then its GPUs.

use std::{collections::BTreeSet, io, path::Path};

use serde_json::json;
use stress_controller::{
    findings::{Kind, Severity},
    report::GpuSummary,
};

use super::{
    Comparison,
    figures::{FIGURES, Figure, FigureKind},
    gpus::Fleets,
    noise::{self, Variation},
    row,
    speed::Tolerance,
};
use crate::{
    Error, StoredRun,
    cards::says_cut_short,
    report::page::{counted, spelled},
    stored::timeline::Period,
};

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
        let totals = run.view().totals();
        if totals.length_ns == 0 {
            let problem = io::Error::other("the run ended before it measured anything");
            return Err(Error::reading(path)(problem));
        }
        Ok(Self { run, totals, variation })
    }

    /// A figure of the whole fleet or of a part, and how it varied.
    fn value(&self, index: usize, part: Option<&Period>) -> (Option<f64>, Variation) {
        let figure = &FIGURES[index];
        // The intervals give only a bound on a whole run's percentile.
        let is_known = figure.kind != FigureKind::Tail || self.run.summary.is_some();
        let [whole, value] = [&self.totals, part.unwrap_or(&self.totals)].map(figure.read);
        // Intervals cover the whole fleet, so a part is taken to vary in proportion.
        let scale =
            value.zip(whole.filter(|&whole| whole > 0.0)).map(|(value, whole)| value / whole);
        (value.filter(|_| is_known), self.variation[index].scaled(scale.unwrap_or(1.0)))
    }

    /// The mean GPU among these, or if there are none among all. It has no percentiles.
    fn per_gpu<'a>(&self, gpus: impl Iterator<Item = &'a GpuSummary>) -> Period {
        let alone = |gpu: &GpuSummary| Period {
            length_ns: 1,
            load: gpu.load.clone(),
            infer: gpu.infer.clone(),
            ..Default::default()
        };
        let pooled = gpus.map(alone).reduce(|mut all, one| {
            all.extend(&one);
            all
        });
        let count = if pooled.is_some() { 1 } else { self.gpu_count().max(1) };
        let mut mean = pooled.unwrap_or_else(|| self.totals.clone());
        for stats in [&mut mean.load, &mut mean.infer] {
            stats.per_second = stats.per_second.map(|rate| rate / count as f64);
            stats.exec_ns.iter_mut().chain(&mut stats.e2e_ns).for_each(|times| times.p99 = None);
        }
        // Requests belong to no GPU, and a fleet of another size is offered another rate.
        mean.requests = self.totals.requests.clone();
        mean.requests.iter_mut().for_each(|requests| requests.goodput_per_second = None);
        mean.tokens = self.totals.tokens.clone();
        mean.tokens.iter_mut().for_each(|tokens| tokens.output_per_second = None);
        mean
    }

    fn gpu_count(&self) -> usize {
        let at_the_start = self.run.fleet.workers.iter().map(|worker| worker.gpus.len()).sum();
        self.run.summary().map_or(at_the_start, |summary| summary.gpus.len())
    }

    fn failures(&self) -> BTreeSet<Kind> {
        let failures =
            self.run.view().findings().filter(|finding| finding.severity == Severity::Failure);
        // One that was cut short is said to be so. One that left a check untested has failed.
        failures.filter(|finding| !says_cut_short(finding)).map(|finding| finding.kind).collect()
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

impl Comparison {
    pub(super) fn add_runs(&mut self, paths: [&Path; 2], tolerance: f64) -> Result<(), Error> {
        let sides @ [before, after] = &[Side::read(paths[0])?, Side::read(paths[1])?];
        self.add_settings(&before.run.settings, &after.run.settings);
        self.lines.push(row("", ["A", "B", "change", "noise"], ""));
        let [a, b] = [before, after]
            .map(|side| spelled(&json!(side.run.view().verdict())).unwrap_or_default());
        self.lines.push(row("verdict", [&a, &b, "", ""], ""));
        let counts = [before, after].map(Side::gpu_count);
        self.lines.push(row("GPUs", [&counts[0].to_string(), &counts[1].to_string(), "", ""], ""));

        let fleets = Fleets::new([&before.run, &after.run]);
        // A check's tests take turns, so its means say only how long each had.
        let has_figures = !sides.iter().any(|side| side.run.is_check());
        if has_figures {
            let shared = fleets.shared();
            let is_same_fleet = counts[0] == counts[1] && [0, counts[0]].contains(&shared.len());
            let per_gpu =
                [0, 1].map(|side| sides[side].per_gpu(shared.iter().map(|pair| pair[side])));
            self.add_figures(sides, (!is_same_fleet).then_some(&per_gpu), tolerance);
            self.lines.extend((!is_same_fleet).then(|| match shared.len() {
                0 => "note: the fleets differ, so Infers and loads are per GPU".into(),
                count => format!(
                    "note: the fleets differ, so Infers and loads are per GPU, over the {} in both",
                    counted(count, "GPU")
                ),
            }));
            if sides.iter().any(|side| side.totals.intervals < 2) {
                let note =
                    "noise takes two intervals of each run to judge, so only the tolerance applies";
                self.lines.push(format!("note: {note}"));
            }
        }
        let fleet_noise = has_figures.then(|| {
            ["Infer device mean", "load device mean"]
                .map(|name| relative_noise(sides, name).unwrap_or(0.0))
        });
        let is_mixed = sides.iter().any(|side| side.run.view().has_mixed_work());
        let new_failures = &after.failures() - &before.failures();
        self.worse.extend(new_failures.iter().map(|kind| format!("a new {kind} failure")));
        fleets.add_to(self, Tolerance { tolerance, fleet_noise, is_mixed });
        Ok(())
    }

    fn add_figures(&mut self, sides: &[Side; 2], parts: Option<&[Period; 2]>, tolerance: f64) {
        let mut requests = sides.iter().flat_map(|side| &side.totals.requests);
        let is_open_loop = requests.any(|it| it.lag_ns.is_some() || it.backlog.is_some());
        for (index, figure) in FIGURES.iter().enumerate() {
            let read = [0, 1].map(|side| sides[side].value(index, parts.map(|parts| &parts[side])));
            let (values, variation) = (read.map(|it| it.0), read.map(|it| it.1));
            if values == [None, None] || (is_open_loop && figure.needs_closed_loop) {
                continue;
            }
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

fn relative_noise(sides: &[Side; 2], name: &str) -> Option<f64> {
    let index = FIGURES.iter().position(|figure| figure.name == name)?;
    let variation = sides.each_ref().map(|side| side.variation[index]);
    Some(noise::between(variation, FigureKind::Mean)? / variation[0].mean)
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
