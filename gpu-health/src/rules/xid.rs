//! `xid`: the driver reported an error, or asks for a card's recovery.

use std::collections::BTreeSet;

use super::{Case, Needs, Rule, Ruling};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, facts::Recovery};

pub(super) const RULE: Rule = Rule::new(Kind::Xid, Needs::Facts, judge);

/// From the mildest, by the immediate action in NVIDIA's Xid catalog.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Information,
    Unknown,
    Program,
    Imex,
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
        // About half of these events of Blackwell's NVLinks are to be ignored, and the code does not
        // tell which. The others are fatal in the kernel's log, or set a recovery action.
        144..=150 => Class::Information,
        54 | 74 => Class::Hardware,
        46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            Class::Reset
        }
        79 | 151 => Class::Reboot,
        _ => Class::Unknown,
    }
}

fn listed<'a>(cards: impl IntoIterator<Item = &'a Evidence>) -> String {
    let codes = BTreeSet::from_iter(cards.into_iter().flat_map(all).map(|(code, _)| code));
    Vec::from_iter(codes.iter().map(u32::to_string)).join(", ")
}

/// With those from the kernel's log, where earlier programs' faults are only information.
fn all(card: &Evidence) -> impl Iterator<Item = (u32, Class)> {
    let [earlier, fatal] = [&card.facts.earlier_xids, &card.facts.fatal_xids]
        .map(|track| track.last().into_iter().flat_map(|list| list.items.iter().copied()));
    let grave = |code| Some(class(code)).filter(|&it| it > Class::Program);
    (card.xids.iter().map(|&code| (code, class(code))))
        .chain(earlier.map(move |code| (code, grave(code).unwrap_or(Class::Information))))
        .chain(fatal.map(|code| (code, Class::Reset)))
}

fn judge(case: &Case) -> Ruling {
    let gravest = |card: &Evidence| all(card).map(|(_, class)| class).max();
    let is_harmless = |card: &Evidence| gravest(card) == Some(Class::Information);
    let note = case.count(is_harmless).map(|gpus| {
        let codes = listed(case.cards().filter(|card| is_harmless(card)));
        format!("{gpus} reported Xid {codes}, which is for information only")
    });
    Ruling { note, ..case.each(|card| conclude(card, gravest(card))) }
}

fn conclude(card: &Evidence, gravest: Option<Class>) -> Conclusion {
    let asked = card.facts.recovery_action.highest();
    let recovery = asked.filter(|&it| *it != Recovery::None);
    let worst = gravest.max(recovery.map(|asked| match asked {
        Recovery::Reboot | Recovery::SystemReboot => Class::Reboot,
        Recovery::Reset | Recovery::BusReset | Recovery::DrainP2p | Recovery::DrainAndReset => {
            Class::Reset
        }
        Recovery::RecoverImexDomain => Class::Imex,
        _ => Class::Unknown,
    }));
    let (meaning, action, remedy) = match worst {
        None | Some(Class::Information) => {
            let is_read = card.facts.xids.current().is_some_and(|list| list.is_whole);
            let why_not = "the card's Xids could not be read";
            return Conclusion::required(None, is_read && card.was_read_since_start, why_not);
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
        Some(Class::Imex) => (
            "its NVLink domain needs recovery",
            NextAction::FixSoftware,
            "Restart nvidia-imex on the domain's nodes, and run again.",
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
        gravest.map(|_| format!("reported Xid {}", listed([card]))),
        recovery.map(|asked| format!("asks for the recovery action {asked}")),
    ];
    let said = Vec::from_iter(said.into_iter().flatten()).join(" and ");
    let finding = Finding::new(format!("the driver {said}: {meaning}"))
        .remedy(remedy)
        .action(action)
        .text("xids", listed([card]));
    // The kernel's log does not show a reset, but the driver says whether one is still needed.
    let may_have_been_reset =
        worst == Some(Class::Reset) && card.xids.is_empty() && asked.is_some();
    let is_doubtful = worst <= Some(Class::Program) || may_have_been_reset;
    let is_minor = is_doubtful && recovery.is_none() && !card.has_failed_work;
    Conclusion::Found(vec![if is_minor { finding.minor() } else { finding }])
}
