//! A square for every GPU, coloured by how much slower it is than its like.

use std::collections::{HashMap, HashSet};

use gpu_health::facts::key;
use maud::{Markup, html};
use stress_controller::{
    print::{Count, printable},
    report::{GpuStatus, Stats},
};

use super::page::time;
use crate::{
    stored::View,
    stored::timeline::{Period, mean},
};

/// How much slower a GPU must be for each shade after the first.
const SHADES: [f64; 4] = [0.03, 0.05, 0.10, 0.25];
const MOST_CELLS: usize = 10_000;
/// Over this, only the squares that stand out say which GPU they are, to keep the page small.
const MOST_NAMED: usize = 2_000;
const LISTED_GPUS: usize = 5;
const NAME_CHARS: usize = 60;

pub(super) struct GpuCell<'a> {
    worker: &'a str,
    number: u32,
    has_finding: bool,
    /// Its make, since unlike cards are not compared.
    card: Option<&'a str>,
    infer: Option<&'a Stats>,
    load: Option<&'a Stats>,
}

/// The summary's GPUs, or for want of one those with which the run began.
pub(super) fn cells<'a>(run: View<'a>) -> Vec<GpuCell<'a>> {
    let later: HashSet<_> = run.later_findings().map(|it| (it.worker.as_deref(), it.gpu)).collect();
    let from_intervals = |worker: &'a str, number| {
        let seen = run.timeline.gpus.get(&(worker.into(), number));
        let (infer, load) = seen.map(|seen| (&seen.infer, &seen.load)).unzip();
        let has_finding =
            [Some(number), None].iter().any(|&at| later.contains(&(Some(worker), at)));
        GpuCell { worker, number, has_finding, card: None, infer, load }
    };
    let Some(summary) = run.summary else {
        let workers = run.fleet.workers.iter();
        let cells =
            workers.flat_map(|of| of.gpus.iter().map(|&gpu| from_intervals(&of.worker, gpu)));
        return cells.collect();
    };
    let cells = summary.gpus.iter().map(|gpu| {
        let mut cell = from_intervals(&gpu.worker, gpu.gpu);
        cell.has_finding |= gpu.status >= GpuStatus::Warning;
        cell.card = gpu.facts.get(key::NAME).map(String::as_str);
        GpuCell { infer: Some(&gpu.infer), load: Some(&gpu.load), ..cell }
    });
    cells.collect()
}

struct Reading<'a> {
    gpu: &'a GpuCell<'a>,
    /// Its mean time, and how far that is over the median of its like.
    figures: Option<(f64, f64)>,
}

impl Reading<'_> {
    fn excess(&self) -> f64 {
        self.figures.map_or(f64::MIN, |(_, excess)| excess)
    }

    fn shade(&self) -> usize {
        SHADES.iter().filter(|&&least| self.excess() >= least).count()
    }

    fn stands_out(&self) -> bool {
        self.shade() > 0 || self.gpu.has_finding
    }

    fn describe(&self) -> String {
        let figures = self.figures.map_or("no figure".into(), |(ns, excess)| {
            format!("{}, {:+.1}%", time(Some(ns)), 100.0 * excess)
        });
        format!("{} GPU {}: {figures}", printable(self.gpu.worker, NAME_CHARS), self.gpu.number)
    }
}

/// `measure` gives a GPU's mean time, and the score by which it is held to its like.
fn readings<'a>(
    gpus: &'a [GpuCell],
    measure: impl Fn(&GpuCell) -> Option<(f64, f64)>,
) -> Vec<Reading<'a>> {
    let mut by_card = HashMap::<_, Vec<_>>::new();
    for gpu in gpus {
        by_card.entry(gpu.card).or_default().extend(measure(gpu).map(|(_, score)| score));
    }
    by_card.values_mut().for_each(|scores| scores.sort_by(f64::total_cmp));
    let reading = |gpu: &'a GpuCell<'a>| {
        let like = &by_card[&gpu.card];
        let figures =
            measure(gpu).map(|(ns, score)| (ns, score / like[(like.len() - 1) / 2] - 1.0));
        Reading { gpu, figures }
    };
    gpus.iter().map(reading).collect()
}

fn map(title: &str, readings: &[Reading]) -> Markup {
    let mut order: Vec<_> = (0..readings.len()).collect();
    order.sort_by(|&a, &b| readings[b].excess().total_cmp(&readings[a].excess()));
    let slowest = order.iter().map(|&index| &readings[index]).filter(|reading| reading.shade() > 0);
    let slowest: Vec<_> = slowest.take(LISTED_GPUS).collect();
    order.sort_by_key(|&index| !readings[index].gpu.has_finding);
    let mut shown: Vec<_> = order.into_iter().enumerate().take(MOST_CELLS).collect();
    shown.sort_by_key(|&(_, index)| index);
    let size = match readings.len() {
        0..=64 => 30,
        65..=2000 => 10,
        _ => 6,
    };
    html! {
        section {
            h3 { (title) }
            div.map style={ "--cell:" (size) "px" } {
                @for (rank, index) in shown {
                    @let reading = &readings[index];
                    @let shade = reading.figures.map_or("idle".into(), |_| format!("h{}", reading.shade()));
                    @let is_named = rank < MOST_NAMED && (readings.len() <= MOST_NAMED || reading.stands_out());
                    i.(shade).found[reading.gpu.has_finding] title=[is_named.then(|| reading.describe())] {}
                }
            }
            @if !slowest.is_empty() { ul { @for reading in slowest { li { (reading.describe()) } } } }
        }
    }
}

pub(super) fn section(run: View<'_>, totals: &Period, gpus: &[GpuCell]) -> Markup {
    // GPUs that were given different work are compared by their time over its profile.
    let is_mixed = run.has_mixed_work();
    let map_of = |name, total: &Stats, pick: for<'a> fn(&GpuCell<'a>) -> Option<&'a Stats>| {
        let is_device_time = total.exec_ns.is_some();
        let measure = |gpu: &GpuCell| {
            let stats = pick(gpu)?;
            let ns = mean(if is_device_time { &stats.exec_ns } else { &stats.e2e_ns })?;
            Some((ns, ns / stats.profiled_ns.filter(|_| is_mixed).unwrap_or(1.0)))
        };
        let time = if is_device_time { "device time" } else { "end to end" };
        map(&format!("{name}, mean {time}"), &readings(gpus, measure))
    };
    let has_loads = totals.load.count > 0;
    html! {
        div.pair {
            @if totals.infer.count > 0 || !has_loads { (map_of("Infer", &totals.infer, |gpu| gpu.infer)) }
            @if has_loads { (map_of("Load", &totals.load, |gpu| gpu.load)) }
        }
        p.aside {
            "Slower than the median of like GPUs by: "
            span.key { i.h0 {} "under " (100.0 * SHADES[0]) "%" } " "
            @for (index, least) in SHADES.iter().enumerate() {
                span.key { i class={ "h" (index + 1) } {} (100.0 * least) "% or more" } " "
            }
            span.key { i.idle {} "no figure" } " "
            span.key { i.found {} "has a finding" }
            @if gpus.len() > MOST_CELLS { br; "The worst " (Count(MOST_CELLS as u64)) " are shown." }
            @if run.summary.is_none() { br; "Intervals list only their 64 worst GPUs, so a larger fleet has gaps." }
        }
    }
}
