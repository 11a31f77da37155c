//! The close of a health check: the rates, how many cards need what, and the bad cards.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
};

use gpu_health::facts::key;

use super::{
    findings::{groups, paragraph},
    verdict::untested,
};
use crate::{
    report::{GpuStatus, GpuSummary, NextAction, Rate, Severity, Summary},
    types::{Count, counting, or_dash, printable},
};

const WIDTH: usize = 100;
/// One machine's cards each get a row, up to this many.
const MOST_ROWS: usize = 16;
const NAMED_OF_A_KIND: usize = 16;
const CELL_CHARS: usize = 40;

type Actions<'a> = HashMap<(&'a str, Option<u32>), Option<NextAction>>;

impl Summary {
    /// As `stressctl check` ends, in 100 columns: each test's rates against its floor, how many cards
    /// need each action, the findings from the gravest, and the verdict.
    pub fn health_report(&self) -> impl fmt::Display {
        let text = fmt::from_fn(|f| self.unwrapped(f)).to_string();
        let wrap = |line: &str| {
            let indent = " ".repeat(line.len() - line.trim_start().len() + 2);
            let options = textwrap::Options::new(WIDTH).subsequent_indent(&indent);
            textwrap::fill(line, options.word_splitter(textwrap::WordSplitter::NoHyphenation))
        };
        Vec::from_iter(text.lines().map(wrap)).join("\n")
    }

    fn unwrapped(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut actions = Actions::new();
        for finding in &self.findings {
            let Some(worker) = &finding.worker else { continue };
            let gravest = actions.entry((worker, finding.gpu)).or_default();
            *gravest = finding.action.max(*gravest);
        }
        self.rates(f)?;
        let is_one_machine = self.gpus.windows(2).all(|pair| pair[0].worker == pair[1].worker);
        match is_one_machine && (1..=MOST_ROWS).contains(&self.gpus.len()) {
            true => self.cards(f, &actions)?,
            false => self.counts(f, &actions)?,
        }
        let mut groups = groups(&self.findings);
        groups.sort_by_key(|group| {
            Reverse((group[0].severity == Severity::Failure, group[0].action))
        });
        for group in groups {
            writeln!(f)?;
            paragraph(f, &group, self, NAMED_OF_A_KIND)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {}", printable(note, 600)))?;
        untested(f, self)?;
        write!(f, "\nverdict: {}", self.headline())
    }

    /// Also counts the cards and workers that never came.
    fn counts(&self, f: &mut fmt::Formatter<'_>, actions: &Actions) -> fmt::Result {
        let mut counts = BTreeMap::<_, [u64; 2]>::new();
        let mut absent = actions.clone();
        for gpu in &self.gpus {
            counts.entry(Reverse(action(gpu, actions))).or_default()[0] += 1;
            [Some(gpu.gpu), None].iter().for_each(|&it| _ = absent.remove(&(&*gpu.worker, it)));
        }
        for ((_, number), action) in absent {
            counts.entry(Reverse(action)).or_default()[usize::from(number.is_none())] += 1;
        }
        let row = |(Reverse(action), [gpus, workers]): (Reverse<Option<NextAction>>, [u64; 2])| {
            let some = |count, noun| (count > 0).then(|| counting(count, noun));
            let parts =
                Vec::from_iter(some(gpus, "GPU").into_iter().chain(some(workers, "worker")));
            vec![action.map_or("pass".into(), |it| it.to_string()), parts.join(" and ")]
        };
        table(f, counts.into_iter().map(row).collect())
    }

    fn cards(&self, f: &mut fmt::Formatter<'_>, actions: &Actions) -> fmt::Result {
        let row = |gpu: &GpuSummary| {
            let fact = |key| or_dash(gpu.facts.get(key).map(|it| printable(it, CELL_CHARS)));
            let peak =
                |figure: Option<f64>, unit| or_dash(figure.map(|it| format!("{it:.0} {unit}")));
            let verdict = match gpu.status {
                GpuStatus::Fail => "FAIL".into(),
                other => other.to_string(),
            };
            let others = gpu.facts.get(key::OTHER_PROCESSES).and_then(|it| it.parse::<u64>().ok());
            vec![
                gpu.gpu.to_string(),
                fact(key::NAME).trim_start_matches("NVIDIA ").into(),
                fact(key::SERIAL),
                fact(key::PCI_ADDRESS),
                peak(gpu.peak_temperature_c, "C"),
                peak(gpu.peak_power_w, "W"),
                format!("{verdict}{}", if others > Some(0) { " (busy)" } else { "" }),
                or_dash(action(gpu, actions)),
            ]
        };
        let header = ["GPU", "name", "serial", "bus address", "temp", "power", "verdict", "action"];
        let header = header.map(String::from).into();
        table(f, [header].into_iter().chain(self.gpus.iter().map(row)).collect())
    }

    fn rates(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (model, spreads) in self.spreads() {
            let Some(most) = spreads.iter().map(|spread| spread.rates.len()).max() else {
                continue;
            };
            writeln!(f, "Rates of {} x {}:", Count(most as u64), printable(model, CELL_CHARS))?;
            let titles = if most > 1 { &["lowest", "median", "highest"][..] } else { &["rate"] };
            let header = ["test", "unit", "floor"].iter().chain(titles).chain(&["power", ""]);
            let mut rows = vec![header.map(ToString::to_string).collect()];
            rows.extend(spreads.iter().map(|spread| {
                let low = (spread.low() > 0)
                    .then(|| format!("LOW on {}", counting(spread.low() as u64, "GPU")));
                let floor = spread.floor.map_or("not judged".into(), Rate::spell);
                let figures = spread.figures().map(Rate::spell).into_iter().take(titles.len());
                let start = [spread.test.into(), spread.unit.into(), floor];
                let power = or_dash(spread.power_w().map(|watts| format!("{watts:.0} W")));
                start.into_iter().chain(figures).chain([power, low.unwrap_or_default()]).collect()
            }));
            table(f, rows)?;
            for spread in &spreads {
                spread.connections().iter().try_for_each(|line| writeln!(f, "{line}"))?;
            }
            let cards = || spreads.iter().flat_map(|spread| &spread.rates).map(|&(_, gpu)| gpu);
            let least = |key| {
                cards().filter_map(|gpu| gpu.facts.get(key)?.parse::<f64>().ok()).reduce(f64::min)
            };
            let sms = least(key::SMS_TESTED).zip(least(key::SM_COUNT));
            let said = Vec::from_iter(
                [
                    sms.map(|(tested, all)| {
                        format!("{tested} of {all} SMs took part in each arithmetic test.")
                    }),
                    least(key::POWER_LIMIT_W)
                        .map(|watts| format!("The power limit is {watts:.0} W.")),
                ]
                .into_iter()
                .flatten(),
            );
            writeln!(f, "{}{}", said.join(" "), if said.is_empty() { "" } else { "\n" })?;
        }

        let mut skipped = BTreeMap::<_, (u64, BTreeSet<_>)>::new();
        for (test, rate) in self.gpus.iter().flat_map(|gpu| &gpu.rates) {
            if let Some(why) = &rate.skipped {
                let (count, reasons) = skipped.entry(test).or_default();
                *count += 1;
                reasons.insert(why.as_str());
            }
        }
        skipped.iter().try_for_each(|(test, (count, reasons))| {
            let why = printable(&Vec::from_iter(reasons.iter().copied()).join("; "), 300);
            writeln!(f, "{} was skipped on {}: {why}", printable(test, 20), counting(*count, "GPU"))
        })?;
        f.write_str(if skipped.is_empty() { "" } else { "\n" })
    }
}

/// The gravest of its own and its worker's.
fn action(gpu: &GpuSummary, actions: &Actions) -> Option<NextAction> {
    let of = |number| *actions.get(&(gpu.worker.as_str(), number))?;
    let otherwise = (gpu.status != GpuStatus::Pass).then_some(NextAction::Retest);
    of(Some(gpu.gpu)).max(of(None)).or(otherwise)
}

fn table(f: &mut fmt::Formatter<'_>, rows: Vec<Vec<String>>) -> fmt::Result {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).filter_map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())
    })
}
