//! `interference` in one model on one server, over the run as a whole.

use gpu_health::{Conclusion, Finding, Kind, Stage, WorkerKind, evidence::Excess};

use super::times::{ByModel, LEAST_INFERS, MS, Times};
use crate::{
    detectors::{
        checker::{Checker, Event, Served},
        records::{GpuRecord, Records, series::Sides},
    },
    report::Summary,
    settings::Thresholds,
    types::{Nanos, printable},
};

/// On each side of the comparison.
const LEAST_MEANS: u64 = 4;
/// A mean of device time belongs to a side if this many times more of its Infers do than do not.
const PURITY: u64 = 4;

#[derive(Default)]
pub(super) struct Latency {
    e2e: Sides<Times>,
    /// Means of device time, and the Infers since the last of those.
    device: Sides<Times>,
    uncounted: Sides<u64>,
    has_device: bool,
}

impl Latency {
    pub fn infer(&mut self, e2e_ns: u64, beside_load: bool) {
        self.e2e.side(beside_load).add(e2e_ns);
        *self.uncounted.side(beside_load) += 1;
    }

    pub fn device_mean(&mut self, ns: f64) {
        self.has_device = true;
        let Sides { alone, beside } = std::mem::take(&mut self.uncounted);
        if alone.max(beside) > PURITY * alone.min(beside) {
            self.device.side(beside > alone).add(ns as u64);
        }
    }

    fn can_compare(&self) -> bool {
        self.e2e.alone.count.min(self.e2e.beside.count) >= LEAST_INFERS
    }

    fn is_tested(&self) -> bool {
        let has_means = self.device.alone.count.min(self.device.beside.count) >= LEAST_MEANS;
        self.can_compare() && (has_means || !self.has_device)
    }

    /// A few slow Infers move a mean, so the fastest must have slowed down too.
    pub fn device_interference(&self, threshold: f64) -> Option<Excess> {
        let Sides { alone, beside } = &self.device;
        let excess = Excess { ns: beside.at(0.5), reference_ns: alone.at(0.5) };
        let [fastest_alone, fastest_beside] = [self.e2e.alone.at(0.1), self.e2e.beside.at(0.1)];
        // Scaled by the whole request: the scheduler alone can triple a tiny model's device time.
        let allowance_ns = WorkerKind::InferenceServer.speed_figure().1.min(fastest_alone);
        (excess.ns > alone.at(0.9) * (1.0 + threshold) + allowance_ns
            && fastest_beside - fastest_alone > (excess.ns - excess.reference_ns) / 2.0)
            .then_some(excess)
    }

    /// Where device time decides, waits outside the model are still worth knowing of.
    pub fn note_of_waits(&self, model: &str, thresholds: &Thresholds) -> Option<String> {
        let is_relevant = self.has_device && self.can_compare();
        let (excess, figure) =
            self.interference(thresholds.interference).filter(|_| is_relevant)?;
        Some(format!(
            "Infers waited while models loaded: the {figure} end-to-end time of {:?} was {} beside a load and {} alone. Interference is judged on device time; --require can limit these waits",
            printable(model, 60),
            Nanos(excess.ns),
            Nanos(excess.reference_ns)
        ))
    }

    /// A figure beside a load must pass a higher one alone. A load that stops the server holds up
    /// only the few Infers that are outstanding, which no percentile need show.
    pub fn interference(&self, threshold: f64) -> Option<(Excess, &'static str)> {
        let Sides { alone, beside } = &self.e2e;
        let third_worst = 1.0 - 2.5 / beside.count as f64;
        [
            ("median", 0.5, 0.9, 5.0 * MS),
            ("p99", third_worst.min(0.99), 0.999, 50.0 * MS),
            ("third worst", third_worst, 1.0, 250.0 * MS),
        ]
        .into_iter()
        .find(|&(_, quantile, higher, allowance_ns)| {
            beside.at(quantile) > alone.at(higher) * (1.0 + threshold) + allowance_ns
        })
        .map(|(name, quantile, ..)| {
            (Excess { ns: beside.at(quantile), reference_ns: alone.at(quantile) }, name)
        })
    }
}

#[derive(Default)]
pub(super) struct ServerInterference(ByModel<Latency>);

impl Checker for ServerInterference {
    fn kind(&self) -> Kind {
        Kind::Interference
    }

    fn on_event(&mut self, event: &Event<'_>, _: &mut Records) {
        match *event {
            Event::Served(served @ Served { sample, tokens, .. }) if served.is_measured_infer() => {
                let latency = self.0.of(sample.gpu, sample.entry);
                match tokens.as_ref().and_then(|answer| answer.stream.as_ref()) {
                    Some(stream) => (stream.measured_gaps())
                        .for_each(|(_, gap)| latency.infer(gap.ns(), gap.is_beside_move())),
                    None => latency.infer(sample.measured.e2e_ns, sample.beside_load),
                }
            }
            Event::DeviceMean { gpu, entry, ns } => self.0.of(gpu, entry).device_mean(ns),
            _ => {}
        }
    }

    fn sum_up(&mut self, run: &mut Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let note = |gpu: &GpuRecord| {
            let note = self.0.on(gpu).find_map(|(entry, latency)| {
                latency.note_of_waits(run.standard.model(entry), &run.settings.thresholds)
            })?;
            Some(format!("on {}, {note}", run.card(gpu).worker))
        };
        summary
            .into_iter()
            .for_each(|summary| summary.notes.extend(run.gpus.iter().filter_map(note)));
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.stage == Stage::Interval || !run.capabilities.can_load {
            return Conclusion::NotApplicable;
        }
        let threshold = run.settings.thresholds.interference;
        let tested = self.0.on(gpu).filter(|(_, latency)| latency.is_tested());
        let findings = tested.clone().filter_map(|(entry, latency)| {
            let (excess, figure) = if latency.has_device {
                (latency.device_interference(threshold)?, "device".into())
            } else {
                let (excess, name) = latency.interference(threshold)?;
                let span = if run.standard.workers.streams() { "between-token" } else { "end-to-end" };
                (excess, format!("{name} {span}"))
            };
            let against = "beside a load, against {} alone";
            Some(excess.of_server(run.standard.model(entry), &figure, against).remedy(
                "Check whether loads take the server's cores or block its event loop, or allow for it.",
            ))
        });
        let why_not = "too few Infers ran both beside a load and alone: name two models, and raise --cycles or --duration";
        Conclusion::of(findings, tested.count() > 0, why_not)
    }
}
