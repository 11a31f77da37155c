//! Turns the books, the statistics and the findings into reports.

use super::Engine;
use crate::{
    GpuId,
    findings::{Names, RunFacts, Severity},
    observer::Report,
    report::{
        Fleet, FleetWorker, GpuInterval, GpuStatus, GpuSummary, ModelSummary, Summary, Usage,
        Verdict,
    },
};

impl Engine {
    /// By worker and then by number, whichever order they came up in.
    fn gpus_in_order(&self) -> impl Iterator<Item = (usize, u32, GpuId)> {
        let workers = self.workers.iter().enumerate();
        workers.flat_map(|(index, worker)| {
            worker.gpus.iter().map(move |(&number, &gpu)| (index, number, gpu))
        })
    }

    fn names(&self) -> Names<'_> {
        Names {
            workers: self.workers.iter().map(|worker| worker.name.as_str()).collect(),
            settings: &self.settings,
        }
    }

    pub(super) fn fleet(&self) -> Fleet {
        let worker = |books: &super::books::WorkerBooks| FleetWorker {
            worker: books.name.clone(),
            gpus: books.gpus.keys().copied().collect(),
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
        if self.wanted.intervals && length_ns > 0 {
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
            if std::mem::take(&mut self.judge.has_news) {
                let findings = self.judge.live_findings(&self.names());
                interval.findings = self.judge.keep_unreported(findings);
            }
            self.reports.push(Report::Interval(Box::new(interval)));
        }
        self.recorder.begin_interval();
    }

    /// The run so far; its verdict is `Incomplete` until the run is over.
    pub fn summary(&self, controller: Option<Usage>) -> Summary {
        let schedule = &self.schedule;
        let measured_ns =
            schedule.measured_until.min(self.now).0.saturating_sub(schedule.measured_from.0);
        let [load, infer, evict] = self.recorder.fleet_totals(measured_ns);
        let gpu = |(worker, number, gpu): (usize, u32, GpuId)| {
            let [load, infer] = self.recorder.gpu_totals(gpu, measured_ns);
            let outputs_checked =
                self.judge.verifier.as_ref().map(|verifier| verifier.checks_of(gpu));
            GpuSummary {
                worker: self.workers[worker].name.clone(),
                gpu: number,
                status: if load.count + infer.count > 0 && outputs_checked != Some(0) {
                    GpuStatus::Pass
                } else {
                    GpuStatus::Untested
                },
                facts: self.gpus[gpu.index()].facts.clone(),
                outputs_checked,
                load,
                infer,
            }
        };
        let model = |(entry, spec): (usize, &crate::builder::ModelSpec)| {
            let [load, infer] = self.recorder.model_totals(entry, measured_ns);
            ModelSummary { name: spec.path.clone(), load, infer }
        };
        let mut summary = Summary {
            verdict: Verdict::Incomplete,
            measured_ns,
            actions: self.counts.clone(),
            load,
            infer,
            evict,
            breakdown: self.recorder.breakdown(),
            requests: self.recorder.requests(measured_ns),
            memory: Vec::new(),
            findings: Vec::new(),
            checks: Default::default(),
            notes: self.notes.clone(),
            controller,
            models: self.settings.models.iter().enumerate().map(model).collect(),
            gpus: self.gpus_in_order().map(gpu).collect(),
        };
        summary.notes.extend(self.recorder.caveat());
        let facts = RunFacts { is_over: self.is_over(), cut_short: self.cut_short.as_deref() };
        self.judge.conclude(&mut summary, &self.names(), facts);
        if self.is_over() {
            let has_failure =
                summary.findings.iter().any(|finding| finding.severity == Severity::Failure);
            summary.verdict = if has_failure { Verdict::Fail } else { Verdict::Pass };
        }
        summary
    }
}
