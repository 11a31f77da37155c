//! A square for every GPU, coloured by how much slower it is than its like.

use std::collections::HashMap;

use maud::{Markup, html};
use stress_controller::{
    print::{Count, printable},
    report::{Fleet, GpuStatus, GpuSummary, Stats},
};

use super::{Run, page::time, tables::mean};
use crate::stored::timeline::Timeline;

/// How much slower a GPU must be for each shade after the first.
const SHADES: [f64; 4] = [0.03, 0.05, 0.10, 0.25];
const MOST_CELLS: usize = 10_000;
/// Over this, only the squares that stand out say which GPU they are, to keep the page small.
const MOST_NAMED: usize = 2_000;
const LISTED_GPUS: usize = 5;
const NAME_CHARS: usize = 60;

pub(super) struct GpuCell<'a> {
    pub worker: &'a str,
    pub number: u32,
    pub status: GpuStatus,
    /// Its make, since unlike cards are not compared.
    card: Option<&'a str>,
    /// Infers, then loads.
    stats: Option<[&'a Stats; 2]>,
}

impl<'a> From<&'a GpuSummary> for GpuCell<'a> {
    fn from(gpu: &'a GpuSummary) -> Self {
        Self {
            worker: &gpu.worker,
            number: gpu.gpu,
            status: gpu.status,
            card: gpu.facts.get("name").map(String::as_str),
            stats: Some([&gpu.infer, &gpu.load]),
        }
    }
}

impl<'a> GpuCell<'a> {
    pub fn from_intervals(fleet: &'a Fleet, timeline: &'a Timeline) -> Vec<Self> {
        let cell = |worker: &'a String, number| {
            let stats =
                timeline.gpus.get(&(worker.clone(), number)).map(|[load, infer]| [infer, load]);
            Self { worker, number, status: GpuStatus::Untested, card: None, stats }
        };
        let workers = fleet.workers.iter();
        workers.flat_map(|of| of.gpus.iter().map(|&number| cell(&of.worker, number))).collect()
    }

    fn name(&self) -> String {
        format!("{} GPU {}", printable(self.worker, NAME_CHARS), self.number)
    }

    fn has_finding(&self) -> bool {
        self.status >= GpuStatus::Warning
    }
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
        self.shade() > 0 || self.gpu.has_finding()
    }

    fn describe(&self) -> String {
        match self.figures {
            Some((ns, excess)) => {
                format!("{}: {}, {:+.1}%", self.gpu.name(), time(Some(ns)), 100.0 * excess)
            }
            None => format!("{}: no figure", self.gpu.name()),
        }
    }
}

/// GPUs that were given different work are compared by their time over its profile.
fn readings<'a>(run: &'a Run, kind: usize, is_device_time: bool) -> Vec<Reading<'a>> {
    let has_mixed_batches = run.requests.is_some() && run.settings["batch"].as_u64() > Some(1);
    let is_mixed =
        has_mixed_batches || run.settings["model"].as_array().is_some_and(|all| all.len() > 1);
    let measure = |gpu: &GpuCell| {
        let stats = gpu.stats?[kind];
        let ns = mean(if is_device_time { &stats.exec_ns } else { &stats.e2e_ns })?;
        Some((ns, ns / stats.profiled_ns.filter(|_| is_mixed).unwrap_or(1.0)))
    };
    let mut by_card = HashMap::<_, Vec<_>>::new();
    for gpu in &run.gpus {
        by_card.entry(gpu.card).or_default().extend(measure(gpu).map(|(_, score)| score));
    }
    by_card.values_mut().for_each(|scores| scores.sort_by(f64::total_cmp));
    let reading = |gpu: &'a GpuCell<'a>| {
        let like = &by_card[&gpu.card];
        let figures =
            measure(gpu).map(|(ns, score)| (ns, score / like[(like.len() - 1) / 2] - 1.0));
        Reading { gpu, figures }
    };
    run.gpus.iter().map(reading).collect()
}

fn map(title: &str, readings: &[Reading]) -> Markup {
    let mut order: Vec<_> = (0..readings.len()).collect();
    order.sort_by(|&a, &b| readings[b].excess().total_cmp(&readings[a].excess()));
    let slowest: Vec<_> = order
        .iter()
        .map(|&index| &readings[index])
        .filter(|reading| reading.shade() > 0)
        .take(LISTED_GPUS)
        .collect();
    order.sort_by_key(|&index| !readings[index].gpu.has_finding());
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
                    i.(shade).found[reading.gpu.has_finding()] title=[is_named.then(|| reading.describe())] {}
                }
            }
            @if !slowest.is_empty() { ul { @for reading in slowest { li { (reading.describe()) } } } }
        }
    }
}

pub(super) fn section(run: &Run) -> Markup {
    let kinds = [("Infer", run.infer), ("Load", run.load)].into_iter().enumerate();
    html! {
        div.pair {
            @for (kind, (name, stats)) in kinds.filter(|(kind, (_, stats))| stats.count > 0 || *kind == 0 && run.load.count == 0) {
                @let is_device_time = stats.exec_ns.is_some();
                @let title = format!("{name}, mean {}", if is_device_time { "device time" } else { "end to end" });
                (map(&title, &readings(run, kind, is_device_time)))
            }
        }
        p.aside {
            "Slower than the median of like GPUs by: "
            span.key { i.h0 {} "under " (100.0 * SHADES[0]) "%" } " "
            @for (index, least) in SHADES.iter().enumerate() {
                span.key { i class={ "h" (index + 1) } {} (100.0 * least) "% or more" } " "
            }
            span.key { i.idle {} "no figure" } " "
            span.key { i.found {} "has a finding" }
            @if run.gpus.len() > MOST_CELLS { br; "The worst " (Count(MOST_CELLS as u64)) " are shown." }
            @if run.summary.is_none() { br; "Intervals list only their 64 worst GPUs, so a larger fleet has gaps." }
        }
    }
}
