//! A search's chart and its `report.html`.

use maud::html;
use stress_controller::report::{Distribution, Tokens};

use super::{binomial::Decision, probe_result::ProbeResult, results::SearchResults};
use crate::{
    chart::{Axis, Series, line_chart},
    report::{charts::latency_axis, findings, page},
};

fn against_rate(
    results: &SearchResults,
    figure: impl Fn(&ProbeResult) -> Option<f64>,
) -> Vec<(f64, f64)> {
    let point = |probe: &ProbeResult| Some((probe.rate, figure(probe)?));
    let mut points: Vec<_> = results.probes.iter().filter_map(point).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

fn rate_axis() -> Axis {
    Axis::new("requests offered a second")
}

pub fn latency_chart(results: &SearchResults) -> String {
    let percentile = |pick: fn(&Distribution) -> Option<u64>| {
        against_rate(results, |probe| Some(pick(probe.requests.latency_ns.as_ref()?)? as f64 / 1e6))
    };
    let (p50, p99) = (percentile(|times| times.p50), percentile(|times| times.p99));
    let slo = against_rate(results, |_| Some(results.slo_ns? as f64 / 1e6));
    let y = latency_axis([&p50, &p99, &slo].into_iter().flatten().map(|point| point.1));
    let found = p99.iter().copied().filter(|point| Some(point.0) == results.rate);
    let series = [
        Series::new("p50", p50),
        Series::new("p99", p99.clone()),
        Series::new("highest rate that passed", found).dots(),
        Series::new("SLO", slo).dashed(),
    ];
    line_chart("Latency of the requests that were served", &rate_axis(), &y, &series)
}

/// `None` unless there is such an SLO.
fn token_chart(
    results: &SearchResults,
    (name, slo_ns): (&str, Option<u64>),
    times: fn(&Tokens) -> &Option<Distribution>,
) -> Option<String> {
    let slo_ms = slo_ns? as f64 / 1e6;
    let percentile = |pick: fn(&Distribution) -> Option<u64>| {
        against_rate(results, |probe| {
            Some(pick(times(probe.tokens.as_ref()?).as_ref()?)? as f64 / 1e6)
        })
    };
    let (p50, p99) = (percentile(|times| times.p50), percentile(|times| times.p99));
    let y = latency_axis(p50.iter().chain(&p99).map(|point| point.1).chain([slo_ms]));
    let slo = Series::new("SLO", against_rate(results, |_| Some(slo_ms))).dashed();
    Some(line_chart(
        name,
        &rate_axis(),
        &y,
        &[Series::new("p50", p50), Series::new("p99", p99), slo],
    ))
}

/// Shedding keeps latency under the SLO, so overload shows here.
fn misses_chart(results: &SearchResults) -> String {
    let missed = |probe: &ProbeResult| {
        Some(100.0 - 100.0 * probe.requests.met as f64 / probe.requests.offered as f64)
    };
    let series = [
        Series::new("missed or dropped", against_rate(results, missed)),
        Series::new("allowed", against_rate(results, |_| Some(100.0 - results.percentile)))
            .dashed(),
    ];
    line_chart("Requests that missed", &rate_axis(), &Axis::new("%"), &series)
}

pub fn render(results: &SearchResults) -> String {
    let tokens = [
        token_chart(results, ("TTFT", results.slo_ttft_ns), |tokens| &tokens.ttft_ns),
        token_chart(results, ("TPOT", results.slo_tpot_ns), |tokens| &tokens.tpot_ns),
    ];
    let body = html! {
        @if let Some(caveat) = results.caveat() { p.caveat { "Note: " (caveat) } }
        (findings::list(&results.faults()))
        div.pair { (page::figure(latency_chart(results))) (page::figure(misses_chart(results))) }
        div.pair { @for chart in tokens.into_iter().flatten() { (page::figure(chart)) } }
        h2 { "Probes" }
        table {
            tr { @for column in ProbeResult::COLUMNS { th { (column) } } th.words { "outcome" } }
            @for probe in &results.probes {
                @let tone = match probe.outcome {
                    Decision::Pass => "pass",
                    Decision::Fail => "failure",
                    Decision::Undecided => "warning",
                };
                tr { @for cell in probe.cells() { td { (cell) } } td.words.tone.(tone) { (probe.describe()) } }
            }
        }
        (page::settings(&results.settings))
    };
    page::document("search", &results.banner(), html! { (results.headline()) }, body)
}
