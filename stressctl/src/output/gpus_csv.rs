//! `gpus.csv`: a row for every GPU, to hand to a vendor.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use stress_controller::{
    findings::{Finding, Severity},
    report::{GpuStatus, GpuSummary, Stats, Summary},
};

const FACTS: [&str; 11] = [
    "host",
    "name",
    "uuid",
    "serial",
    "pci_address",
    "pcie_link",
    "temperature_c",
    "power_w",
    "throttle_reasons",
    "ecc_corrected",
    "ecc_uncorrected",
];
const FIGURES: [&str; 5] = ["count", "errors", "profiled_ns", "exec_mean_ns", "e2e_mean_ns"];

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
pub fn text_cell(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text.into()
    }
}

pub fn write(output: impl Write, summary: &Summary) -> io::Result<()> {
    let mut csv = csv::Writer::from_writer(output);
    let figures = ["load", "infer"]
        .into_iter()
        .flat_map(|action| FIGURES.map(|figure| format!("{action}_{figure}")));
    let columns = ["worker", "gpu", "status", "findings", "evidence"]
        .into_iter()
        .chain(FACTS)
        .chain(["other_facts", "outputs_checked"]);
    csv.write_record(columns.map(String::from).chain(figures))?;

    let mut by_place = BTreeMap::<_, Vec<&Finding>>::new();
    for finding in &summary.findings {
        if let Some(worker) = &finding.worker {
            by_place.entry((worker.as_str(), finding.gpu)).or_default().push(finding);
        }
    }
    let mut listed = BTreeSet::new();
    for gpu in &summary.gpus {
        let places = [(gpu.worker.as_str(), Some(gpu.gpu)), (gpu.worker.as_str(), None)];
        let findings: Vec<_> =
            places.iter().filter_map(|place| by_place.get(place)).flatten().copied().collect();
        csv.write_record(row(places[0], gpu.status, &findings, Some(gpu)))?;
        listed.extend(places);
    }
    // Workers and GPUs that never came have nothing but their findings.
    for (&place, findings) in by_place.iter().filter(|(place, _)| !listed.contains(place)) {
        let has_failure = findings.iter().any(|finding| finding.severity == Severity::Failure);
        csv.write_record(row(
            place,
            if has_failure { GpuStatus::Fail } else { GpuStatus::Untested },
            findings,
            None,
        ))?;
    }
    csv.flush()
}

fn row(
    (worker, number): (&str, Option<u32>),
    status: GpuStatus,
    findings: &[&Finding],
    gpu: Option<&GpuSummary>,
) -> Vec<String> {
    let status = match status {
        GpuStatus::Pass => "pass",
        GpuStatus::Warning => "warning",
        GpuStatus::Fail => "fail",
        _ => "untested",
    };
    let joined = |text: fn(&Finding) -> String| {
        text_cell(&findings.iter().map(|finding| text(finding)).collect::<Vec<_>>().join("; "))
    };
    let mut cells = vec![
        text_cell(worker),
        or_blank(number),
        status.into(),
        joined(|finding| finding.kind.to_string()),
        joined(|finding| finding.message.clone()),
    ];
    cells.extend(
        FACTS.map(|key| {
            or_blank(gpu.and_then(|gpu| gpu.facts.get(key)).map(|value| text_cell(value)))
        }),
    );
    let others =
        gpu.iter().flat_map(|gpu| &gpu.facts).filter(|(key, _)| !FACTS.contains(&key.as_str()));
    cells.push(text_cell(
        &others.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("; "),
    ));
    cells.push(or_blank(gpu.and_then(|gpu| gpu.outputs_checked)));
    for stats in [gpu.map(|gpu| &gpu.load), gpu.map(|gpu| &gpu.infer)] {
        cells.extend(stats.map(figures).unwrap_or_default());
    }
    cells
}

fn figures(stats: &Stats) -> [String; FIGURES.len()] {
    let [exec, e2e] =
        [&stats.exec_ns, &stats.e2e_ns].map(|times| times.as_ref().map(|times| times.mean));
    let [profiled, exec, e2e] =
        [stats.profiled_ns, exec, e2e].map(|ns| or_blank(ns.map(f64::round)));
    [stats.count.to_string(), stats.errors.to_string(), profiled, exec, e2e]
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
