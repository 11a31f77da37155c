//! The close of a health check: a row for each GPU, its rates, and the findings.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
};

use super::{
    findings::{groups, paragraph},
    table::gpu_name,
    verdict::untested,
};
use crate::{
    report::{GpuStatus, GpuSummary, NextAction, Summary, worst},
    settings::Test,
    types::{Count, counting, or_dash, printable},
};
use gpu_health::facts::key;

const LISTED_GPUS: usize = 64;
const CELL_CHARS: usize = 40;

impl Summary {
    /// As `stressctl check` ends: a row for each GPU, its rates against their floors, the findings
    /// and the verdict.
    pub fn health_report(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            let listed = worst(&self.gpus, LISTED_GPUS, |gpu| gpu.status);
            self.cards(f, &listed)?;
            if listed.len() < self.gpus.len() {
                let all = Count(self.gpus.len() as u64);
                writeln!(f, "(the worst {} of {all} GPUs are listed)", listed.len())?;
            }
            self.rates(f, &listed)?;
            for group in groups(&self.findings) {
                writeln!(f)?;
                paragraph(f, &group, self)?;
            }
            self.notes.iter().try_for_each(|note| write!(f, "\nnote: {}", printable(note, 600)))?;
            untested(f, self)?;
            write!(f, "\nverdict: {}", self.headline())
        })
    }

    fn short_name(&self, gpu: &GpuSummary) -> String {
        match self.gpus.first().map(|it| &it.worker) == self.gpus.last().map(|it| &it.worker) {
            true => gpu.gpu.to_string(),
            false => gpu_name(&gpu.worker, gpu.gpu),
        }
    }

    fn cards(&self, f: &mut fmt::Formatter<'_>, listed: &[&GpuSummary]) -> fmt::Result {
        let mut actions = HashMap::<_, Option<NextAction>>::new();
        for finding in &self.findings {
            let gravest = actions.entry((finding.worker.as_deref(), finding.gpu)).or_default();
            *gravest = finding.action.max(*gravest);
        }
        let row = |gpu: &&GpuSummary| {
            let fact = |key| or_dash(gpu.facts.get(key).map(|it| printable(it, CELL_CHARS)));
            let peak =
                |figure: Option<f64>, unit| or_dash(figure.map(|it| format!("{it:.0} {unit}")));
            let action = |number| *actions.get(&(Some(gpu.worker.as_str()), number))?;
            let is_untested = gpu.status == GpuStatus::Untested;
            let action = action(Some(gpu.gpu)).max(action(None));
            let verdict = match gpu.status {
                GpuStatus::Fail => "FAIL".into(),
                other => other.to_string(),
            };
            let others = gpu.facts.get(key::OTHER_PROCESSES).and_then(|it| it.parse::<u64>().ok());
            vec![
                self.short_name(gpu),
                fact(key::NAME),
                fact(key::SERIAL),
                fact(key::PCI_ADDRESS),
                peak(gpu.peak_temperature_c, "C"),
                peak(gpu.peak_power_w, "W"),
                format!("{verdict}{}", if others > Some(0) { " (busy)" } else { "" }),
                or_dash(action.or(is_untested.then_some(NextAction::Retest))),
            ]
        };
        let header = [
            "GPU",
            "name",
            "serial",
            "bus address",
            "peak temp",
            "peak power",
            "verdict",
            "action",
        ]
        .map(String::from);
        table(f, [header.into()].into_iter().chain(listed.iter().map(row)).collect())
    }

    fn rates(&self, f: &mut fmt::Formatter<'_>, listed: &[&GpuSummary]) -> fmt::Result {
        let is_run = |test: &Test| listed.iter().any(|gpu| gpu.rates.contains_key(test.name()));
        let tests: Vec<_> = Test::ALL.iter().copied().filter(is_run).collect();
        if tests.is_empty() {
            return Ok(());
        }
        let row = |first: String, cell: &dyn Fn(Test) -> String| {
            [first].into_iter().chain(tests.iter().map(|&test| cell(test))).collect()
        };
        let mut rows = vec![
            row("GPU".into(), &|test| test.name().into()),
            row(String::new(), &|test| test.unit().0.into()),
        ];
        rows.extend(
            listed
                .iter()
                .map(|gpu| row(self.short_name(gpu), &|test| or_dash(gpu.rates.get(test.name())))),
        );
        writeln!(f, "\nEach rate, against its floor:")?;
        table(f, rows)?;

        let mut skipped = BTreeMap::<_, (u64, BTreeSet<_>)>::new();
        for (test, rate) in self.gpus.iter().flat_map(|gpu| &gpu.rates) {
            if let Some(why) = &rate.skipped {
                let (count, reasons) = skipped.entry(test).or_default();
                *count += 1;
                reasons.insert(why.as_str());
            }
        }
        skipped.into_iter().try_for_each(|(test, (count, reasons))| {
            let why = printable(&Vec::from_iter(reasons).join("; "), 300);
            writeln!(f, "{} was skipped on {}: {why}", printable(test, 20), counting(count, "GPU"))
        })
    }
}

fn table(f: &mut fmt::Formatter<'_>, rows: Vec<Vec<String>>) -> fmt::Result {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())
    })
}
