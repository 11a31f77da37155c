//! A history's page: a chart of each sign of wear, and a row for every card.

use gpu_health::{
    GpuStatus, Rate, Test,
    wear::{Counter, Gauge},
};
use maud::{Markup, html};
use stress_controller::print::Count;

use super::{Card, Figure, History, day};
use crate::{
    chart::{Axis, Series, line_chart},
    report::page::{self, counted, figure, text},
};

pub const SUBJECT: &str = "history";
const CHARTED_CARDS: usize = 200;
const LISTED_CARDS: usize = 20_000;
const GAUGES: [Gauge; 3] = [Gauge::Rate(Test::Bf16), Gauge::Rate(Test::Memory), Gauge::Temperature];
const COUNTERS: [Counter; 3] = [Counter::Corrected, Counter::RemappedRows, Counter::PcieReplays];

pub fn render(history: &History) -> String {
    let details = html! {
        (history.extent())
        @if let Some(notice) = history.simulation_notice() { br; b { (notice) } }
    };
    let body = html! {
        @for note in &history.notes { p.aside { "Note: " (note) } }
        @for card in history.cards[..history.wearing()].iter().take(CHARTED_CARDS) {
            section.finding.warning {
                h3 { (card.title()) }
                p.aside { (text(&card.identity.name)) ", " (card.description()) }
                ul { @for (_, sign) in &card.signs { li { (sign) } } }
                div.trends { @for &(figure, _) in &card.signs { (chart(card, figure)) } }
            }
        }
        h2 { "Every card" }
        p.aside { "Each rate and temperature is the first and the last. Each count is how much it rose." }
        table {
            tr {
                @for title in ["card", "runs", "failed", "last"] { th { (title) } }
                @for gauge in GAUGES { th { (gauge) br; span.aside { (gauge.unit()) } } }
                @for counter in COUNTERS { th { (counter) } }
            }
            @for card in history.cards.iter().take(LISTED_CARDS) { (row(card)) }
        }
        @if history.cards.len() > LISTED_CARDS { p.aside { "These are the first " (counted(LISTED_CARDS, "card")) "." } }
    };
    page::document(SUBJECT, &history.headline(), details, body)
}

fn row(card: &Card) -> Markup {
    let ends = |gauge| {
        let series = card.series(Figure::Gauge(gauge));
        let [first, last] = [series.first()?, series.last()?].map(|it| Rate::spell(it.1));
        Some(format!("{first} → {last}"))
    };
    let rise = |counter: Counter| {
        let readings = Vec::from_iter(card.samples.iter().filter_map(|it| it.counter(counter)));
        (!readings.is_empty()).then(|| Count(counter.rise(&readings)).to_string())
    };
    html! {
        tr {
            td.tone[!card.signs.is_empty()].warning title=(card.description()) { (card.title()) }
            td { (card.samples.len()) }
            td { (card.samples.iter().filter(|it| it.status == GpuStatus::Fail).count()) }
            td { (card.last().status) }
            @for cell in GAUGES.map(ends).into_iter().chain(COUNTERS.map(rise)) { td { (cell.unwrap_or("-".into())) } }
        }
    }
}

fn chart(card: &Card, shown: Figure) -> Markup {
    let began = card.samples[0].at;
    let days = |(at, value): (std::time::SystemTime, f64)| {
        (at.duration_since(began).unwrap_or_default().as_secs_f64() / 86_400.0, value)
    };
    let series = Series::new("each run", card.series(shown).into_iter().map(days));
    let (title, y, series) = match shown {
        Figure::Counter(counter) => (counter.to_string(), Axis::new("count"), series),
        Figure::Gauge(gauge) => (gauge.to_string(), Axis::new(gauge.unit()), series),
        Figure::Verdicts => {
            let ticks = [(0.0, "pass".into()), (1.0, "fail".into())];
            ("verdicts".into(), Axis::new("").ticks(ticks), series.dots())
        }
    };
    figure(line_chart(&title, &Axis::new(format!("days from {}", day(began))), &y, &[series]))
}
