//! Throughput and latency over time, and the latency tail.

use maud::{Markup, html};
use stress_controller::report::{Distribution, Requests, Tokens};

use super::page::figure;
use crate::{
    chart::{Axis, Series, line_chart},
    stored::timeline::{Period, Timeline, mean},
};

/// Times that span more than this factor get a log axis.
const WIDEST_LINEAR: f64 = 20.0;

pub fn latency_axis(values_ms: impl Iterator<Item = f64>) -> Axis {
    let (low, high) = values_ms
        .filter(|&value| value > 0.0)
        .fold((f64::MAX, 0.0f64), |(low, high), value| (low.min(value), high.max(value)));
    if high / low > WIDEST_LINEAR { Axis::new("ms (log scale)").log() } else { Axis::new("ms") }
}

/// A name, and how to read its nanoseconds.
type Line<'a> = (&'a str, &'a dyn Fn(&Period) -> Option<f64>);

struct OverTime<'a> {
    points: &'a [Period],
    axis: Axis,
    unit_ns: f64,
}

impl OverTime<'_> {
    fn series(&self, name: &str, figure: impl Fn(&Period) -> Option<f64>) -> Series {
        let point = |at: &Period| (at.end_ns as f64 / self.unit_ns, figure(at).unwrap_or(f64::NAN));
        Series::new(name, self.points.iter().map(point))
    }

    fn chart(&self, title: &str, y: Axis, series: &[Series]) -> Markup {
        figure(line_chart(title, &self.axis, &y, series))
    }

    /// Nothing, if the figure is never known.
    fn single(&self, title: &str, unit: &str, figure: fn(&Period) -> Option<f64>) -> Markup {
        html! {
            @if self.points.iter().any(|at| figure(at).is_some()) {
                (self.chart(title, Axis::new(unit), &[self.series(title, figure)]))
            }
        }
    }

    fn throughput(&self, whole: &Period) -> Markup {
        let errors = |at: &Period| at.load.errors as f64 + at.infer.errors as f64;
        let has_errors = errors(whole) > 0.0;
        let series = [
            self.series("Infers", |at| at.infer.per_second),
            self.series("loads", |at| at.load.per_second),
            self.series("errors", |at| has_errors.then(|| errors(at) * 1e9 / at.length_ns as f64)),
        ];
        self.chart("Throughput", Axis::new("a second"), &series)
    }

    fn request_rates(&self) -> Markup {
        let rate = |name, pick: fn(&Requests) -> Option<f64>| {
            self.series(name, |at| pick(at.requests.as_ref()?))
        };
        let series = [
            rate("offered", |requests| requests.offered_per_second),
            rate("achieved", |requests| requests.achieved_per_second),
            rate("goodput", |requests| requests.goodput_per_second),
        ];
        self.chart("Requests", Axis::new("a second"), &series)
    }

    fn latency(
        &self,
        title: &str,
        times: fn(&Period) -> Option<&Distribution>,
        beside: Line,
    ) -> Markup {
        let lines: [Line; 4] = [
            ("mean", &|at| Some(times(at)?.mean)),
            ("p99", &|at| Some(times(at)?.p99? as f64)),
            ("max", &|at| Some(times(at)?.max as f64)),
            beside,
        ];
        let values = lines.iter().flat_map(|(_, ns)| self.points.iter().filter_map(ns));
        let axis = latency_axis(values.map(|ns| ns / 1e6));
        let [mean, p99, max, beside] =
            lines.map(|(name, ns)| self.series(name, |at| Some(ns(at)? / 1e6)));
        self.chart(title, axis, &[mean, p99, max, beside.dashed()])
    }

    /// With an upright line wherever a load ended.
    fn token_times(&self, title: &str, times: fn(&Period) -> Option<&Distribution>) -> Markup {
        let lines: [Line; 3] = [
            ("p50", &|at| Some(times(at)?.p50? as f64)),
            ("p99", &|at| Some(times(at)?.p99? as f64)),
            ("max", &|at| Some(times(at)?.max as f64)),
        ];
        let values = lines.iter().flat_map(|(_, ns)| self.points.iter().filter_map(ns));
        let values = Vec::from_iter(values.filter(|&ns| ns > 0.0).map(|ns| ns / 1e6));
        let (low, high) = values
            .iter()
            .fold((f64::NAN, f64::NAN), |(low, high), &ms| (ms.min(low), ms.max(high)));
        let marks = self.points.iter().filter(|at| at.load.count > 0).flat_map(|at| {
            let x = at.end_ns as f64 / self.unit_ns;
            [(x, low), (x, high), (x, f64::NAN)]
        });
        let [p50, p99, max] = lines.map(|(name, ns)| self.series(name, |at| Some(ns(at)? / 1e6)));
        let series = [p50, p99, max, Series::new("a load ended", marks).dashed()];
        self.chart(title, latency_axis(values.into_iter()), &series)
    }
}

pub(super) fn over_time(timeline: &Timeline, slo_ns: Option<f64>) -> Markup {
    let whole = &timeline.whole;
    let (unit, unit_ns) = [("hours", 3600e9), ("minutes", 60e9)]
        .into_iter()
        .find(|&(_, unit_ns)| whole.end_ns as f64 > 5.0 * unit_ns)
        .unwrap_or(("seconds", 1e9));
    let charts = OverTime { points: &timeline.points, axis: Axis::new(unit), unit_ns };
    let joined = timeline.intervals_per_point();
    html! {
        @if charts.points.is_empty() {
            p { "No interval was recorded." }
        } @else {
            div.pair {
                @if whole.tokens.as_ref().is_some_and(Tokens::is_streamed) {
                    (charts.token_times("Time to first token", |at| at.tokens.as_ref()?.ttft_ns.as_ref()))
                    (charts.token_times("Time per output token", |at| at.tokens.as_ref()?.tpot_ns.as_ref()))
                    (charts.single("Output tokens", "a second", |at| at.tokens.as_ref()?.output_per_second))
                    (charts.token_times("Gaps between tokens", |at| at.tokens.as_ref()?.itl_ns.as_ref()))
                }
                (charts.single("Longest queue", "requests", |at| at.pressure.as_ref()?.queue_max))
                (charts.single("Fullest KV cache", "%", |at| Some(100.0 * at.pressure.as_ref()?.kv_cache_max?)))
                @if whole.requests.is_some() {
                    (charts.request_rates())
                    (charts.latency("Request latency", |at| at.requests.as_ref()?.latency_ns.as_ref(), ("SLO", &|_| slo_ns)))
                }
                (charts.throughput(whole))
                @if whole.infer.count > 0 {
                    (charts.latency("Infer, end to end", |at| at.infer.e2e_ns.as_ref(), ("mean device time", &|at| mean(&at.infer.exec_ns))))
                } @else {
                    (charts.latency("Load, end to end", |at| at.load.e2e_ns.as_ref(), ("mean device time", &|at| mean(&at.load.exec_ns))))
                }
            }
            @if joined > 1 {
                p.aside { "Each point covers " (joined) " intervals. Its p99 and max are the highest among them, so no spike is averaged away." }
            }
        }
    }
}

pub(super) const TAIL: [&str; 7] = ["min", "p50", "p90", "p95", "p99", "p99.9", "max"];

pub(super) fn tail_ns(times: &Distribution) -> [Option<f64>; 7] {
    [Some(times.min), times.p50, times.p90, times.p95, times.p99, times.p999, Some(times.max)]
        .map(|ns| ns.map(|ns| ns as f64))
}

pub(super) fn distributions(run: &Period) -> Vec<(&'static str, &Distribution)> {
    let tokens = run.tokens.as_ref();
    let all = [
        (
            "request latency",
            run.requests.as_ref().and_then(|requests| requests.latency_ns.as_ref()),
        ),
        ("TTFT", tokens.and_then(|tokens| tokens.ttft_ns.as_ref())),
        ("TPOT", tokens.and_then(|tokens| tokens.tpot_ns.as_ref())),
        ("ITL", tokens.and_then(|tokens| tokens.itl_ns.as_ref())),
        ("Infer e2e", run.infer.e2e_ns.as_ref()),
        ("Infer device", run.infer.exec_ns.as_ref()),
        ("load e2e", run.load.e2e_ns.as_ref()),
        ("load device", run.load.exec_ns.as_ref()),
    ];
    all.into_iter().filter_map(|(name, times)| Some((name, times?))).collect()
}

pub(super) fn tail(run: &Period, slo_ns: Option<f64>) -> Markup {
    let points = |times| {
        let places = (0..).map(f64::from).zip(tail_ns(times));
        places.filter_map(|(place, ns)| Some((place, ns? / 1e6)))
    };
    let distributions = distributions(run);
    let slo = slo_ns.into_iter().flat_map(|ns| [(0.0, ns / 1e6), (6.0, ns / 1e6)]);
    let all = distributions.iter().flat_map(|&(_, times)| points(times)).chain(slo.clone());
    let y = latency_axis(all.map(|point| point.1));
    let mut series: Vec<_> =
        distributions.iter().map(|&(name, times)| Series::new(name, points(times))).collect();
    series.push(Series::new("SLO", slo).dashed());
    let x = Axis::new("percentile").ticks((0..).map(f64::from).zip(TAIL.map(String::from)));
    figure(line_chart("Latency by percentile", &x, &y, &series))
}
