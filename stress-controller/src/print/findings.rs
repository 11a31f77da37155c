//! Findings for a terminal, where a thousand alike make one paragraph.

use std::fmt;

use super::table::gpu_name;
use crate::{
    report::{Finding, GpuSummary, Severity, Summary},
    types::{Count, printable},
};
use gpu_health::facts::key;

const FACT_CHARS: usize = 40;
const TEXT_CHARS: usize = 600;

/// Findings of the same kind and cause, in the order of each group's first.
pub(super) fn groups(findings: &[Finding]) -> Vec<Vec<&Finding>> {
    let mut groups: Vec<(_, Vec<&Finding>)> = Vec::new();
    for finding in findings {
        let key = (finding.kind, finding.severity, finding.cause(), finding.action);
        match groups.iter_mut().rfind(|(known, _)| *known == key) {
            Some((_, group)) => group.push(finding),
            None => groups.push((key, vec![finding])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

impl GpuSummary {
    /// Such as ` (serial 1654, bus 0000:1b:00.0)`, by which a person finds the card; or nothing.
    pub fn card_label(&self) -> String {
        let known = [(key::SERIAL, "serial"), (key::PCI_ADDRESS, "bus")].map(|(key, word)| {
            Some(format!("{word} {}", printable(self.facts.get(key)?, FACT_CHARS)))
        });
        let known = known.into_iter().flatten().reduce(|all, one| all + ", " + &one);
        known.map(|known| format!(" ({known})")).unwrap_or_default()
    }
}

impl Summary {
    /// The [label](GpuSummary::card_label) of the card that a finding is about.
    pub fn card_label(&self, finding: &Finding) -> String {
        let place = finding.worker.as_ref().zip(finding.gpu);
        let card = self.gpus.iter().find(|gpu| place == Some((&gpu.worker, gpu.gpu)));
        // A card that is gone is named in the message.
        let card = card.filter(|_| !finding.evidence.contains_key(key::PCI_ADDRESS));
        card.map(GpuSummary::card_label).unwrap_or_default()
    }
}

fn place(finding: &Finding, card_label: &str) -> Option<String> {
    match (&finding.worker, finding.gpu) {
        (Some(worker), Some(gpu)) => Some(gpu_name(worker, gpu) + card_label),
        (Some(worker), None) => Some(printable(worker, TEXT_CHARS)),
        (None, _) => None,
    }
}

fn detail(finding: &Finding, card_label: &str) -> String {
    let subject: Vec<_> = place(finding, card_label)
        .into_iter()
        .chain(finding.model.as_deref().map(|model| printable(model, TEXT_CHARS)))
        .collect();
    let message = printable(&finding.message, TEXT_CHARS);
    if subject.is_empty() { message } else { format!("{}: {message}", subject.join(", ")) }
}

/// A group on one line.
pub(super) fn headline(group: &[&Finding]) -> String {
    let others = if group.len() > 1 {
        format!(" (and {} more like it)", Count(group.len() as u64 - 1))
    } else {
        String::new()
    };
    format!("{}: {}{others}", group[0].kind, detail(group[0], ""))
}

pub(super) fn paragraph(
    f: &mut fmt::Formatter<'_>,
    group: &[&Finding],
    summary: &Summary,
    most_named: usize,
) -> fmt::Result {
    let first = group[0];
    let severity = if first.severity == Severity::Failure { "FAILURE" } else { "warning" };
    write!(f, "{severity} {}", first.kind)?;
    if group.len() > 1 {
        write!(f, " ({} findings)", Count(group.len() as u64))?;
    }
    first.action.iter().try_for_each(|action| write!(f, ": {action}"))?;
    for finding in group.iter().take(most_named) {
        write!(f, "\n  {}", detail(finding, &summary.card_label(finding)))?;
    }
    if group.len() > most_named {
        write!(f, "\n  and {} more", Count((group.len() - most_named) as u64))?;
    }
    writeln!(f, "\n  Next: {}", printable(&first.remedy, TEXT_CHARS))
}
