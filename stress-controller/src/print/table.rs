//! The table of statistics, live and in the summary.

use std::fmt::Write;

use super::findings::{groups, headline};
use crate::{
    report::{Distribution, Interval, Requests, Stats, Tokens},
    types::{Count, Nanos, or_dash, per_second, printable},
};

/// A larger fleet shows its totals and this many of its worst GPUs.
pub(super) const LISTED_GPUS: usize = 4;
const ALWAYS_LISTED_GPUS: usize = 8;
const HEADER_EVERY_LINES: usize = 40;
const NAME_CHARS: usize = 60;

pub(super) fn gpus_to_list(count: usize) -> usize {
    if count <= ALWAYS_LISTED_GPUS { count } else { LISTED_GPUS }
}

pub(super) fn gpu_name(worker: &str, gpu: u32) -> String {
    format!("{} GPU {gpu}", printable(worker, NAME_CHARS))
}

/// Something with loads and Infers: the fleet, a model or a GPU.
pub(super) struct Row<'a> {
    pub name: String,
    pub load: &'a Stats,
    pub infer: &'a Stats,
}

pub(super) fn header(width: usize) -> String {
    format!(
        "{:6} {:width$} {:>9} {:>6} {:>6} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8}",
        "action",
        "where",
        "per s",
        "busy",
        "errors",
        "profiled",
        "device",
        "dev p99",
        "e2e",
        "e2e p99",
        "e2e max"
    )
}

pub(super) fn name_width(rows: &[Row<'_>]) -> usize {
    rows.iter().map(|row| row.name.chars().count()).fold("where".len(), usize::max)
}

/// All the load lines and then all the Infer lines, less a kind of action that was not sent.
pub(super) fn lines(rows: &[Row<'_>], width: usize) -> Vec<String> {
    let is_used = |stats: &Stats| stats.count + stats.errors > 0;
    let (has_loads, has_infers) =
        (rows.iter().any(|row| is_used(row.load)), rows.iter().any(|row| is_used(row.infer)));
    let loads =
        rows.iter().filter(|_| has_loads).map(|row| line("load", &row.name, row.load, width));
    let infers = rows
        .iter()
        .filter(|_| has_infers || !has_loads)
        .map(|row| line("infer", &row.name, row.infer, width));
    loads.chain(infers).collect()
}

fn line(action: &str, name: &str, stats: &Stats, width: usize) -> String {
    let (exec, e2e) = (stats.exec_ns.as_ref(), stats.e2e_ns.as_ref());
    let p99 = |times: Option<&Distribution>| times.and_then(|times| times.p99).map(|ns| ns as f64);
    let times = [
        stats.profiled_ns,
        exec.map(|exec| exec.mean),
        p99(exec),
        e2e.map(|e2e| e2e.mean),
        p99(e2e),
        e2e.map(|e2e| e2e.max as f64),
    ];
    let busy = or_dash(stats.efficiency.map(|share| format!("{:.1}%", 100.0 * share)));
    let mut text = format!(
        "{action:6} {name:width$} {:>9} {busy:>6} {:>6}",
        or_dash(stats.per_second.map(per_second)),
        Count(stats.errors)
    );
    for time in times {
        let _ = write!(text, " {:>8}", or_dash(time.map(Nanos)));
    }
    text
}

/// One line on a policy's own requests over a period.
pub(super) fn requests_line(requests: &Requests) -> String {
    let rate = |figure: Option<f64>| or_dash(figure.map(per_second));
    let backlog = requests.backlog.filter(|&count| count > 0);
    let latency = |pick: fn(&Distribution) -> Option<u64>| {
        or_dash(requests.latency_ns.as_ref().and_then(pick).map(|ns| Nanos(ns as f64)))
    };
    format!(
        "requests: {}/s offered, {}/s achieved, {}/s goodput; {} missed, {} dropped, {} cold; p50 {}, p99 {}{}",
        rate(requests.offered_per_second),
        rate(requests.achieved_per_second),
        rate(requests.goodput_per_second),
        Count(requests.missed),
        Count(requests.dropped),
        Count(requests.cold_starts),
        latency(|latency| latency.p50),
        latency(|latency| latency.p99),
        backlog.map(|count| format!("; backlog {}", Count(count))).unwrap_or_default(),
    )
}

/// One line on an LLM's answers over a period.
pub(super) fn tokens_line(tokens: &Tokens) -> String {
    let p99 = |times: &Option<Distribution>| {
        or_dash(times.as_ref().and_then(|times| times.p99).map(|ns| Nanos(ns as f64)))
    };
    format!(
        "tokens: {}/s out, {}/s in; p99 of TTFT {}, TPOT {}, ITL {}",
        or_dash(tokens.output_per_second.map(per_second)),
        or_dash(tokens.input_per_second.map(per_second)),
        p99(&tokens.ttft_ns),
        p99(&tokens.tpot_ns),
        p99(&tokens.itl_ns),
    )
}

#[derive(Debug, Default)]
pub(super) struct LiveTable {
    width: usize,
    lines_until_header: usize,
}

impl LiveTable {
    pub fn render(&mut self, interval: &Interval) -> String {
        let count = interval.gpus.len();
        let listed = interval.with_worst_gpus(gpus_to_list(count));
        let total = match count {
            1 => gpu_name(&interval.gpus[0].worker, interval.gpus[0].gpu),
            _ if listed.gpus.len() < count => {
                format!("all {}; worst {}:", Count(count as u64), listed.gpus.len())
            }
            _ => format!("all {count} GPUs"),
        };
        let mut rows = vec![Row { name: total, load: &interval.load, infer: &interval.infer }];
        let gpus = listed.gpus.iter().filter(|_| count > 1);
        rows.extend(gpus.map(|gpu| Row {
            name: gpu_name(&gpu.worker, gpu.gpu),
            load: &gpu.load,
            infer: &gpu.infer,
        }));

        let mut text = String::new();
        if name_width(&rows) > self.width || self.lines_until_header == 0 {
            (self.width, self.lines_until_header) =
                (self.width.max(name_width(&rows)), HEADER_EVERY_LINES);
            let _ = writeln!(text, "{:>7} {}", "time", header(self.width));
        }
        let mut lines = lines(&rows, self.width);
        lines.extend(interval.requests.as_ref().map(requests_line));
        lines.extend(interval.tokens.iter().filter(|it| it.is_streamed()).map(tokens_line));
        lines.extend(
            groups(&interval.findings).iter().map(|group| format!("! {}", headline(group))),
        );
        self.lines_until_header = self.lines_until_header.saturating_sub(lines.len());
        let decimals = if interval.end_ns.is_multiple_of(100_000_000) { 1 } else { 2 };
        let mut time = format!("{:.decimals$}s", interval.end_ns as f64 / 1e9);
        for line in lines {
            let _ = writeln!(text, "{:>7} {line}", std::mem::take(&mut time));
        }
        text
    }
}
