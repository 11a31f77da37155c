//! What only LLM servers have: their token figures, and a row for each server.

use maud::{Markup, html};
use stress_controller::{
    print::Count,
    report::{Distribution, Summary, Tokens, Turn},
};

use super::page::{figure, rate, text, time};
use crate::{
    chart::{Axis, Series, line_chart},
    stored::timeline::{mean, p50, p99},
};

const LISTED_SERVERS: usize = 64;

pub(super) fn key_figures(tokens: &Tokens) -> Vec<(&'static str, String)> {
    let mut figures = vec![
        ("TTFT p50", time(p50(&tokens.ttft_ns))),
        ("TTFT p99", time(p99(&tokens.ttft_ns))),
        ("TPOT p50", time(p50(&tokens.tpot_ns))),
        ("TPOT p99", time(p99(&tokens.tpot_ns))),
        ("output tokens", rate(tokens.output_per_second)),
        ("input tokens", rate(tokens.input_per_second)),
    ];
    for (name, count) in [("short answers", tokens.short), ("unmeasured", tokens.unmeasured)] {
        figures.extend(count.filter(|&count| count > 0).map(|it| (name, Count(it).to_string())));
    }
    figures
}

pub(super) fn turns(turns: &[Turn]) -> Markup {
    let series = |name, ns: fn(&Option<Distribution>) -> Option<f64>| {
        let point = |it: &Turn| Some((it.turn.into(), ns(&it.ttft_ns)? / 1e6));
        Series::new(name, turns.iter().filter_map(point))
    };
    let series = [series("mean", mean), series("p50", p50), series("p99", p99)];
    let ticks = turns.iter().step_by(turns.len() / 16 + 1);
    let x = Axis::new("turn").ticks(ticks.map(|it| (it.turn.into(), it.turn.to_string())));
    html! {
        h2 { "Conversations" }
        div.pair {
            (figure(line_chart("Time to first token, by turn", &x, &Axis::new("ms"), &series)))
            table {
                tr { @for title in ["turn", "answers", "prompt tokens", "cached", "TTFT p50", "TTFT p99"] { th { (title) } } }
                @for turn in turns {
                    @let (prompt, cached) = turn.mean_prompt();
                    tr {
                        td { (turn.turn) }
                        td { (Count(turn.answers)) }
                        td { (prompt.map_or("-".into(), |tokens| format!("{tokens:.0}"))) }
                        td { (cached.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share))) }
                        td { (time(p50(&turn.ttft_ns))) }
                        td { (time(p99(&turn.ttft_ns))) }
                    }
                }
            }
        }
    }
}

/// In place of the cards, of which a server tells nothing.
pub(super) fn servers(summary: &Summary) -> Markup {
    let (none, listed) = (Tokens::default(), summary.gpus.iter().take(LISTED_SERVERS));
    html! {
        h2 { "Servers" }
        table {
            tr {
                @for title in ["server", "software", "answers", "output tokens", "TTFT p99", "TPOT p99", "verdict"] { th { (title) } }
            }
            @for server in listed {
                @let tokens = server.tokens.as_ref().unwrap_or(&none);
                tr {
                    td { (text(&server.worker)) }
                    td { @for fact in ["name", "version"].iter().flat_map(|&key| server.facts.get(key)) { (text(fact)) " " } }
                    td { (Count(tokens.answers)) }
                    td { (rate(tokens.output_per_second)) }
                    td { (time(p99(&tokens.ttft_ns))) }
                    td { (time(p99(&tokens.tpot_ns))) }
                    td { (server.status) }
                }
            }
        }
        @if summary.gpus.len() > LISTED_SERVERS { p.aside { "The other servers are in gpus.csv." } }
    }
}
