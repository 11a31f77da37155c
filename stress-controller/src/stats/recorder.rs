//! Keeps the measured period's statistics: for the fleet, each model and each GPU.

mod export;
mod tallies;

use clockwork_proto::ActionKind;

use super::{
    accumulator::{Accumulated, GpuPercentiles},
    requests::RequestCounter,
    sums::Sums,
    tally::{EVICT, FullTally, INFER, QUANTILES, Spread, Tally, index},
};
use crate::{
    report::{Breakdown, Breakdowns, Interval, Requests, Stats, tallies::Unanswered},
    types::{Counted, GpuId, ModelId},
};

#[derive(Default)]
struct GpuRecord {
    interval: [Tally; 2],
    percentiles: GpuPercentiles,
    earlier_intervals: [Tally; 2],
}

/// Network, queue, input copy, execution and output copy.
type Parts = [Spread; 5];

pub(crate) struct Recorder {
    /// `None` when nobody watches the intervals.
    interval: Option<[FullTally; 3]>,
    models: Vec<[FullTally; 3]>,
    gpus: Vec<GpuRecord>,
    parts: [Parts; 2],
    impossible_timings: u64,
    /// In this interval.
    unanswered: [Unanswered; 3],
    /// From the first request on.
    requests: Option<RequestCounter>,
}

impl Recorder {
    pub fn new(models: usize, keeps_intervals: bool) -> Self {
        Self {
            interval: keeps_intervals.then(Default::default),
            models: vec![Default::default(); models],
            gpus: Vec::new(),
            parts: Default::default(),
            impossible_timings: 0,
            unanswered: Default::default(),
            requests: None,
        }
    }

    pub fn add_gpu(&mut self) {
        self.gpus.push(GpuRecord::default());
    }

    pub fn add(&mut self, taken: &Accumulated) {
        for (gpu, kind, sums) in taken.work.iter().filter(|it| it.2.like.stretch.is_counted()) {
            let kind = index(*kind);
            self.add_sums(kind, sums);
            self.gpus[gpu.index()].interval[kind].add(sums);
            self.parts[kind][3].add_sum(sums.device_count(), sums.device_ns() as f64);
        }
        for (entry, model) in &taken.models {
            model.evicts.iter().for_each(|sums| self.add_sums(EVICT, sums));
            for kinds in self.interval.iter_mut().chain([&mut self.models[*entry]]) {
                let all = kinds.iter_mut().flat_map(|kind| &mut kind.percentiles);
                all.zip(model.times.as_flattened()).for_each(|(all, new)| all.add_sketch(new));
            }
        }
        for ([network, queue, input_copy, _, output_copy], new) in
            self.parts.iter_mut().zip(taken.parts)
        {
            network.add_sum(new.stamped, new.network_ns as f64);
            queue.add_sum(new.stamped, new.queue_ns as f64);
            input_copy.add_sum(new.copied, new.input_copy_ns as f64);
            output_copy.add_sum(new.copied, new.output_copy_ns as f64);
        }
        self.impossible_timings += taken.impossible_timings;
        if let Some(requests) = &taken.requests {
            self.requests.get_or_insert_default().add(requests);
        }
        for &(gpu, percentiles) in &taken.percentiles {
            self.gpus[gpu.index()].percentiles = percentiles;
        }
    }

    fn add_sums(&mut self, kind: usize, sums: &Sums) {
        self.models[sums.like.entry as usize][kind].tally.add(sums);
        self.interval.iter_mut().for_each(|interval| interval[kind].tally.add(sums));
    }

    pub fn counted(&mut self, gpu: GpuId, entry: u32, counted: &Counted) {
        if counted.count == 0 && counted.cache_hits == 0 {
            return;
        }
        self.models[entry as usize][INFER].tally.add_counted(counted);
        self.gpus[gpu.index()].interval[INFER].add_counted(counted);
        if let Some(interval) = &mut self.interval {
            interval[INFER].tally.add_counted(counted);
        }
        for (part, sum) in self.parts[INFER][1..].iter_mut().zip(counted.parts_ns) {
            part.add_sum(counted.count, sum);
        }
    }

    pub fn error(&mut self, gpu: GpuId, entry: u32, kind: ActionKind) {
        let kind = index(kind);
        self.models[entry as usize][kind].tally.errors += 1;
        if let Some(interval) = &mut self.interval {
            interval[kind].tally.errors += 1;
        }
        if let Some(tally) = self.gpus[gpu.index()].interval.get_mut(kind) {
            tally.errors += 1;
        }
    }

    /// The fleet's figures for the interval that is ending.
    pub fn interval(&self, end_ns: u64, length_ns: u64) -> Interval {
        let stats = |kind: usize| {
            self.interval.as_ref().map(|tallies| tallies[kind].stats(length_ns, self.gpus.len()))
        };
        let [load, infer, evict] = [0, INFER, EVICT].map(|kind| stats(kind).unwrap_or_default());
        let requests = self.requests.as_ref().map(|counter| counter.interval(length_ns));
        Interval { end_ns, length_ns, load, infer, evict, requests, ..Default::default() }
    }

    pub fn gpu_interval(&self, gpu: GpuId, length_ns: u64) -> [Stats; 2] {
        self.gpus[gpu.index()]
            .interval
            .each_ref()
            .map(|tally| tally.stats(length_ns, 1, |_, _| None))
    }

    pub fn begin_interval(&mut self) {
        self.interval.iter_mut().flatten().for_each(FullTally::clear);
        for gpu in &mut self.gpus {
            for (earlier, interval) in
                gpu.earlier_intervals.iter_mut().zip(std::mem::take(&mut gpu.interval))
            {
                *earlier = earlier.merged(&interval);
            }
        }
        if let Some(counter) = &mut self.requests {
            counter.begin_interval();
        }
    }

    pub fn fleet_totals(&self, measured_ns: u64) -> [Stats; 3] {
        [0, INFER, EVICT].map(|kind| {
            let total = self
                .models
                .iter()
                .fold(FullTally::default(), |total, model| total.merged(&model[kind]));
            total.stats(measured_ns, self.gpus.len())
        })
    }

    pub fn model_totals(&self, entry: usize, measured_ns: u64) -> [Stats; 2] {
        [0, INFER].map(|kind| self.models[entry][kind].stats(measured_ns, self.gpus.len()))
    }

    pub fn gpu_totals(&self, gpu: GpuId, measured_ns: u64) -> [Stats; 2] {
        let gpu = &self.gpus[gpu.index()];
        [0, INFER].map(|kind| {
            let quantile = |which: usize, share| {
                let place = QUANTILES.iter().position(|&known| known == share)?;
                (kind == INFER).then_some(gpu.percentiles[which][place])
            };
            gpu.earlier_intervals[kind].merged(&gpu.interval[kind]).stats(measured_ns, 1, quantile)
        })
    }

    pub fn breakdown(&self) -> Breakdowns {
        let [load, infer] = self.parts.map(|parts| {
            let [network_ns, queue_ns, input_copy_ns, exec_ns, output_copy_ns] =
                parts.map(|part| part.mean());
            Some(Breakdown {
                network_ns,
                queue_ns,
                input_copy_ns,
                exec_ns: exec_ns?,
                output_copy_ns,
            })
        });
        Breakdowns { load, infer }
    }

    /// Says which models' short answers are missed.
    pub fn hold_to_lengths(&mut self, models: impl Iterator<Item = ModelId>) {
        if let Some(counter) = &mut self.requests {
            counter.strict = models.collect();
        }
    }

    pub fn requests(&self, measured_ns: u64) -> Option<Requests> {
        self.requests.as_ref().map(|counter| counter.run(measured_ns))
    }

    /// What a reader of the figures should know.
    pub fn caveat(&self) -> Option<String> {
        if self.models.iter().any(|model| model[INFER].tally.is_counted()) {
            return Some("device times are interval means from the server's statistics: they have no percentiles, and min and max are those of the means".into());
        }
        let count = self.impossible_timings;
        (count > 0).then(|| {
            format!("{count} device times were longer than their whole action, and are left out")
        })
    }
}
