//! `ecc`: a row of memory waits to be remapped or could not be, or the SRAM is worn out.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, facts::Capability};

pub(super) const RULE: Rule = Rule::new(Kind::Ecc, Needs::Facts, |case| case.each(judge));

fn judge(card @ Evidence { facts, .. }: &Evidence) -> Conclusion {
    let replace =
        (NextAction::Replace, "Take the card out of service, and send this report to its vendor.");
    let reset = (
        NextAction::ResetGpu,
        "Reset the card (nvidia-smi -r), which remaps the row, and run again.",
    );
    // The gravest first.
    let flags = [
        (
            &facts.remap_failed,
            "remap-failed",
            "a bad row of its memory could not be remapped",
            replace,
        ),
        (
            &facts.sram_threshold_exceeded,
            "sram-threshold-exceeded",
            "its SRAM errors are over the vendor's threshold",
            replace,
        ),
        (
            &facts.remap_pending,
            "remap-pending",
            "a bad row of its memory waits to be remapped",
            reset,
        ),
    ];
    let raised = flags.into_iter().find(|(flag, ..)| flag.highest() == Some(&true));
    let finding = raised.map(|(_, cause, message, (action, remedy))| {
        Finding::new(message).remedy(remedy).action(action).text("cause", cause)
    });
    // Cards before Ampere remap no rows, nor do those with no ECC, and MIG hides the remaps.
    let is_old = facts.compute_capability.last().is_some_and(|&it| it < Capability(8, 0));
    let has_none = is_old
        || card.is_mig()
        || facts.ecc_uncorrected.is_empty()
        || !facts.retired_pages.is_empty();
    if has_none && facts.remap_pending.is_empty() {
        return Conclusion::found_or(finding, Conclusion::NotApplicable);
    }
    // Only newer drivers tell of the SRAM, so its silence leaves the rest tested.
    let is_current = facts.remap_failed.current().and(facts.remap_pending.current()).is_some();
    Conclusion::of(finding, is_current, "its row remaps could not be read")
}
