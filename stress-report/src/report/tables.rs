//! The run's figures, as tables and bars.

use maud::{Markup, html};
use stress_controller::{
    print::{Count, printable},
    report::{Breakdown, ModelSummary, Stats, Summary},
};

use super::{
    charts::{TAIL, distributions, tail_ns},
    page::{rate, share, time},
};
use crate::stored::timeline::{Period, mean, p99};

const LISTED_MODELS: usize = 200;
const PARTS: [&str; 5] =
    ["network and controller", "queue in the worker", "input copy", "device", "output copy"];

fn kinds(run: &Period) -> impl Iterator<Item = (&'static str, &Stats)> {
    [("Infer", &run.infer), ("Load", &run.load)].into_iter().filter(|(_, stats)| stats.count > 0)
}

pub(super) fn key_figures(run: &Period) -> Markup {
    let count = |count| Count(count).to_string();
    let busy =
        |stats: &Stats| stats.efficiency.map_or("-".into(), |busy| format!("{:.1}%", 100.0 * busy));
    let mut figures = match &run.requests {
        Some(requests) => vec![
            ("offered", rate(requests.offered_per_second)),
            ("achieved", rate(requests.achieved_per_second)),
            ("goodput", rate(requests.goodput_per_second)),
            ("met", share(requests.met, requests.offered)),
            ("missed", count(requests.missed)),
            ("dropped", count(requests.dropped)),
            ("cold starts", count(requests.cold_starts)),
            ("latency p99", time(p99(&requests.latency_ns))),
        ],
        None => vec![
            ("Infers", rate(run.infer.per_second)),
            ("loads", rate(run.load.per_second)),
            ("busy with Infers", busy(&run.infer)),
            ("busy with loads", busy(&run.load)),
            ("Infer end to end, p99", time(p99(&run.infer.e2e_ns))),
        ],
    };
    if let Some(tokens) = run.tokens.as_ref().filter(|tokens| tokens.is_streamed()) {
        figures.retain(|(_, figure)| figure != "-");
        figures.splice(..0, super::tokens::key_figures(tokens));
    }
    figures.push(("errors", count(run.load.errors.saturating_add(run.infer.errors))));
    html! {
        div.figures { @for (name, figure) in figures { div { span.aside { (name) } b { (figure) } } } }
        @if run.requests.as_ref().is_some_and(|requests| requests.met < requests.offered) {
            p.aside { "Missed and dropped requests count against the verdict only through --require." }
        }
    }
}

fn bar(parts: impl IntoIterator<Item = (usize, Option<f64>)>, whole: f64) -> Markup {
    html! {
        div.bar {
            @for (colour, ns) in parts {
                @if let Some(ns) = ns {
                    i class={ "c" (colour) } style={ "width:" (format!("{:.2}", 100.0 * ns / whole.max(1.0))) "%" } {}
                }
            }
        }
    }
}

pub(super) fn promised_and_delivered(run: &Period) -> Markup {
    html! {
        @for (name, stats) in kinds(run) {
            @let rows = [
                ("profiled", 0, stats.profiled_ns),
                ("measured on the device", 3, mean(&stats.exec_ns)),
                ("end to end", 2, mean(&stats.e2e_ns)),
            ];
            @let longest = rows.iter().filter_map(|row| row.2).fold(0.0, f64::max);
            h3 {
                (name) ", mean of " (Count(stats.count))
                @if let Some((measured, profiled)) = mean(&stats.exec_ns).zip(stats.profiled_ns) {
                    ": " (format!("{:+.1}%", 100.0 * (measured / profiled - 1.0))) " against its profile"
                }
            }
            div.bars {
                @for (name, colour, ns) in rows { span { (name) } (bar([(colour, ns)], longest)) span { (time(ns)) } }
            }
        }
        @if kinds(run).next().is_none() { p { "No load or Infer succeeded." } }
    }
}

pub(super) fn where_time_goes(summary: Option<&Summary>) -> Markup {
    let parts = |of: &Breakdown| {
        [of.network_ns, of.queue_ns, of.input_copy_ns, Some(of.exec_ns), of.output_copy_ns]
    };
    let breakdowns = summary.iter().map(|summary| &summary.breakdown);
    let known: Vec<_> = breakdowns
        .flat_map(|all| [("Infer", &all.infer), ("Load", &all.load)])
        .filter_map(|(name, of)| Some((name, parts(of.as_ref()?))))
        .collect();
    html! {
        @for (name, parts) in &known {
            h3 { (name) ", mean end to end" }
            (bar(parts.iter().copied().enumerate(), parts.iter().flatten().sum()))
            p.aside {
                @for (colour, (name, ns)) in PARTS.iter().zip(parts).enumerate() {
                    @if ns.is_some() { span.key { i class={ "c" (colour) } {} (name) " " b { (time(*ns)) } } " " }
                }
            }
        }
        @if known.is_empty() {
            p { "Not known: it takes the workers' own timestamps, and a saved summary." }
        }
    }
}

pub(super) fn percentiles(run: &Period) -> Markup {
    let lag =
        run.requests.as_ref().and_then(|requests| Some(("pacing lag", requests.lag_ns.as_ref()?)));
    html! {
        div {
            table {
                tr { th {} @for name in TAIL { th { (name) } } }
                @for (name, times) in distributions(run).into_iter().chain(lag) {
                    tr { td { (name) } @for ns in tail_ns(times) { td { (time(ns)) } } }
                }
            }
            @if let Some(requests) = run.requests.as_ref().filter(|requests| requests.served < requests.offered) {
                p.caveat {
                    "Request latency leaves out the " (Count(requests.offered - requests.served)) " of "
                    (Count(requests.offered)) " requests that were never served."
                }
            }
        }
    }
}

pub(super) fn models(models: &[ModelSummary]) -> Markup {
    html! {
        h2 { "Models" }
        table {
            tr {
                th { "model" }
                @for kind in ["Infers", "loads"] {
                    @for name in [kind, "errors", "profiled", "device", "e2e", "e2e p99"] { th { (name) } }
                }
            }
            @for model in models.iter().take(LISTED_MODELS) {
                tr {
                    td { (printable(&model.name, 100)) }
                    @for stats in [&model.infer, &model.load] {
                        td { (rate(stats.per_second)) }
                        td { (Count(stats.errors)) }
                        @for ns in [stats.profiled_ns, mean(&stats.exec_ns), mean(&stats.e2e_ns), p99(&stats.e2e_ns)] {
                            td { (time(ns)) }
                        }
                    }
                }
            }
        }
        @if models.len() > LISTED_MODELS { p.aside { "The other models are in summary.json." } }
    }
}
