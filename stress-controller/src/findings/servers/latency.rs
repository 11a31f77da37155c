//! One model's `drift` and `interference` on one server.
//!
//! These times pass through a general-purpose host, whose scheduler adds milliseconds at random.
//! So they are judged by percentiles and not means, and with an allowance beyond the threshold.

use super::trace::{Trace, median, parts, scatter};
use crate::{
    findings::{Kind, Names, Place, Thresholds, series::Excess, timings::Timings},
    print::{Nanos, printable},
    stats::Sketch,
};

const MS: f64 = 1e6;
/// A trend is this many parts of the run, each higher than the last by this share of the whole rise.
const TREND_PARTS: usize = 5;
const LEAST_STEP: f64 = 0.05;
/// The rise is at least this many times the scatter from one point to the next.
const LEAST_SIGNIFICANCE: f64 = 4.0;
/// A rise must be this much, or else as long as the fastest Infers take end to end.
const ALLOWANCE_NS: f64 = 2.0 * MS;
const LEAST_PER_POINT: u64 = 2;
const MAX_MEANS_PER_POINT: usize = 1024;
/// On each side of the comparison.
const LEAST_INFERS: u64 = 20;
const LEAST_MEANS: u64 = 4;
/// A mean of device time belongs to a side if this many times more of its Infers do than do not.
const PURITY: u64 = 4;

#[derive(Default)]
struct Times {
    count: u64,
    sketch: Sketch,
}

impl Times {
    fn add(&mut self, ns: u64) {
        self.count += 1;
        self.sketch.record(ns);
    }

    fn at(&self, quantile: f64) -> f64 {
        self.sketch.quantile(quantile) as f64
    }
}

/// A model's times, cut into points in one way.
#[derive(Default)]
struct Course {
    e2e: Times,
    device_means: Vec<f64>,
    /// Each point's least, which queues and noise hardly move, and its median.
    fastest: Trace,
    typical: Trace,
    device: Trace,
}

impl Course {
    fn end_point(&mut self) {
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
    fn drift(&self, threshold: f64) -> Option<(Excess, &'static str)> {
        // What slows a model slows its fastest Infers too, and noise does not.
        let fastest = steady_rise(&self.fastest)?;
        let allowance_ns = ALLOWANCE_NS.min(fastest.reference_ns);
        let (rise, figure) = if self.device.points.len() >= TREND_PARTS {
            (rise(&self.device), "device")
        } else {
            (rise(&self.typical), "median end-to-end")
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

fn steady_rise(trace: &Trace) -> Option<Excess> {
    let medians = parts::<TREND_PARTS>(&trace.points).map(median);
    let [first, .., last] = medians;
    let steps: Vec<_> = trace.points.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let is_steady = medians.windows(2).all(|pair| pair[1] - pair[0] >= LEAST_STEP * (last - first));
    (is_steady && last - first > LEAST_SIGNIFICANCE * scatter(&steps))
        .then_some(Excess { ns: last, reference_ns: first })
}

#[derive(Default)]
pub(crate) struct Latency {
    by_stay: Course,
    by_window: Course,
    /// End to end: alone, and beside a load.
    sides: [Times; 2],
    /// The same for means of device time, and the Infers since the last of those.
    device_sides: [Times; 2],
    uncounted: [u64; 2],
    has_device: bool,
}

impl Latency {
    pub fn infer(&mut self, e2e_ns: u64, beside_load: bool) {
        self.by_stay.e2e.add(e2e_ns);
        self.by_window.e2e.add(e2e_ns);
        self.sides[usize::from(beside_load)].add(e2e_ns);
        self.uncounted[usize::from(beside_load)] += 1;
    }

    pub fn device_mean(&mut self, ns: f64) {
        self.has_device = true;
        let infers = std::mem::take(&mut self.uncounted);
        if let Some(side) = (0..2).find(|&side| infers[side] > PURITY * infers[1 - side]) {
            self.device_sides[side].add(ns as u64);
        }
        for course in [&mut self.by_stay, &mut self.by_window] {
            if course.device_means.len() < MAX_MEANS_PER_POINT {
                course.device_means.push(ns);
            }
        }
    }

    pub fn end_stay(&mut self) {
        self.by_stay.end_point();
    }

    pub(super) fn close_window(&mut self) {
        self.by_window.end_point();
    }

    fn can_compare(&self) -> bool {
        self.sides.iter().all(|side| side.count >= LEAST_INFERS)
    }

    /// A few slow Infers move a mean, so the fastest must have slowed down too.
    fn device_interference(&self, threshold: f64) -> Option<Excess> {
        let [alone, beside] = &self.device_sides;
        let excess = Excess { ns: beside.at(0.5), reference_ns: alone.at(0.5) };
        let [fastest_alone, fastest_beside] = self.sides.each_ref().map(|side| side.at(0.1));
        // Scaled by the whole request: the scheduler alone can triple a tiny model's device time.
        let allowance_ns = ALLOWANCE_NS.min(fastest_alone);
        (excess.ns > alone.at(0.9) * (1.0 + threshold) + allowance_ns
            && fastest_beside - fastest_alone > (excess.ns - excess.reference_ns) / 2.0)
            .then_some(excess)
    }

    /// Where device time decides, waits outside the model are still worth knowing of.
    pub(super) fn note_of_waits(&self, model: &str, thresholds: &Thresholds) -> Option<String> {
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
    fn interference(&self, threshold: f64) -> Option<(Excess, &'static str)> {
        let [alone, beside] = &self.sides;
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

    pub(super) fn conclude(
        &self,
        place: Place,
        entry: u32,
        thresholds: &Thresholds,
        names: &Names<'_>,
        found: &mut Timings,
    ) {
        let finding = |kind, excess: Excess, figure: &str, between: &str, after: &str| {
            let message = format!(
                "its Infers' {figure} time was {} {between} {}{after} (+{:.0}%)",
                Nanos(excess.ns),
                Nanos(excess.reference_ns),
                100.0 * (excess.ratio() - 1.0)
            );
            names
                .finding(kind, Some(place), message)
                .model(&names.settings.models[entry as usize].path)
                .text("action", "infer")
                .text("figure", figure)
                .count("measured_ns", excess.ns as i64)
                .count("reference_ns", excess.reference_ns as i64)
                .number("ratio", excess.ratio())
        };
        let courses = [(&self.by_stay, " as it was reloaded"), (&self.by_window, "")];
        if let Some((course, how)) = courses.iter().find(|(course, _)| course.is_long_enough()) {
            found.tested.push(Kind::Drift);
            if let Some((excess, figure)) = course.drift(thresholds.drift) {
                let mut drift =
                    finding(Kind::Drift, excess, figure, "after rising steadily from", how);
                drift.remedy = "Run that model alone, with churn and without, to see whether reloads or Infers slow it.".into();
                found.findings.push(drift);
            }
        }
        let has_means = self.device_sides.iter().all(|side| side.count >= LEAST_MEANS);
        if self.can_compare() && (has_means || !self.has_device) {
            found.tested.push(Kind::Interference);
            let worse = if self.has_device {
                self.device_interference(thresholds.interference)
                    .map(|excess| (excess, "device".into()))
            } else {
                let worse = self.interference(thresholds.interference);
                worse.map(|(excess, name)| (excess, format!("{name} end-to-end")))
            };
            if let Some((excess, figure)) = worse {
                let mut interference = finding(
                    Kind::Interference,
                    excess,
                    &figure,
                    "beside a load, against",
                    " alone",
                );
                interference.remedy = "Check whether loads take the server's cores or block its event loop, or allow for it.".into();
                found.findings.push(interference);
            }
        }
    }
}

#[cfg(test)]
mod tests;
