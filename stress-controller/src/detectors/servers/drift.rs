//! `drift` in one model on one server. It looks at the run as a whole and only once, since noise
//! would fool one look of many.

use gpu_health::{Conclusion, Kind, Stage, WorkerKind, evidence::Excess};

use super::{
    times::{ByModel, LEAST_PER_POINT, Times, speed_ns},
    trace::{Trace, median, parts, scatter},
};
use crate::{
    detectors::{
        checker::{Checker, Event, Served},
        records::{GpuRecord, Records},
    },
    types::nanos,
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

impl History {
    fn add(&mut self, ns: u64) {
        self.by_stay.e2e.add(ns);
        self.by_window.e2e.add(ns);
    }

    /// The first way of cutting it that gives enough points, and how to word a rise in those.
    fn long_enough(&self) -> Option<(&Points, &'static str)> {
        let cuts = [
            (&self.by_stay, "after rising steadily from {} as it was reloaded"),
            (&self.by_window, "after rising steadily from {}"),
        ];
        cuts.into_iter().find(|(points, _)| points.is_long_enough())
    }
}

#[derive(Default)]
struct Histories {
    speed: History,
    /// A stream's, whose speed tells nothing of the time before its first token.
    first_token: History,
}

impl Histories {
    fn both(&mut self) -> [&mut History; 2] {
        [&mut self.speed, &mut self.first_token]
    }
}

#[derive(Default)]
pub(super) struct ServerDrift(ByModel<Histories>);

impl Checker for ServerDrift {
    fn kind(&self) -> Kind {
        Kind::Drift
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        match *event {
            // A conversation's later turns are longer, and so rightly slower.
            Event::Served(Served { tokens: Some(answer), .. }) if answer.turn > Some(1) => {}
            Event::Served(served @ Served { sample, .. }) if served.is_measured_infer() => {
                let Histories { speed, first_token } = self.0.of(sample.gpu, sample.entry);
                speed_ns(served).into_iter().for_each(|ns| speed.add(ns));
                if let Some(answer) = &served.tokens
                    && let Some(stream) = &answer.stream
                    && stream.first - stream.to_first >= run.measured_from
                {
                    first_token.add(nanos(stream.to_first));
                }
            }
            Event::DeviceMean { gpu, entry, ns } => {
                let History { by_stay, by_window } = &mut self.0.of(gpu, entry).speed;
                for means in [&mut by_stay.device_means, &mut by_window.device_means] {
                    means.extend((means.len() < MAX_MEANS_PER_POINT).then_some(ns));
                }
            }
            Event::Unloaded(unload) => {
                for history in self.0.of(unload.gpu, unload.entry).both() {
                    history.by_stay.end_point();
                }
            }
            _ => {}
        }
    }

    fn window_closed(&mut self, _: &mut Records) {
        self.0
            .0
            .values_mut()
            .flat_map(Histories::both)
            .for_each(|history| history.by_window.end_point());
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.stage == Stage::Interval {
            return Conclusion::NotApplicable;
        }
        let (threshold, mut findings) = (run.settings.thresholds.drift, Vec::new());
        let mut is_each_judged = true;
        for (entry, Histories { speed, first_token }) in self.0.on(gpu) {
            let (speed, first_token) = (speed.long_enough(), first_token.long_enough());
            let model = run.standard.model(entry);
            // Where tokens come together, the first one's time is that of all.
            is_each_judged &= speed.or(first_token).is_some();
            let in_speed = speed.and_then(|(points, against)| {
                let (rise, figure) = points.drift(threshold, run.standard.workers)?;
                Some(rise.of_server(model, figure, against).remedy(
                    "Run that model alone, with churn and without, to see whether reloads or Infers slow it.",
                ))
            });
            findings.extend(in_speed.or_else(|| {
                let (points, against) = first_token?;
                // It passes through the host as a whole Infer does, and gets the same allowance.
                let (rise, _) = points.drift(threshold, WorkerKind::InferenceServer)?;
                Some(rise.of_server(model, "median first-token", against).remedy(
                    "Run it again with less load, to see whether a growing queue or the server itself slows it.",
                ))
            }));
        }
        let why_not = "too few Infers ended: it takes 10 of each model, spread over five half-seconds or five reloads; raise --duration or --cycles";
        Conclusion::of(findings, is_each_judged, why_not)
    }
}
