//! The verdict in words, with what it leaves out.

use std::fmt;

use crate::{
    report::{Check, Coverage, GpuStatus, Kind, Severity, Summary, Verdict},
    types::{Count, counting, printable},
};

impl Summary {
    /// A line to end with, if the verdict is of simulated cards.
    pub fn simulation_notice(&self) -> Option<&'static str> {
        let notice = "this verdict is of simulated cards, and says nothing of real hardware";
        self.is_simulated().then_some(notice)
    }

    /// The verdict with all that qualifies it, such as `PASS, with 2 warnings; 3 checks not tested`.
    /// It is a bare `PASS` only if every check tested every GPU and found nothing.
    pub fn headline(&self) -> String {
        let some = |count: usize, noun| (count > 0).then(|| counting(count as u64, noun));
        let of = |severity| self.findings.iter().filter(|found| found.severity == severity).count();
        let found =
            [some(of(Severity::Failure), "failure"), some(of(Severity::Warning), "warning")];
        let found = found.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let mut line = match self.verdict {
            Verdict::Pass => "PASS",
            Verdict::Fail => "FAIL",
            _ => "INCOMPLETE",
        }
        .to_owned();
        match self.verdict {
            _ if found.is_empty() => {}
            Verdict::Pass => line += &format!(", with {found}"),
            _ => line += &format!(" ({found})"),
        }
        if let Some(checks) = some(gaps(self).len(), "check") {
            line += &format!("; {checks} not tested");
        }
        let idle = self.gpus.iter().filter(|gpu| gpu.status == GpuStatus::Untested).count() as u64;
        if idle > 0 {
            let all = counting(self.gpus.len() as u64, "GPU");
            line += &format!("; {} of {all} untested", Count(idle));
        }
        line
    }
}

/// The checks that left some GPU untested. Older stored runs do not say how many or why.
fn gaps(summary: &Summary) -> Vec<(Kind, Option<&Coverage>)> {
    let gap = |(&kind, &check)| {
        let coverage = summary.coverage.get(&kind);
        let is_gap = coverage.map_or(check == Check::NotTested, |gpus| gpus.tested < gpus.of);
        is_gap.then_some((kind, coverage))
    };
    summary.checks.iter().filter_map(gap).collect()
}

/// A line for each reason, with the checks that it kept from testing.
pub(super) fn untested(f: &mut fmt::Formatter<'_>, summary: &Summary) -> fmt::Result {
    let mut reasons: Vec<(Option<&Coverage>, Vec<String>)> = Vec::new();
    for (kind, coverage) in gaps(summary) {
        match reasons.iter_mut().find(|(known, _)| *known == coverage) {
            Some((_, kinds)) => kinds.push(kind.to_string()),
            None => reasons.push((coverage, vec![kind.to_string()])),
        }
    }
    for (coverage, kinds) in reasons {
        write!(f, "\nnot tested: {}", kinds.join(", "))?;
        if let Some(Coverage { tested, of, why: Some(why), .. }) = coverage {
            if *tested > 0 {
                write!(f, " on {} of {} GPUs", Count(of - tested), Count(*of))?;
            }
            write!(f, " ({})", printable(why, 600))?;
        }
    }
    Ok(())
}
