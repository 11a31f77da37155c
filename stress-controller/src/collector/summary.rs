//! Turns the records, the statistics and the findings into reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, UNIX_EPOCH},
};

use gpu_health::{Host, Stage};

use super::Collector;
use crate::{
    report::{
        ActionCounts, Fleet, FleetWorker, GpuInterval, GpuStatus, GpuSummary, ModelSummary, Step,
        Summary, Verdict, observer::Report,
    },
    settings::ModelSpec,
    types::{GpuId, ModelId, Time},
};

impl Collector {
    /// By worker and then by number, whichever order they came up in.
    fn gpus_in_order(&self) -> impl Iterator<Item = (usize, u32, GpuId)> {
        let workers = self.workers.iter().enumerate();
        workers
            .flat_map(|(index, gpus)| gpus.iter().map(move |(&number, &gpu)| (index, number, gpu)))
    }

    pub(super) fn fleet(&self) -> Fleet {
        let worker = |(gpus, host): (&BTreeMap<u32, GpuId>, &Host)| FleetWorker {
            worker: host.worker.clone(),
            gpus: gpus.keys().copied().collect(),
        };
        Fleet {
            workers: self
                .workers
                .iter()
                .zip(&self.detectors.records.fleet.hosts)
                .map(worker)
                .collect(),
            models: self.settings.models.iter().map(|model| model.path.clone()).collect(),
            copies: self.settings.entries_of_copies(),
        }
    }

    pub(super) fn close_interval(&mut self, now: Time) {
        let length_ns = now.0.saturating_sub(std::mem::replace(&mut self.interval_from, now).0);
        self.hold_to_lengths();
        if self.wanted.intervals && length_ns > 0 {
            let mut interval = self.recorder.interval(now.0 - self.measured_from.0, length_ns);
            let row = |(worker_index, number, gpu): (usize, u32, GpuId)| {
                let [load, infer] = self.recorder.gpu_interval(gpu, length_ns);
                GpuInterval {
                    worker: self.detectors.records.worker(worker_index as u32).into(),
                    worker_index,
                    gpu: number,
                    load,
                    infer,
                }
            };
            interval.evict.e2e_ns.take_if(|_| !self.times_evicts);
            interval.gpus = self.gpus_in_order().map(row).collect();
            *interval.tallies = self.recorder.take_tallies();
            self.tokens.iter_mut().for_each(|tokens| tokens.close_interval(&mut interval));
            interval.findings = self.detectors.new_findings(now);
            self.reports.push(Report::Interval(Box::new(interval)));
        }
        self.recorder.begin_interval();
    }

    fn hold_to_lengths(&mut self) {
        let Some(tokens) = &self.tokens else { return };
        let keeps = Vec::from_iter(tokens.keep_lengths());
        let copies = (0..).map(ModelId).zip(self.settings.entries_of_copies());
        self.recorder.hold_to_lengths(copies.filter(|it| keeps[it.1 as usize]).map(|it| it.0));
    }

    /// The run so far; its verdict is `Incomplete` until the run is over.
    pub fn summary(&mut self, is_over: bool) -> Summary {
        self.summary_at(self.now.min(self.measured_until), is_over)
    }

    pub(super) fn summary_at(&mut self, now: Time, is_over: bool) -> Summary {
        self.hold_to_lengths();
        let measured_ns = now.0.saturating_sub(self.measured_from.0);
        let [load, infer, mut evict] = self.recorder.fleet_totals(measured_ns);
        evict.e2e_ns.take_if(|_| !self.times_evicts);
        let tokens = self.tokens.as_deref();
        let gpu = |(worker, number, gpu): (usize, u32, GpuId)| {
            let [load, infer] = self.recorder.gpu_totals(gpu, measured_ns);
            let (tokens, pressure) = tokens.map(|all| all.of_server(gpu, measured_ns)).unzip();
            GpuSummary {
                worker: self.detectors.records.worker(worker as u32).into(),
                gpu: number,
                status: GpuStatus::Pass,
                not_tested: Vec::new(),
                rates: Default::default(),
                peak_temperature_c: None,
                peak_power_w: None,
                readings: Vec::new(),
                tested_at: None,
                facts: BTreeMap::clone(&self.facts[gpu.index()]),
                outputs_checked: None,
                load,
                infer,
                tokens,
                pressure: pressure.flatten(),
            }
        };
        let model = |(entry, spec): (usize, &ModelSpec)| {
            let [load, infer] = self.recorder.model_totals(entry, measured_ns);
            let tokens = tokens.map(|all| all.of_model(entry, measured_ns));
            ModelSummary { name: spec.path.clone(), load, infer, tokens }
        };
        let started = UNIX_EPOCH + Duration::from_nanos(self.epoch_ns);
        let mut summary = Summary {
            verdict: Verdict::Incomplete,
            started_at: Some(humantime::format_rfc3339_seconds(started).to_string()),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            measured_ns,
            steps: Vec::from_iter(self.settings.steps.iter().map(|step| Step {
                from_ns: self.measured_from.0.saturating_add(step.from_ns),
                ..step.clone()
            })),
            actions: self.counts(),
            load,
            infer,
            evict,
            breakdown: self.recorder.breakdown(),
            requests: self.recorder.requests(measured_ns),
            tokens: tokens.map(|all| all.of_fleet(measured_ns)),
            memory: Vec::new(),
            findings: Vec::new(),
            checks: Default::default(),
            coverage: Default::default(),
            figures: BTreeMap::new(),
            notes: self.notes.0.clone(),
            controller: None,
            models: self.settings.models.iter().enumerate().map(model).collect(),
            gpus: self.gpus_in_order().map(gpu).collect(),
            for_merge: Default::default(),
        };
        self.add_figures(&mut summary);
        summary.notes.extend(self.recorder.caveat());
        summary.notes.extend(tokens.into_iter().flat_map(|all| all.caveats()));
        let stage = if is_over { Stage::End } else { Stage::Checkpoint };
        let is_stored = is_over && (self.wanted.intervals || self.retest.is_some());
        let to_store = is_stored.then(|| (self.recorder.export(tokens), self.epoch_ns));
        self.detectors.conclude(&mut summary, stage, now, to_store);
        match self.retest.as_ref().filter(|_| is_over) {
            Some(retest) => retest.whole_fleet(summary),
            None => summary,
        }
    }

    fn counts(&self) -> ActionCounts {
        let mut all = ActionCounts::default();
        for counts in self.sources.iter().map(|source| &source.totals.counts) {
            all.sent += counts.sent;
            all.succeeded += counts.succeeded;
            all.failed += counts.failed;
            all.timed_out += counts.timed_out;
            all.lost += counts.lost;
            all.late += counts.late;
            all.shed += counts.shed;
        }
        all
    }

    /// Only the policy knows whether unlike values should be summed or averaged, so neither is done.
    fn add_figures(&self, summary: &mut Summary) {
        let mut disputed = BTreeSet::new();
        for (name, &value) in self.sources.iter().flat_map(|source| &source.totals.figures) {
            if *summary.figures.entry(name.clone()).or_insert(value) != value {
                disputed.insert(name);
            }
        }
        for name in disputed {
            summary.figures.remove(name);
            summary
                .notes
                .push(format!("the figure {name} is left out, since threads differ on it"));
        }
    }
}
