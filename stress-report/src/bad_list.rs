//! `bad-gpus.txt`: a line for each card that did not pass, under what to do about it.

use stress_controller::{
    findings::NextAction,
    report::{GpuStatus, Summary},
};

use crate::cards::{Card, kinds};

pub fn render(summary: &Summary, cards: &[Card]) -> String {
    let mut listed = Vec::from_iter(cards.iter().filter(|it| it.status != GpuStatus::Pass));
    let heading = |card: &Card| {
        let action = card.action().unwrap_or(NextAction::Retest);
        format!("{action}{}", if card.status == GpuStatus::Warning { " (warnings)" } else { "" })
    };
    // One line stands for a node's cards.
    listed.dedup_by(|a, b| {
        a.worker == b.worker && a.is_only_in_bad_node() && b.is_only_in_bad_node()
    });
    listed.sort_by_key(|card| card.gravity());
    let mut lines = vec![format!("verdict: {}", summary.headline())];
    for alike in listed.chunk_by(|a, b| heading(a) == heading(b)) {
        lines.push(format!("\n{}: {}", heading(alike[0]), alike.len()));
        lines.extend(alike.iter().map(|card| match &card.findings[..] {
            [] => format!("  {}: untested", card.name()),
            findings if card.is_only_in_bad_node() => {
                format!("  {} (the node): {}", card.node_name(), kinds(findings.iter().copied()))
            }
            findings => format!("  {}: {}", card.name(), kinds(findings.iter().copied())),
        }));
    }
    lines.extend(summary.simulation_notice().map(String::from));
    lines.join("\n") + "\n"
}
