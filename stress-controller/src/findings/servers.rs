//! Findings about inference servers: `memory-growth`, and each model's `drift` and `interference`.

mod growth;
mod latency;
mod memory;
mod trace;

use std::collections::BTreeMap;

pub(crate) use self::memory::{Gauge, Readings, Unload};
use self::{latency::Latency, memory::MemoryWatch};
use super::{Kind, Names, Place, Thresholds, timings::Timings};
use crate::report::Summary;

#[derive(Default)]
pub(crate) struct ServerWatch {
    pub memory: MemoryWatch,
    latencies: BTreeMap<u32, Latency>,
}

impl ServerWatch {
    pub fn latency(&mut self, entry: u32) -> &mut Latency {
        self.latencies.entry(entry).or_default()
    }
}

#[derive(Default)]
pub(crate) struct ServerWatches(BTreeMap<Place, ServerWatch>);

impl ServerWatches {
    pub fn on(&mut self, place: Place) -> &mut ServerWatch {
        self.0.entry(place).or_default()
    }

    /// A server that was away may have started afresh.
    pub fn lose_track(&mut self, worker: u32) {
        if let Some(watch) = self.0.get_mut(&Place { worker, gpu: Some(0) }) {
            watch.memory.lose_track();
        }
    }

    pub(super) fn close_window(&mut self) {
        let latencies = self.0.values_mut().flat_map(|watch| watch.latencies.values_mut());
        latencies.for_each(Latency::close_window);
    }

    /// These look at the run as a whole and only once, since noise would fool one look of many.
    pub(super) fn conclude(
        &self,
        thresholds: &Thresholds,
        names: &Names<'_>,
        summary: &mut Summary,
        found: &mut Timings,
    ) {
        for (&place, watch) in &self.0 {
            for (&entry, latency) in &watch.latencies {
                latency.conclude(place, entry, thresholds, names, found);
            }
            let waits = watch.latencies.iter().filter_map(|(&entry, latency)| {
                latency.note_of_waits(&names.settings.models[entry as usize].path, thresholds)
            });
            let worker = names.workers[place.worker as usize];
            summary.notes.extend(waits.take(1).map(|note| format!("on {worker}, {note}")));
            watch.memory.conclude(place, names, summary, found);
        }
        let options = &names.settings.servers;
        if names.settings.is_for_servers && !found.tested.contains(&Kind::MemoryGrowth) {
            let reason = if options.metrics.is_empty() && options.pids.is_empty() {
                "there is no source of memory figures (--metrics or --pid)"
            } else if summary.memory.iter().any(|memory| memory.source == Gauge::Machine.name()) {
                "the whole machine's memory needs 10 cycles of each model and a quiet machine; --pid needs neither"
            } else {
                "it takes at least 5 cycles of each model (--cycles)"
            };
            summary.notes.push(format!("memory-growth is not tested: {reason}"));
        }
    }
}
