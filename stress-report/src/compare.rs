//! Two runs, searches or trials side by side, and whether the second is worse.

mod curves;
mod figures;
mod gpus;
mod matching;
mod noise;
mod runs;
mod searches;
mod speed;
#[cfg(test)]
mod tests;
mod trials;

use std::{collections::BTreeSet, fmt, io, path::Path};

use serde_json::Value;
use stress_controller::print::printable;

use crate::{Error, folder::Contents, report::page::spelled};

const SETTING_CHARS: usize = 60;

/// Two stored runs side by side. It prints as `stressctl compare` does.
#[derive(Clone, Debug)]
pub struct Comparison {
    lines: Vec<String>,
    /// The ways in which the second is worse.
    worse: Vec<String>,
    page: Option<String>,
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
    /// Reads the folders of two runs, searches, sweeps of concurrency or trials. The second is worse if a GPU is newly bad,
    /// gone or slower, if it has a new kind of failure, or if a figure is worse by more than both
    /// the runs' noise and `tolerance`, where 0.05 is 5%.
    pub fn read(
        before: impl AsRef<Path>,
        after: impl AsRef<Path>,
        tolerance: f64,
    ) -> Result<Self, Error> {
        let paths @ [before, after] = [before.as_ref(), after.as_ref()];
        let mut comparison = Self::empty();
        comparison.lines.push(format!("A: {before:?}\nB: {after:?}\n"));
        comparison.add(paths, tolerance)?;
        let (Self { lines, worse, .. }, percent) = (&mut comparison, (tolerance * 100.0) as f32);
        lines.push(match worse.is_empty() {
            true => format!("\nB is no worse than A, within {percent}% and the runs' noise"),
            false => format!("\nB is WORSE than A: {}", worse.join(", ")),
        });
        Ok(comparison)
    }

    /// Whether the second run is worse than the first.
    pub fn is_worse(&self) -> bool {
        !self.worse.is_empty()
    }

    /// For two sweeps of concurrency, an HTML page that draws them together.
    pub fn page(&self) -> Option<&str> {
        self.page.as_deref()
    }

    fn empty() -> Self {
        Self { lines: Vec::new(), worse: Vec::new(), page: None }
    }

    fn add(&mut self, paths: [&Path; 2], tolerance: f64) -> Result<(), Error> {
        use Contents::*;
        match paths.map(Contents::of) {
            [Trial, _] | [_, Trial] => self.add_trials(paths, tolerance),
            [Search, Run | Curve] | [Run, Search | Curve] | [Curve, Run | Search] => {
                let problem = "a search compares only with a search, a sweep with a sweep, and a run with a run";
                Err(Error::reading(paths[1])(io::Error::other(problem)))
            }
            [Curve, _] | [_, Curve] => self.add_curves(paths, tolerance),
            [Search, _] | [_, Search] => self.add_searches(paths, tolerance),
            _ => self.add_runs(paths, tolerance),
        }
    }

    fn add_settings(&mut self, before: &Value, after: &Value) {
        let differences = differing_settings(before, after);
        if !differences.is_empty() {
            self.lines.push(format!("settings that differ, A -> B:\n{}\n", differences.join("\n")));
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines.join("\n"))
    }
}
