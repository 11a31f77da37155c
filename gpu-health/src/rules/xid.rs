//! `xid`: the driver reported an error, or asks for a card's recovery.

use std::collections::BTreeSet;

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, facts::Recovery, text::counting};

pub(super) const RULE: Rule = Rule::new(Kind::Xid, Needs::Facts, judge);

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
        14 | 37 | 38 | 43 | 44 | 63 | 66 | 67 | 92 | 93 | 106..=108 | 121 | 137 | 141 | 157 => {
            Class::Information
        }
        // These follow another, and are quoted beside it.
        45 | 154 => Class::Information,
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 69 | 94 => Class::Program,
        54 | 74 | 144..=150 => Class::Hardware,
        46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            Class::Reset
        }
        79 | 151 => Class::Reboot,
        _ => Class::Unknown,
    }
}

fn listed<'a>(codes: impl IntoIterator<Item = &'a u32>) -> String {
    Vec::from_iter(codes.into_iter().map(u32::to_string)).join(", ")
}

fn judge(case: &Case) -> Ruling {
    let gravest = |card: &Evidence| card.xids.iter().map(|&code| class(code)).max();
    let harmless = case.cards().filter(|card| gravest(card) == Some(Class::Information));
    let codes = BTreeSet::from_iter(harmless.clone().flat_map(|card| &card.xids));
    let note = (!codes.is_empty()).then(|| {
        let gpus = counting(harmless.count() as u64, "GPU");
        format!("{gpus} reported Xid {}, which is for information only", listed(codes))
    });
    Ruling { note, ..case.each(|card| conclude(card, gravest(card))) }
}

fn conclude(card: &Evidence, gravest: Option<Class>) -> Conclusion {
    let recovery = card.facts.recovery_action.highest().filter(|&it| *it != Recovery::None);
    let worst = gravest.max(recovery.map(|asked| match asked {
        Recovery::Reboot => Class::Reboot,
        Recovery::Reset | Recovery::DrainP2p | Recovery::DrainAndReset => Class::Reset,
        _ => Class::Unknown,
    }));
    let (meaning, action, remedy) = match worst {
        None | Some(Class::Information) => {
            let is_read = card.facts.xids.current().is_some_and(|list| list.is_whole);
            let why_not = "the card's Xids could not be read";
            return Conclusion::of(None, is_read && card.was_read_since_start, why_not);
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
        (!card.xids.is_empty()).then(|| format!("reported Xid {}", listed(&card.xids))),
        recovery.map(|asked| format!("asks for the recovery action {asked}")),
    ];
    let said = Vec::from_iter(said.into_iter().flatten()).join(" and ");
    let finding = Finding::new(format!("the driver {said}: {meaning}"))
        .remedy(remedy)
        .action(action)
        .text("xids", listed(&card.xids));
    let is_minor = worst <= Some(Class::Program) && !card.has_failed_work;
    Conclusion::Found(vec![if is_minor { finding.minor() } else { finding }])
}
