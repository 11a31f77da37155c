//! Findings for a terminal, where a thousand alike make one paragraph.

use std::fmt;

use super::table::gpu_name;
use crate::{
    report::finding::{Finding, Severity},
    types::{Count, printable},
};

const NAMED_PLACES: usize = 5;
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

fn place(finding: &Finding) -> Option<String> {
    match (&finding.worker, finding.gpu) {
        (Some(worker), Some(gpu)) => Some(gpu_name(worker, gpu)),
        (Some(worker), None) => Some(printable(worker, TEXT_CHARS)),
        (None, _) => None,
    }
}

fn detail(finding: &Finding) -> String {
    let subject: Vec<_> = place(finding)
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
    format!("{}: {}{others}", group[0].kind, detail(group[0]))
}

pub(super) fn paragraph(f: &mut fmt::Formatter<'_>, group: &[&Finding]) -> fmt::Result {
    let first = group[0];
    let severity = if first.severity == Severity::Failure { "FAILURE" } else { "warning" };
    write!(f, "{severity} {}", first.kind)?;
    if group.len() > 1 {
        write!(f, " ({} findings)", Count(group.len() as u64))?;
    }
    for finding in group.iter().take(NAMED_PLACES) {
        write!(f, "\n  {}", detail(finding))?;
    }
    if group.len() > NAMED_PLACES {
        write!(f, "\n  and {} more", Count((group.len() - NAMED_PLACES) as u64))?;
    }
    writeln!(f, "\n  Next: {}", printable(&first.remedy, TEXT_CHARS))
}
