//! `drift` in one model on one server. It looks at the run as a whole and only once, since noise
//! would fool one look of many.

use gpu_health::{Conclusion, Kind, Stage, WorkerKind, evidence::Excess};

use super::{
    times::{ByModel, LEAST_PER_POINT, Times, speed_ns},
    trace::{Trace, median, parts, scatter},
};
use crate::detectors::{
    checker::{Checker, Event, Served},
    records::{GpuRecord, Records},
};

/// A trend is this many parts of the run, each higher than the last by this share of the whole rise.
const TREND_PARTS: usize = 5;
const LEAST_STEP: f64 = 0.05;
/// The rise is at least this many times the scatter from one point to the next.
const LEAST_SIGNIFICANCE: f64 = 4.0;
const MAX_MEANS_PER_POINT: usize = 1024;

/// A model's times, cut into points in one way.
#[derive(Default)]
pub(super) struct Points {
    pub e2e: Times,
    device_means: Vec<f64>,
    /// Each point's least, which queues and noise hardly move, and its median.
    fastest: Trace,
    typical: Trace,
    device: Trace,
}

impl Points {
    pub fn end_point(&mut self) {
        if self.e2e.count >= LEAST_PER_POINT {
            let e2e = std::mem::take(&mut self.e2e);
            self.fastest.push(e2e.at(0.0));
            self.typical.push(e2e.at(0.5));
            if !self.device_means.is_empty() {
                self.device.push(median(&std::mem::take(&mut self.device_means)));
            }
        }
    }

    fn is_long_enough(&self) -> bool {
        self.typical.points.len() >= TREND_PARTS
    }

    /// The rise, and of which figure.
    pub fn drift(&self, threshold: f64, kind: WorkerKind) -> Option<(Excess, &'static str)> {
        // What slows a model slows its fastest Infers too, and noise does not.
        let fastest = steady_rise(&self.fastest)?;
        let (figure, allowance_ns) = kind.speed_figure();
        // A rise must be that much, or else as long as the fastest Infers take.
        let allowance_ns = allowance_ns.min(fastest.reference_ns);
        let (rise, figure) = if self.device.points.len() >= TREND_PARTS {
            (rise(&self.device), "device")
        } else {
            (rise(&self.typical), figure)
        };
        let is_drift = rise.ratio() > 1.0 + threshold
            && rise.ns - rise.reference_ns > allowance_ns
            && fastest.ns - fastest.reference_ns > allowance_ns;
        is_drift.then_some((rise, figure))
    }
}

/// From the first part of the run to the last.
fn rise(trace: &Trace) -> Excess {
    let [first, .., last] = parts::<TREND_PARTS>(&trace.points);
    Excess { ns: median(last), reference_ns: median(first) }
}

/// The host may have held up every Infer of one point, so that the next is hardly higher.
fn steady_rise(Trace { points, .. }: &Trace) -> Option<Excess> {
    rise_in_every_part(points).or_else(|| {
        let least_step = LEAST_STEP * (points.last()? - points.first()?);
        let mut flat =
            (1..points.len()).filter(|&next| points[next] - points[next - 1] < least_step);
        let next = flat.next().filter(|_| flat.next().is_none() && points.len() > TREND_PARTS)?;
        rise_in_every_part(&[&points[..next - 1], &points[next..]].concat())
    })
}

fn rise_in_every_part(points: &[f64]) -> Option<Excess> {
    let medians = parts::<TREND_PARTS>(points).map(median);
    let [first, .., last] = medians;
    let steps: Vec<_> = points.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let is_steady = medians.windows(2).all(|pair| pair[1] - pair[0] >= LEAST_STEP * (last - first));
    (is_steady && last - first > LEAST_SIGNIFICANCE * scatter(&steps))
        .then_some(Excess { ns: last, reference_ns: first })
}

#[derive(Default)]
struct History {
    by_stay: Points,
    by_window: Points,
}

#[derive(Default)]
pub(super) struct ServerDrift(ByModel<History>);

impl Checker for ServerDrift {
    fn kind(&self) -> Kind {
        Kind::Drift
    }

    fn on_event(&mut self, event: &Event<'_>, _: &mut Records) {
        match *event {
            Event::Served(served @ Served { sample, .. }) if served.is_measured_infer() => {
                let History { by_stay, by_window } = self.0.of(sample.gpu, sample.entry);
                if let Some(ns) = speed_ns(served) {
                    by_stay.e2e.add(ns);
                    by_window.e2e.add(ns);
                }
            }
            Event::DeviceMean { gpu, entry, ns } => {
                let History { by_stay, by_window } = self.0.of(gpu, entry);
                for means in [&mut by_stay.device_means, &mut by_window.device_means] {
                    means.extend((means.len() < MAX_MEANS_PER_POINT).then_some(ns));
                }
            }
            Event::Unloaded(unload) => self.0.of(unload.gpu, unload.entry).by_stay.end_point(),
            _ => {}
        }
    }

    fn window_closed(&mut self, _: &mut Records) {
        self.0.0.values_mut().for_each(|history| history.by_window.end_point());
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.stage == Stage::Interval {
            return Conclusion::NotApplicable;
        }
        let judged = self.0.on(gpu).filter_map(|(entry, history)| {
            let cuts = [
                (&history.by_stay, "after rising steadily from {} as it was reloaded"),
                (&history.by_window, "after rising steadily from {}"),
            ];
            Some((entry, cuts.into_iter().find(|(points, _)| points.is_long_enough())?))
        });
        let findings = judged.clone().filter_map(|(entry, (points, against))| {
            let (rise, figure) = points.drift(run.settings.thresholds.drift, run.standard.workers)?;
            Some(rise.of_server(run.standard.model(entry), figure, against).remedy(
                "Run that model alone, with churn and without, to see whether reloads or Infers slow it.",
            ))
        });
        let findings = Vec::from_iter(findings);
        let is_each_judged = judged.count() == self.0.on(gpu).count();
        let why_not = "it takes 5 reloads of each model, or 2.5 s of its Infers: raise --cycles or --duration";
        Conclusion::of(findings, is_each_judged, why_not)
    }
}
