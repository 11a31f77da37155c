//! What only LLM servers have: their token figures, and a row for each server.

use maud::{Markup, html};
use stress_controller::{
    print::Count,
    report::{Distribution, Summary, Tokens},
};

use super::page::{rate, text, time};
use crate::stored::timeline::p99;

const LISTED_SERVERS: usize = 64;

fn p50(times: &Option<Distribution>) -> Option<f64> {
    Some(times.as_ref()?.p50? as f64)
}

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
