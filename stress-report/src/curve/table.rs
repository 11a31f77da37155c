//! A curve in words and in rows.

use std::fmt;

use stress_controller::report::{Distribution, Verdict};

use super::{Curve, Point};
use crate::{
    report::page::{rate, text, time},
    stored::timeline::{p50, p99},
};

type Column<T> = (&'static str, fn(&Point) -> T);

const SHOWN: [Column<String>; 11] = [
    ("concurrency", |it| it.concurrency.to_string()),
    ("requests", |it| rate(it.requests_per_second)),
    ("tokens out", |it| rate(it.output_per_second)),
    ("each user", |it| rate(it.output_per_second_per_user)),
    ("TTFT p50", |it| time(p50(&it.ttft_ns))),
    ("TTFT p99", |it| time(p99(&it.ttft_ns))),
    ("TPOT p99", |it| time(p99(&it.tpot_ns))),
    ("e2e p50", |it| time(p50(&it.latency_ns))),
    ("e2e p99", |it| time(p99(&it.latency_ns))),
    ("goodput", |it| rate(it.goodput_per_second)),
    // Rounded down, so that 100% means all.
    ("met", |it| it.met.map_or("-".into(), |share| format!("{}%", (1e3 * share).floor() / 10.0))),
];
const STORED: [Column<Option<f64>>; 10] = [
    ("concurrency", |it| Some(it.concurrency.into())),
    ("output_per_second", |it| it.output_per_second),
    ("output_per_second_per_user", |it| it.output_per_second_per_user),
    ("input_per_second", |it| it.input_per_second),
    ("requests_per_second", |it| it.requests_per_second),
    ("goodput_per_second", |it| it.goodput_per_second),
    ("met", |it| it.met),
    ("errors", |it| Some(it.errors as f64)),
    ("short", |it| Some(it.short? as f64)),
    ("unmeasured", |it| Some(it.unmeasured? as f64)),
];

pub fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "PASS",
        Verdict::Fail => "FAIL",
        _ => "INCOMPLETE",
    }
}

fn stored_times(times: &Option<Distribution>) -> [(&'static str, Option<u64>); 4] {
    let of = |pick: fn(&Distribution) -> Option<u64>| times.as_ref().and_then(pick);
    [
        ("mean", of(|it| Some(it.mean.round() as u64))),
        ("p50", of(|it| it.p50)),
        ("p95", of(|it| it.p95)),
        ("p99", of(|it| it.p99)),
    ]
}

impl Curve {
    /// Those in which some point has a figure.
    pub(super) fn columns(&self) -> Vec<Column<String>> {
        let is_known = |(_, cell): &Column<String>| self.points.iter().any(|it| cell(it) != "-");
        SHOWN.into_iter().filter(is_known).collect()
    }

    /// Its verdict, and what sets it apart.
    pub(super) fn remarks(&self, point: &Point) -> String {
        let is = |mark| mark == Some(point.concurrency);
        let marks = [
            (point.within_slo == Some(false), ", outside the SLO"),
            (is(self.knee), ", the knee"),
            (is(self.best), ", the best within the SLO"),
        ];
        let marks = marks.into_iter().filter(|it| it.0).map(|it| it.1);
        [word(point.verdict)].into_iter().chain(marks).collect()
    }

    /// One line on a point that has been recorded.
    pub fn describe(&self, concurrency: u32) -> String {
        let Some(point) = self.point(Some(concurrency)) else { return String::new() };
        let unit = if self.counts_tokens() { "tokens" } else { "requests" };
        let rate = rate(self.throughput(point)).replace("/s", "");
        let wait =
            point.ttft_ns.as_ref().map_or(("e2e", &point.latency_ns), |_| ("TTFT", &point.ttft_ns));
        format!(
            "concurrency {concurrency}: {rate} {unit} a second, with a p99 {} of {}",
            wait.0,
            time(p99(wait.1))
        )
    }

    /// The failures, the knee and the best point.
    pub(crate) fn conclusions(&self) -> Vec<String> {
        let failed = |it: &Point| {
            Some(format!("concurrency {} failed: {}", it.concurrency, text(it.failure.as_ref()?)))
        };
        let mut lines = Vec::from_iter(self.points.iter().filter_map(failed));
        lines.push(self.knee.map_or("no knee was reached".into(), |it| {
            format!("the knee is at {}", self.describe(it))
        }));
        lines.extend(self.percentile.map(|percent| match self.best {
            Some(best) => format!("the best point within the SLO is {}", self.describe(best)),
            None => format!("no point passed with {percent}% of its requests within the SLO"),
        }));
        lines
    }

    pub(super) fn csv_rows(&self) -> Vec<Vec<String>> {
        let cells = |point: &Point| {
            let figure =
                |value: Option<f64>| value.map(|it| ((it * 1e6).round() / 1e6).to_string());
            let mut cells =
                Vec::from_iter(STORED.map(|(name, of)| (name.to_owned(), figure(of(point)))));
            for (name, times) in
                [("ttft", &point.ttft_ns), ("tpot", &point.tpot_ns), ("latency", &point.latency_ns)]
            {
                let cell = |(which, ns): (_, Option<u64>)| {
                    (format!("{name}_{which}_ns"), ns.map(|it| it.to_string()))
                };
                cells.extend(stored_times(times).map(cell));
            }
            let is = |mark| Some(mark == Some(point.concurrency));
            for (name, holds) in
                [("within_slo", point.within_slo), ("knee", is(self.knee)), ("best", is(self.best))]
            {
                cells.push((name.into(), holds.map(|it| it.to_string())));
            }
            cells.push(("verdict".into(), Some(word(point.verdict).to_lowercase())));
            cells
        };
        let rows = Vec::from_iter(self.points.iter().map(cells));
        let header = rows.first().map(|row| row.iter().map(|(name, _)| name.clone()).collect());
        let rows = rows
            .into_iter()
            .map(|row| row.into_iter().map(|it| it.1.unwrap_or_default()).collect());
        header.into_iter().chain(rows).collect()
    }
}

impl fmt::Display for Curve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.columns();
        let line = |cell: &dyn Fn(&Column<String>) -> String| {
            String::from_iter(
                columns.iter().map(|it| format!("{:>1$} ", cell(it), it.0.len().max(9))),
            )
        };
        writeln!(f, "{} verdict", line(&|(name, _)| (*name).into()))?;
        for point in &self.points {
            writeln!(f, "{} {}", line(&|(_, cell)| cell(point)), self.remarks(point))?;
        }
        write!(f, "\n{}\nverdict: {}", self.conclusions().join("\n"), word(self.verdict))
    }
}
