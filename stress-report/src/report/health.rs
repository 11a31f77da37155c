//! The cards themselves: who they are, their sensors, and the evidence against the bad ones.

use std::cmp::Reverse;

use gpu_health::facts::key;
use maud::{Markup, html};
use stress_controller::report::{GpuStatus, Summary};

use super::{
    fleet::verdict,
    page::{counted, text},
    sensors,
};
use crate::cards::Card;

const LISTED_GPUS: usize = 64;
/// Of more than this, those that passed are left out of the table.
const ONE_MACHINE: usize = 16;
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

pub(super) fn section(summary: &Summary) -> Markup {
    let mut cards = Card::all(summary);
    cards.retain(|card| card.gpu.is_some_and(|gpu| !gpu.facts.is_empty()));
    cards.sort_by_key(Card::gravity);
    let is_listed = |card: &&Card| cards.len() <= ONE_MACHINE || card.status != GpuStatus::Pass;
    let listed = Vec::from_iter(cards.iter().filter(is_listed).take(LISTED_GPUS));

    let is_one_worker = cards.windows(2).all(|pair| pair[0].worker == pair[1].worker);
    let name = |card: &Card| match card.number.filter(|_| is_one_worker) {
        Some(number) => format!("GPU {number}"),
        None => card.place(),
    };
    let mut charted = Vec::from_iter(cards.iter().filter_map(|card| Some((card, card.gpu?))));
    if charted.len() > CHARTED_GPUS {
        charted.sort_by_key(|(card, gpu)| {
            (card.gravity(), Reverse(gpu.peak_temperature_c.map(|it| it as u64)))
        });
    }
    let charted =
        Vec::from_iter(charted.iter().take(CHARTED_GPUS).map(|&(card, gpu)| (name(card), gpu)));
    html! {
        @if !cards.is_empty() {
            h2 { "Cards" }
            @if !listed.is_empty() { (overview(&listed, name)) }
            @if listed.len() < cards.len() {
                p.aside { "All " (counted(cards.len(), "GPU")) " are in gpus.csv. The charts are of the worst or hottest." }
            }
            (sensors::charts(&charted, &summary.steps))
            @let found = Vec::from_iter(listed.iter().filter(|card| !card.findings.is_empty() && !card.is_only_in_bad_node()));
            @if !found.is_empty() { h2 { "Evidence, card by card" } }
            @for card in found {
                section.finding.(verdict(card).1) {
                    h3 { (card.place()) }
                    (evidence(card, summary))
                }
            }
        }
    }
}

fn overview(cards: &[&Card], name: impl Fn(&Card) -> String) -> Markup {
    let peak =
        |figure: Option<f64>, unit| figure.map_or("-".into(), |it| format!("{it:.0} {unit}"));
    html! {
        table {
            tr {
                @for title in ["GPU", "name", "serial", "bus address", "driver", "VBIOS", "peak temp", "peak power", "verdict", "action"] {
                    th { (title) }
                }
            }
            @for card in cards {
                @let (word, tone) = verdict(card);
                @let is_busy = card.fact(key::OTHER_PROCESSES).is_some_and(|count| count != "0");
                tr {
                    td { (name(card)) }
                    @for key in [key::NAME, key::SERIAL, key::PCI_ADDRESS, key::DRIVER, key::VBIOS] { td { (card.fact(key).map_or("-".into(), text)) } }
                    td { (peak(card.gpu.and_then(|gpu| gpu.peak_temperature_c), "°C")) }
                    td { (peak(card.gpu.and_then(|gpu| gpu.peak_power_w), "W")) }
                    td.tone.(tone) { (word) @if is_busy { " (busy)" } }
                    td { (card.action().map_or("-".into(), |it| it.to_string())) }
                }
            }
        }
    }
}

/// Who the card is, and each finding with its figures.
pub(super) fn evidence(card: &Card, summary: &Summary) -> Markup {
    html! {
        dl.settings {
            @if let Some(date) = card.tested_at(summary) { div { dt { "date" } dd { (text(date)) } } }
            @for (key, title) in IDENTITY {
                @if let Some(value) = card.fact(key) { div { dt { (title) } dd { (text(value)) } } }
            }
        }
        ul {
            @for finding in card.findings.iter().take(LISTED_FINDINGS) {
                li {
                    b { (finding.kind) } ": " (text(&finding.message))
                    @if let Some(action) = finding.action { ". Action: " b { (action) } }
                    div.aside {
                        @if let Some(model) = &finding.model { (text(model)) ": " }
                        (text(&Vec::from_iter(finding.evidence.iter().map(|(key, value)| format!("{key}={value}"))).join("; ")))
                    }
                }
            }
        }
    }
}
