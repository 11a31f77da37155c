//! The charts of one curve or of two, and their pages.

use maud::{Markup, html};
use stress_controller::report::{Distribution, Verdict};

use super::{Curve, Point, table::word};
use crate::{
    chart::{Axis, Series, line_chart},
    report::{charts::latency_axis, page},
    stored::timeline::{mean, p50, p99},
};

/// Each with its name, which is empty for a lone one.
type Curves<'a> = [(&'a str, &'a Curve)];

fn named(curve: &str, series: &str) -> String {
    if curve.is_empty() { series.into() } else { format!("{curve}: {series}") }
}

fn throughput_axis(curves: &Curves) -> (bool, Axis) {
    let in_tokens = curves.iter().all(|(_, curve)| curve.counts_tokens());
    (
        in_tokens,
        Axis::new(if in_tokens { "output tokens a second, in all" } else { "requests a second" }),
    )
}

/// Throughput against what each user sees: tokens a second where those are known, or else latency.
pub fn main_chart(curves: &Curves) -> String {
    let (in_tokens, y) = throughput_axis(curves);
    let has_pace = |(_, curve): &(_, &Curve)| curve.points.iter().any(|it| it.tpot_ns.is_some());
    let by_pace = in_tokens && curves.iter().all(has_pace);
    let place = |it: &Point| {
        let x = if by_pace { it.output_per_second_per_user? } else { mean(&it.latency_ns)? / 1e6 };
        Some((x, it.throughput(in_tokens)?))
    };
    let line = |&(name, curve): &(&str, &Curve)| {
        let points =
            curve.points.iter().filter_map(|it| Some((place(it)?, it.concurrency.to_string())));
        Series::labelled(named(name, "by concurrency"), points)
    };
    let mut series = Vec::from_iter(curves.iter().map(line));
    for &(name, curve) in curves {
        let marks = match (curve.knee, curve.best) {
            (knee, best) if knee == best => vec![("the knee, and the best within the SLO", knee)],
            (knee, best) => vec![("the knee", knee), ("the best within the SLO", best)],
        };
        for (mark, at) in marks {
            series.push(Series::new(named(name, mark), curve.point(at).and_then(place)).dots());
        }
    }
    let (title, x) = match by_pace {
        true => ("Throughput against each user's speed", "output tokens a second for each user"),
        false => ("Throughput against latency", "mean latency, ms"),
    };
    line_chart(title, &Axis::new(x), &y, &series)
}

fn concurrency_axis(curves: &Curves) -> Axis {
    let mut counts =
        Vec::from_iter(curves.iter().flat_map(|it| &it.1.points).map(|it| it.concurrency));
    counts.sort_unstable();
    // Names that are closer than this would overlap.
    counts.dedup_by(|next, kept| f64::from(*next) < 1.4 * f64::from(*kept));
    let all = curves.iter().flat_map(|it| &it.1.points).map(|it| it.concurrency);
    if let Some((last, highest)) = counts.last_mut().zip(all.max()) {
        *last = highest;
    }
    Axis::new("concurrency").log().ticks(counts.into_iter().map(|it| (it.into(), it.to_string())))
}

fn by_concurrency(curve: &Curve, figure: impl Fn(&Point) -> Option<f64>) -> Vec<(f64, f64)> {
    curve.points.iter().filter_map(|it| Some((it.concurrency.into(), figure(it)?))).collect()
}

/// `None` if no point has these times.
fn times_chart(
    curves: &Curves,
    title: &str,
    times: fn(&Point) -> &Option<Distribution>,
) -> Option<String> {
    let (mut series, mut all_ms) = (Vec::new(), Vec::new());
    for (percentile, ns) in [("p50", p50 as fn(&_) -> _), ("p99", p99)] {
        for &(name, curve) in curves {
            let points = by_concurrency(curve, |it| Some(ns(times(it))? / 1e6));
            all_ms.extend(points.iter().map(|point| point.1));
            series.push(Series::new(named(name, percentile), points));
        }
    }
    let y = latency_axis(all_ms.iter().copied());
    (!all_ms.is_empty()).then(|| line_chart(title, &concurrency_axis(curves), &y, &series))
}

fn charts(curves: &Curves) -> Markup {
    let (in_tokens, y) = throughput_axis(curves);
    let throughput = |&(name, curve): &(&str, &Curve)| {
        Series::new(named(name, "throughput"), by_concurrency(curve, |it| it.throughput(in_tokens)))
    };
    let throughputs = Vec::from_iter(curves.iter().map(throughput));
    let all = [
        Some(main_chart(curves)),
        Some(line_chart("Throughput", &concurrency_axis(curves), &y, &throughputs)),
        times_chart(curves, "Time to first token", |it| &it.ttft_ns),
        times_chart(curves, "Time per output token", |it| &it.tpot_ns),
        times_chart(curves, "End to end", |it| &it.latency_ns),
    ];
    html! { div.pair { @for chart in all.into_iter().flatten() { (page::figure(chart)) } } }
}

fn table(curve: &Curve, has_links: bool) -> Markup {
    let columns = curve.columns();
    html! {
        table {
            tr { @for (name, _) in &columns { th { (name) } } th.words { "verdict" } }
            @for point in &curve.points {
                tr {
                    @for (_, cell) in &columns { td { (cell(point)) } }
                    @let is_outside = point.verdict == Verdict::Pass && point.within_slo == Some(false);
                    td.words.tone.(if is_outside { "warning" } else { page::tone(word(point.verdict)) }) {
                        (curve.remarks(point))
                        @if has_links { " " a href={ "concurrency-" (point.concurrency) "/report.html" } { "report" } }
                    }
                }
            }
        }
    }
}

pub fn banner(curve: &Curve) -> &'static str {
    word(curve.verdict)
}

pub fn render(curve: &Curve) -> String {
    let details = html! { @for line in curve.conclusions() { (line) br; } };
    let body = html! { (table(curve, true)) h2 { "The curve" } (charts(&[("", curve)])) (page::settings(&curve.settings)) };
    page::document("sweep concurrency", banner(curve), details, body)
}

/// `folders` are where the two were read from.
pub fn render_both([before, after]: [&Curve; 2], folders: [String; 2], worse: &[String]) -> String {
    let curves = [("A", before), ("B", after)];
    let body = html! {
        (charts(&curves))
        @for ((name, curve), folder) in curves.iter().zip(folders) { h2 { (name) ": " (page::text(&folder)) } (table(curve, false)) }
    };
    match worse {
        [] => page::document("compare", "PASS", html! { "B is no worse than A" }, body),
        _ => page::document(
            "compare",
            "FAIL",
            html! { "B is worse than A: " (page::text(&worse.join(", "))) },
            body,
        ),
    }
}
