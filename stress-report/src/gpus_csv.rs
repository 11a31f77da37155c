//! `gpus.csv` and `bad-gpus.csv`: a row for each GPU, to hand to a vendor.

use std::path::Path;

use gpu_health::{Test, facts::key};
use stress_controller::report::{Stats, Summary, Tokens};

use crate::{
    Error,
    cards::Card,
    files,
    stored::timeline::{mean, p99},
};

const FACTS: [&str; 11] = [
    key::HOST,
    key::NAME,
    key::UUID,
    key::SERIAL,
    key::PCI_ADDRESS,
    key::PCIE_LINK,
    key::TEMPERATURE_C,
    key::POWER_W,
    key::THROTTLE_REASONS,
    key::ECC_CORRECTED,
    key::ECC_UNCORRECTED,
];
/// Columns are only ever added at the end, so these tests' come before any other's.
const FIRST_TESTS: [Test; 9] = {
    use Test::*;
    [Bf16, Fp8, Tf32, Fp32, Fp64, Int8, Memory, Pcie, Nvlink]
};
const FIGURES: [&str; 5] = ["count", "errors", "profiled_ns", "exec_mean_ns", "e2e_mean_ns"];
const TOKEN_FIGURES: [&str; 10] = [
    "answers",
    "short",
    "unmeasured",
    "input_per_second",
    "output_per_second",
    "ttft_mean_ns",
    "ttft_p99_ns",
    "tpot_mean_ns",
    "tpot_p99_ns",
    "itl_p99_ns",
];

pub fn write<'a>(
    path: &Path,
    summary: &Summary,
    cards: impl IntoIterator<Item = &'a Card<'a>>,
) -> Result<(), Error> {
    let figures = ["load", "infer"]
        .into_iter()
        .flat_map(|action| FIGURES.map(|figure| format!("{action}_{figure}")));
    let columns = ["worker", "gpu", "status", "findings", "evidence"]
        .into_iter()
        .chain(FACTS)
        .chain(["other_facts", "outputs_checked"]);
    let health = [
        "not_tested",
        "action",
        "driver",
        "vbios",
        "peak_temperature_c",
        "peak_power_w",
        "started_at",
    ];
    let rates = tests().flat_map(|test| [format!("{test}_rate"), format!("{test}_floor")]);
    let columns = columns.map(String::from).chain(figures).chain(health.map(String::from));
    let rows = cards.into_iter().map(|card| row(card, summary));
    let columns = columns.chain(rates).chain(TOKEN_FIGURES.map(String::from));
    files::replace_csv(path, [columns.collect()].into_iter().chain(rows))
}

fn tests() -> impl Iterator<Item = &'static Test> {
    FIRST_TESTS.iter().chain(Test::ALL.iter().filter(|test| !FIRST_TESTS.contains(test)))
}

fn row(card: &Card, summary: &Summary) -> Vec<String> {
    let &Card { worker, number, status, ref findings, gpu } = card;
    let mut cells = vec![
        worker.into(),
        or_blank(number),
        status.to_string(),
        joined(findings.iter().map(|finding| finding.kind.to_string())),
        joined(findings.iter().map(|finding| finding.message.clone())),
    ];
    cells.extend(FACTS.map(|key| or_blank(card.fact(key))));
    let others =
        gpu.iter().flat_map(|gpu| &gpu.facts).filter(|(key, _)| !FACTS.contains(&key.as_str()));
    cells.push(joined(others.map(|(key, value)| format!("{key}={value}"))));
    cells.push(or_blank(gpu.and_then(|gpu| gpu.outputs_checked)));
    for stats in [gpu.map(|gpu| &gpu.load), gpu.map(|gpu| &gpu.infer)] {
        cells.extend(stats.map(figures).unwrap_or_default());
    }
    cells.push(joined(gpu.iter().flat_map(|gpu| &gpu.not_tested).map(ToString::to_string)));
    cells.push(or_blank(card.action()));
    cells.extend([key::DRIVER, key::VBIOS].map(|key| or_blank(card.fact(key))));
    cells.push(or_blank(gpu.and_then(|gpu| gpu.peak_temperature_c)));
    cells.push(or_blank(gpu.and_then(|gpu| gpu.peak_power_w)));
    cells.push(or_blank(card.tested_at(summary)));
    for rate in tests().map(|test| gpu.and_then(|gpu| gpu.rates.get(test.name()))) {
        cells.extend([rate.and_then(|it| it.value), rate.and_then(|it| it.floor)].map(or_blank));
    }
    cells.extend(gpu.and_then(|gpu| gpu.tokens.as_ref()).map(token_figures).unwrap_or_default());
    cells
}

fn token_figures(tokens: &Tokens) -> [String; TOKEN_FIGURES.len()] {
    let count = |count: Option<u64>| count.map(|count| count as f64);
    [
        count(Some(tokens.answers)),
        count(tokens.short),
        count(tokens.unmeasured),
        tokens.input_per_second,
        tokens.output_per_second,
        mean(&tokens.ttft_ns).map(f64::round),
        p99(&tokens.ttft_ns),
        mean(&tokens.tpot_ns).map(f64::round),
        p99(&tokens.tpot_ns),
        p99(&tokens.itl_ns),
    ]
    .map(or_blank)
}

fn figures(stats: &Stats) -> [String; FIGURES.len()] {
    let [exec, e2e] =
        [&stats.exec_ns, &stats.e2e_ns].map(|times| times.as_ref().map(|times| times.mean));
    let [profiled, exec, e2e] =
        [stats.profiled_ns, exec, e2e].map(|ns| or_blank(ns.map(f64::round)));
    [stats.count.to_string(), stats.errors.to_string(), profiled, exec, e2e]
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    Vec::from_iter(parts).join("; ")
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
