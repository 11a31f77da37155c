//! `xid`: the driver reported an error, or asks for a card's recovery.

use std::collections::BTreeSet;

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
};
use crate::{
    report::{
        Summary,
        finding::{Finding, Severity},
        kind::Kind,
        next_action::NextAction,
    },
    types::counting,
};

const MAX_CODES: usize = 64;

/// From the mildest, by the immediate action in NVIDIA's Xid catalog.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Information,
    Unknown,
    Program,
    Hardware,
    Reset,
    Reboot,
}

fn class(code: u32) -> Class {
    match code {
        // 45 and 154 follow another, and are quoted beside it.
        14
        | 37
        | 38
        | 43..=45
        | 63
        | 66
        | 67
        | 92
        | 93
        | 106..=108
        | 121
        | 137
        | 141
        | 154
        | 157 => Class::Information,
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 69 | 94 => Class::Program,
        54 | 74 | 144..=150 => Class::Hardware,
        46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            Class::Reset
        }
        79 | 151 => Class::Reboot,
        _ => Class::Unknown,
    }
}

#[derive(Default)]
pub(super) struct Xids(Vec<Seen>);

#[derive(Default)]
struct Seen {
    codes: BTreeSet<u32>,
    /// The gravest that the driver has asked for.
    recovery: Option<(Class, String)>,
    is_current: bool,
}

fn listed<'a>(codes: impl IntoIterator<Item = &'a u32>) -> String {
    Vec::from_iter(codes.into_iter().map(u32::to_string)).join(", ")
}

impl Checker for Xids {
    fn kind(&self) -> Kind {
        Kind::Xid
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (seen, facts) = (slot(&mut self.0, gpu.index()), Facts(facts));
        let said = facts.text("xids");
        seen.is_current = said.is_some() && run.now > run.measured_from;
        for code in said.into_iter().filter(|&said| said != "none").flat_map(|it| it.split(',')) {
            match code.trim().parse() {
                Ok(code) if seen.codes.len() < MAX_CODES || class(code) > Class::Program => {
                    run.has_news |= seen.codes.insert(code)
                }
                _ => seen.is_current = false,
            }
        }
        let recovery =
            facts.text("recovery_action").filter(|&asked| asked != "none").map(|asked| {
                let class = match asked {
                    "reboot" => Class::Reboot,
                    "reset" | "drain-p2p" | "drain-and-reset" => Class::Reset,
                    _ => Class::Unknown,
                };
                (class, asked.into())
            });
        if recovery > seen.recovery {
            (seen.recovery, run.has_news) = (recovery, true);
        }
    }

    fn sum_up(&mut self, _: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let is_harmless = |seen: &&Seen| {
            seen.codes.iter().map(|&code| class(code)).max() == Some(Class::Information)
        };
        let harmless = self.0.iter().filter(is_harmless);
        if let (Some(summary), count @ 1..) = (summary, harmless.clone().count()) {
            summary.notes.push(format!(
                "{} reported Xid {}, which is for information only",
                counting(count as u64, "GPU"),
                listed(BTreeSet::from_iter(harmless.flat_map(|seen| &seen.codes)))
            ));
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let Seen { codes, recovery, is_current } = &self.0[gpu.index];
        let classes = codes.iter().map(|&code| class(code));
        let worst = classes.chain(recovery.iter().map(|asked| asked.0)).max();
        let (meaning, action, remedy) = match worst {
            None | Some(Class::Information) => {
                return Conclusion::of(None, *is_current, "the card's Xids could not be read");
            }
            Some(Class::Unknown) => (
                "this version does not know how grave that is",
                NextAction::Retest,
                "Look it up in NVIDIA's Xid catalog, and run again.",
            ),
            Some(Class::Program) => (
                "a program faulted",
                NextAction::Retest,
                "Restart the worker and run again. If it comes back on this card alone, suspect the card.",
            ),
            Some(Class::Hardware) => (
                "a power cable or an NVLink has a fault",
                NextAction::Inspect,
                "Check the card's seating, power cables and NVLinks.",
            ),
            Some(Class::Reset) => ("it needs a reset", NextAction::ResetGpu, Kind::Xid.remedy()),
            Some(Class::Reboot) => (
                "the machine needs a restart",
                NextAction::Reboot,
                "Restart the machine. If it comes back, check the card's seating and power.",
            ),
        };
        let said = [
            (!codes.is_empty()).then(|| format!("reported Xid {}", listed(codes))),
            recovery.as_ref().map(|(_, asked)| format!("asks for the recovery action {asked}")),
        ];
        let said = Vec::from_iter(said.into_iter().flatten()).join(" and ");
        let mut finding =
            (run.finding(Kind::Xid, Some(gpu.place), format!("the driver {said}: {meaning}")))
                .remedy(remedy)
                .action(action)
                .text("xids", listed(codes));
        if worst <= Some(Class::Program) && !run.incidents.has_failed_work(gpu.place) {
            finding.severity = run.settings.severity_or(Kind::Xid, Severity::Warning);
        }
        Conclusion::Found(vec![finding])
    }
}
