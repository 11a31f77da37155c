//! `link-degraded`: a card has not joined its NVSwitches, or its NVLinks count errors.

use super::{Needs, Rule, Stage};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, facts::FabricState, text::counting};

pub(super) const RULE: Rule =
    Rule::new(Kind::LinkDegraded, Needs::Facts, |case| case.each(|card| judge(card, case.stage)));

/// It clears no GPU: that is for the count of links that are up.
fn judge(card @ Evidence { facts, .. }: &Evidence, stage: Stage) -> Conclusion {
    // A virtual machine that is given a card or two may be given no fabric.
    let is_cut_off = card.machine_gpus <= 2 && facts.nvlinks_up.highest() <= Some(&0);
    let state = facts.fabric_state.last().filter(|&&state| match state {
        FabricState::Completed => false,
        FabricState::Failed => true,
        FabricState::NotStarted => stage == Stage::End && !is_cut_off,
        FabricState::InProgress => stage == Stage::End,
    });
    let fabric = state.map(|&state| {
        let action = if state == FabricState::Failed { NextAction::Inspect } else { NextAction::FixSoftware };
        Finding::new(format!("its NVLink fabric never came up: its state is {state}"))
            .remedy("Check that nvidia-fabricmanager is running and matches the driver, and read its log.")
            .action(action)
            .text("cause", "fabric")
            .text("fabric_state", state.to_string())
    });
    // As in DCGM, any replay or recovery is a fault.
    let errors = Some(facts.nvlink_errors.rise()).filter(|&count| count > 0).map(|count| {
        Finding::new(format!("its NVLinks had {} in the run", counting(count, "error")))
            .remedy("Check nvidia-smi nvlink -e, and the card's seating or bridges.")
            .text("cause", "nvlink-errors")
            .count("count", count)
    });
    Conclusion::found_or(fabric.into_iter().chain(errors), Conclusion::NotApplicable)
}
