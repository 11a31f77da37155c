//! A check's fleet at a glance: a map of its nodes and cards, and each test's spread over them.

mod matrix;

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use stress_controller::report::{GpuStatus, Rate, Spread, Summary};

use super::{
    card_pages,
    page::{counted, text},
};
use crate::cards::{Card, kinds};

const STRIP_WIDTH: f64 = 480.0;

/// What a card's status is called, and the class that colours it.
pub(super) fn verdict(card: &Card) -> (&'static str, &'static str) {
    match card.status {
        _ if card.gpu.is_none() && card.is_bad() => ("missing", "missing"),
        GpuStatus::Pass => ("pass", "pass"),
        GpuStatus::Warning => ("warning", "warning"),
        GpuStatus::Fail => ("fail", "failure"),
        _ => ("untested", "untested"),
    }
}

pub(super) fn map(summary: &Summary) -> Markup {
    let cards = Card::all(summary);
    let pages = BTreeMap::from_iter(card_pages::names(&cards));
    let (mut nodes, mut counts) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
    for (index, card) in cards.iter().enumerate() {
        nodes.entry(card.worker).or_default().push((card, pages.get(&index)));
        *counts.entry(verdict(card)).or_default() += 1;
    }
    html! {
        p.aside { @for ((word, tone), count) in counts { span.key { i.cell.(tone) {} (count) " " (word) } } }
        div.nodes {
            @for (worker, cards) in nodes {
                div {
                    span { (text(worker)) }
                    div {
                        @for (card, page) in cards {
                            @let (word, tone) = verdict(card);
                            @let title = format!("{}: {word} {}", card.name(), kinds(card.findings.iter().copied()));
                            a.cell.(tone) href=[page] title=(title.trim_end()) {
                                @if let Some(number) = card.number { (number) } @else { "no GPUs" }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub(super) fn spreads(summary: &Summary) -> Markup {
    let mut skipped = BTreeMap::<_, usize>::new();
    for (test, rate) in summary.gpus.iter().flat_map(|gpu| &gpu.rates) {
        rate.skipped.iter().for_each(|why| *skipped.entry((test, why)).or_default() += 1);
    }
    let blamed = summary.findings.iter().filter_map(|it| {
        Some((it.worker.as_deref()?, it.gpu, it.model.as_deref()?.strip_prefix("burn/")?))
    });
    let blamed = BTreeSet::from_iter(blamed);
    html! {
        @for (model, spreads) in summary.spreads().into_iter().filter(|it| !it.1.is_empty()) {
            h2 { "Each rate, against its floor: " (text(model)) }
            table {
                tr { @for title in ["test", "unit", "floor", "lowest", "median", "highest", "power", "", "each card, from 0; the dashed line is the floor"] { th { (title) } } }
                @for spread in &spreads {
                    tr {
                        td { (spread.test) }
                        td { (spread.unit) }
                        td { (spread.floor.map_or("not judged".into(), Rate::spell)) }
                        @for figure in spread.figures() { td { (Rate::spell(figure)) } }
                        td { (spread.power_w().map_or("-".into(), |watts| format!("{watts:.0} W"))) }
                        td.tone.failure { @if spread.low() > 0 { "LOW on " (counted(spread.low(), "GPU")) } }
                        td { (strip(spread, &blamed)) }
                    }
                }
            }
            @for line in spreads.iter().filter_map(Spread::connections) { p.aside { (line) } }
        }
        (matrix::section(summary))
        @for ((test, why), count) in skipped.into_iter().take(100) {
            p.aside { (text(test)) " was skipped on " (counted(count, "GPU")) ": " (text(why)) }
        }
    }
}

/// Cards that fall on one pixel share a dot. It is red if a finding blames a card or its node for this test.
fn strip(spread: &Spread, blamed: &BTreeSet<(&str, Option<u32>, &str)>) -> Markup {
    let end = 1.03 * spread.figures()[2].max(spread.floor.unwrap_or(0.0));
    let x = |rate: f64| (STRIP_WIDTH * rate / end) as u32;
    let dots = spread.rates.iter().map(|&(rate, gpu)| {
        (
            [Some(gpu.gpu), None]
                .iter()
                .any(|&it| blamed.contains(&(&*gpu.worker, it, spread.test))),
            x(rate),
        )
    });
    html! {
        svg.strip width=(STRIP_WIDTH) height="18" {
            line.axis x1="0" x2=(STRIP_WIDTH) y1="9" y2="9" {}
            @if let Some(floor) = spread.floor { line.floor x1=(x(floor)) x2=(x(floor)) y1="0" y2="18" {} }
            @for (is_bad, x) in BTreeSet::from_iter(dots) {
                circle.(if is_bad { "failure" } else { "pass" }) cx=(x) cy="9" r="4" {}
            }
        }
    }
}
