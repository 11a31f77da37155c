//! Turns the records, the statistics and the findings into reports.

use std::time::{Duration, UNIX_EPOCH};

use super::{Engine, worker::WorkerSession};
use crate::{
    detectors::Stage,
    report::{
        Fleet, FleetWorker, GpuInterval, GpuStatus, GpuSummary, ModelSummary, Summary, Usage,
        Verdict, observer::Report,
    },
    settings::ModelSpec,
    types::GpuId,
};

impl Engine {
    /// By worker and then by number, whichever order they came up in.
    fn gpus_in_order(&self) -> impl Iterator<Item = (usize, u32, GpuId)> {
        let workers = self.workers.iter().enumerate();
        workers.flat_map(|(index, worker)| {
            worker.gpus.iter().map(move |(&number, &gpu)| (index, number, gpu))
        })
    }

    pub(super) fn fleet(&self) -> Fleet {
        let worker = |session: &WorkerSession| FleetWorker {
            worker: session.name.clone(),
            gpus: session.gpus.keys().copied().collect(),
        };
        Fleet {
            workers: self.workers.iter().map(worker).collect(),
            models: self.settings.models.iter().map(|model| model.path.clone()).collect(),
            copies: self.models.to_vec(),
        }
    }

    pub(super) fn close_interval(&mut self) {
        let length_ns =
            self.now.0 - std::mem::replace(&mut self.schedule.interval_from, self.now).0;
        let tokens = self.tokens.as_mut().map(|tokens| tokens.close_interval(length_ns));
        if self.reporter.wanted.intervals && length_ns > 0 {
            let mut interval =
                self.recorder.interval(self.now.0 - self.schedule.measured_from.0, length_ns);
            let row = |(worker_index, number, gpu): (usize, u32, GpuId)| {
                let [load, infer] = self.recorder.gpu_interval(gpu, length_ns);
                GpuInterval {
                    worker: self.workers[worker_index].name.clone(),
                    worker_index,
                    gpu: number,
                    load,
                    infer,
                }
            };
            interval.gpus = self.gpus_in_order().map(row).collect();
            *interval.tallies = self.recorder.take_tallies();
            interval.tokens = tokens;
            interval.findings = self.judge.new_findings(self.now);
            self.reporter.reports.push(Report::Interval(Box::new(interval)));
        }
        self.recorder.begin_interval();
    }

    /// The run so far; its verdict is `Incomplete` until the run is over.
    pub fn summary(&mut self, controller: Option<Usage>) -> Summary {
        let schedule = &self.schedule;
        let measured_ns =
            schedule.measured_until.min(self.now).0.saturating_sub(schedule.measured_from.0);
        let [load, infer, evict] = self.recorder.fleet_totals(measured_ns);
        let tokens = self.tokens.as_deref();
        let gpu = |(worker, number, gpu): (usize, u32, GpuId)| {
            let [load, infer] = self.recorder.gpu_totals(gpu, measured_ns);
            let outputs_checked =
                self.judge.records.verifier.as_ref().map(|verifier| verifier.checks_of(gpu));
            let (tokens, pressure) = tokens.map(|all| all.of_server(gpu, measured_ns)).unzip();
            GpuSummary {
                worker: self.workers[worker].name.clone(),
                gpu: number,
                status: GpuStatus::Pass,
                not_tested: Vec::new(),
                rates: Default::default(),
                peak_temperature_c: None,
                peak_power_w: None,
                readings: Vec::new(),
                facts: self.gpus[gpu.index()].facts.clone(),
                outputs_checked,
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
            actions: self.reporter.counts.clone(),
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
            figures: self.reporter.figures.clone(),
            notes: self.reporter.notes.clone(),
            controller,
            models: self.settings.models.iter().enumerate().map(model).collect(),
            gpus: self.gpus_in_order().map(gpu).collect(),
        };
        summary.notes.extend(self.recorder.caveat());
        summary.notes.extend(tokens.into_iter().flat_map(|all| all.caveats()));
        let gpus: Vec<_> = self.gpus_in_order().map(|(.., gpu)| gpu).collect();
        let stage = if schedule.is_over() { Stage::End } else { Stage::Checkpoint };
        self.judge.conclude(&mut summary, &gpus, stage, self.now.min(schedule.measured_until));
        Self::add_pressure_to_findings(&mut summary);
        summary
    }
}
