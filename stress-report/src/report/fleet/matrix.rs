//! The pairs of nodes that `network` tried, as a matrix.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpu_health::{Pair, Test};
use maud::{Markup, html};
use stress_controller::report::{Rate, Summary};

use crate::report::page::{counted, text};

/// Of a larger fleet, only the nodes in bad pairs are drawn, and their partners.
const MOST_NODES: usize = 64;
/// Up to this many, each cell has room for its rate.
const MOST_WITH_RATES: usize = 20;
/// From the gravest, each with the class that colours it.
const RESULTS: [(&str, &str); 4] =
    [("wrong", "missing"), ("failed", "failure"), ("slow", "warning"), ("passed", "pass")];

fn gravity(pair: &Pair) -> usize {
    RESULTS.iter().position(|(result, _)| pair.result == *result).unwrap_or(0)
}

pub(super) fn section(summary: &Summary) -> Markup {
    let rates = summary
        .gpus
        .iter()
        .filter_map(|gpu| Some((&*gpu.worker, gpu.rates.get(Test::Network.name())?)));
    let all = Vec::from_iter(rates.filter(|(_, rate)| !rate.pairs.is_empty()));
    let mut trials = HashMap::<_, Vec<&Pair>>::new();
    for &(worker, rate) in &all {
        rate.pairs
            .iter()
            .for_each(|pair| trials.entry((worker, &*pair.partner)).or_default().push(pair));
    }
    let chosen = choose(&all);
    let nodes = Vec::from_iter(all.iter().map(|it| it.0).filter(|it| chosen.contains(it)));
    // A retest's partners keep their first trials, so a pair may be known from one end only.
    let between = |row, column| trials.get(&(row, column)).or(trials.get(&(column, row)));
    let has_rates = nodes.len() <= MOST_WITH_RATES;
    html! {
        @if !all.is_empty() {
            h2 { "Pairs of nodes, in GB/s" }
            p.aside {
                @for (result, tone) in RESULTS.iter().rev() { span.key { i.cell.(tone) {} (result) } }
                "A cell shows its pair's worst trial, and an empty one was not tried."
                @if nodes.len() < all.len() {
                    " These are " (nodes.len()) " of " (counted(all.len(), "node")) ", the worst and their partners first."
                }
            }
            table.matrix.dense[!has_rates] {
                tr { th {} @for node in &nodes { th { span { (text(node)) } } } }
                @for &row in &nodes {
                    tr {
                        th { (text(row)) }
                        @for &column in &nodes {
                            @match between(row, column) {
                                Some(trials) => (cell(row, column, trials, has_rates)),
                                None => td.own[row == column] {},
                            }
                        }
                    }
                }
            }
        }
    }
}

fn choose<'a>(all: &[(&'a str, &'a Rate)]) -> HashSet<&'a str> {
    let mut by_badness = BTreeMap::<_, Vec<_>>::new();
    for &(worker, rate) in all {
        let bad =
            rate.pairs.iter().filter(|pair| pair.result != "passed").map(|pair| &*pair.partner);
        let names = [worker].into_iter().chain(bad.clone());
        by_badness.entry(bad.count()).or_default().extend(names);
    }
    let mut chosen = HashSet::new();
    for name in by_badness.into_values().rev().flatten() {
        if chosen.len() < MOST_NODES {
            chosen.insert(name);
        }
    }
    chosen
}

fn cell(row: &str, column: &str, trials: &[&Pair], has_rate: bool) -> Markup {
    let rate = |pair: &Pair| pair.value.unwrap_or(0.0);
    let worst =
        trials.iter().min_by(|a, b| gravity(a).cmp(&gravity(b)).then(rate(a).total_cmp(&rate(b))));
    let Some(worst) = worst else { return html! { td {} } };
    let (result, tone) = RESULTS[gravity(worst)];
    let shown = worst.value.filter(|_| result != "wrong").map_or(result.into(), Rate::spell);
    let title = format!(
        "{} and {}: {shown}, in {}",
        text(row),
        text(column),
        counted(trials.len(), "trial")
    );
    html! { td.cell.(tone) title=(title) { @if has_rate { (shown) } } }
}
