//! The cards themselves: who they are, their rates, their sensors, and the evidence for a vendor.

use std::{cmp::Reverse, collections::HashMap};

use gpu_health::{Test, facts::key};
use maud::{Markup, html};
use stress_controller::{
    findings::Finding,
    report::{GpuStatus, GpuSummary, Reading, Summary},
};

use super::page::{counted, figure, text};
use crate::chart::{Axis, Series, line_chart};

const LISTED_GPUS: usize = 64;
/// As many as a chart has colours.
const CHARTED_GPUS: usize = 8;
const LISTED_FINDINGS: usize = 10;
const IDENTITY: [(&str, &str); 7] = [
    (key::HOST, "host"),
    (key::NAME, "name"),
    (key::SERIAL, "serial"),
    (key::UUID, "UUID"),
    (key::PCI_ADDRESS, "bus address"),
    (key::DRIVER, "driver"),
    (key::VBIOS, "VBIOS"),
];

type Card<'a> = (&'a GpuSummary, Vec<&'a Finding>);

/// The worst and then the hottest, in their own order.
fn worst(summary: &Summary, count: usize) -> Vec<&GpuSummary> {
    let mut gpus: Vec<_> = summary.gpus.iter().enumerate().collect();
    gpus.sort_by_key(|(_, gpu)| Reverse((gpu.status, gpu.peak_temperature_c.map(|it| it as u64))));
    gpus.truncate(count);
    gpus.sort_by_key(|&(index, _)| index);
    gpus.into_iter().map(|(_, gpu)| gpu).collect()
}

fn name(summary: &Summary, gpu: &GpuSummary) -> String {
    match summary.gpus.first().map(|it| &it.worker) == summary.gpus.last().map(|it| &it.worker) {
        true => format!("GPU {}", gpu.gpu),
        false => format!("{} GPU {}", text(&gpu.worker), gpu.gpu),
    }
}

fn fact(gpu: &GpuSummary, key: &str) -> String {
    gpu.facts.get(key).map_or("-".into(), |value| text(value))
}

pub(super) fn section(summary: &Summary) -> Markup {
    let mut by_place = HashMap::<_, Vec<_>>::new();
    for finding in &summary.findings {
        by_place.entry((finding.worker.as_deref(), finding.gpu)).or_default().push(finding);
    }
    let cards = worst(summary, LISTED_GPUS).into_iter().map(|gpu| {
        let found = [Some(gpu.gpu), None].map(|number| by_place.get(&(Some(&*gpu.worker), number)));
        (gpu, found.into_iter().flatten().flatten().copied().collect())
    });
    let cards: Vec<Card> = cards.collect();
    html! {
        @if cards.iter().any(|(gpu, _)| !gpu.facts.is_empty()) {
            h2 { "Cards" }
            (overview(summary, &cards))
            @if cards.len() < summary.gpus.len() {
                p.aside { "These are the worst " (cards.len()) " of " (counted(summary.gpus.len(), "GPU")) ". All are in gpus.csv." }
            }
            (rates(summary, &cards))
            (sensors(summary))
            (evidence(summary, &cards))
        }
    }
}

fn overview(summary: &Summary, cards: &[Card]) -> Markup {
    let peak =
        |figure: Option<f64>, unit| figure.map_or("-".into(), |it| format!("{it:.0} {unit}"));
    html! {
        table {
            tr {
                @for title in ["GPU", "name", "serial", "bus address", "driver", "VBIOS", "peak temperature", "peak power", "verdict", "action"] {
                    th { (title) }
                }
            }
            @for (gpu, findings) in cards {
                @let (verdict, tone) = match gpu.status {
                    GpuStatus::Pass => ("pass", "pass"),
                    GpuStatus::Warning => ("warning", "warning"),
                    GpuStatus::Fail => ("fail", "failure"),
                    _ => ("untested", "warning"),
                };
                @let is_busy = gpu.facts.get(key::OTHER_PROCESSES).is_some_and(|count| count != "0");
                tr {
                    td { (name(summary, gpu)) }
                    @for key in [key::NAME, key::SERIAL, key::PCI_ADDRESS, key::DRIVER, key::VBIOS] { td { (fact(gpu, key)) } }
                    td { (peak(gpu.peak_temperature_c, "°C")) }
                    td { (peak(gpu.peak_power_w, "W")) }
                    td.tone.(tone) { (verdict) @if is_busy { " (busy)" } }
                    td { (findings.iter().filter_map(|it| it.action).max().map_or("-".into(), |it| it.to_string())) }
                }
            }
        }
    }
}

fn rates(summary: &Summary, cards: &[Card]) -> Markup {
    let unit = |test| cards.iter().find_map(|(gpu, _)| Some((test, &gpu.rates.get(test)?.unit)));
    let tests: Vec<_> = Test::ALL.iter().map(|test| test.name()).filter_map(unit).collect();
    html! {
        @if !tests.is_empty() {
            h3 { "Each rate, against its floor" }
            table {
                tr { th { "GPU" } @for (test, unit) in &tests { th { (test) br; span.aside { (text(unit)) } } } }
                @for (gpu, _) in cards {
                    tr {
                        td { (name(summary, gpu)) }
                        @for rate in tests.iter().map(|(test, _)| gpu.rates.get(*test)) {
                            @let is_low = rate.is_some_and(|it| it.is_low());
                            td.tone[is_low].failure[is_low] {
                                (rate.map_or("-".into(), ToString::to_string))
                                @if let Some(why) = rate.and_then(|it| it.skipped.as_ref()) { div.aside.words { (text(why)) } }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn sensors(summary: &Summary) -> Markup {
    let gpus = worst(summary, CHARTED_GPUS);
    let readings = || gpus.iter().flat_map(|gpu| &gpu.readings);
    let is_long = readings().any(|reading| reading.at_ns > 300_000_000_000);
    let (unit, unit_ns) = if is_long { ("minutes", 60e9) } else { ("seconds", 1e9) };
    let chart = |title, label, pick: fn(&Reading) -> Option<f64>| {
        let point = |it: &Reading| (it.at_ns as f64 / unit_ns, pick(it).unwrap_or(f64::NAN));
        let line =
            |gpu: &&GpuSummary| Series::new(name(summary, gpu), gpu.readings.iter().map(point));
        let series: Vec<_> = gpus.iter().map(line).collect();
        html! {
            @if readings().any(|reading| pick(reading).is_some()) {
                (figure(line_chart(title, &Axis::new(unit), &Axis::new(label), &series)))
            }
        }
    };
    html! {
        @if gpus.iter().any(|gpu| gpu.readings.len() > 2) {
            div.sensors {
                (chart("Clock", "MHz", |reading| reading.clock_mhz))
                (chart("Power", "W", |reading| reading.power_w))
                (chart("Temperature", "°C", |reading| reading.temperature_c))
            }
            p.aside {
                "Where a point covers several readings, it has the lowest clock and the highest power and temperature. A clock that falls at the power limit is normal."
                @if gpus.len() < summary.gpus.len() { " These are the " (gpus.len()) " worst or hottest GPUs." }
            }
        }
    }
}

fn evidence(summary: &Summary, cards: &[Card]) -> Markup {
    let found: Vec<_> = cards.iter().filter(|(_, findings)| !findings.is_empty()).collect();
    html! {
        @if !found.is_empty() { h2 { "Evidence, card by card" } }
        @for (gpu, findings) in found {
            section.finding.(if gpu.status == GpuStatus::Fail { "failure" } else { "warning" }) {
                h3 { (text(&gpu.worker)) " GPU " (gpu.gpu) }
                dl.settings {
                    @if let Some(date) = &summary.started_at { div { dt { "date" } dd { (text(date)) } } }
                    @for (key, title) in IDENTITY {
                        @if gpu.facts.contains_key(key) { div { dt { (title) } dd { (fact(gpu, key)) } } }
                    }
                }
                ul {
                    @for finding in findings.iter().take(LISTED_FINDINGS) {
                        li {
                            b { (finding.kind) } ": " (text(&finding.message))
                            @if let Some(action) = finding.action { ". Action: " b { (action) } }
                            div.aside {
                                (text(&Vec::from_iter(finding.evidence.iter().map(|(key, value)| format!("{key}={value}"))).join("; ")))
                            }
                        }
                    }
                }
            }
        }
    }
}
