//! `ecc`: a row of memory waits to be remapped or could not be, or the SRAM is worn out.

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
};
use crate::report::{kind::Kind, next_action::NextAction};

const REPLACE: &str = "Take the card out of service, and send this report to its vendor.";
/// The gravest first.
const FLAGS: [(&str, &str, NextAction, &str); 3] = [
    ("remap_failed", "a bad row of its memory could not be remapped", NextAction::Replace, REPLACE),
    (
        "sram_threshold_exceeded",
        "its SRAM errors are over the vendor's threshold",
        NextAction::Replace,
        REPLACE,
    ),
    (
        "remap_pending",
        "a bad row of its memory waits to be remapped",
        NextAction::ResetGpu,
        "Reset the card (nvidia-smi -r), which remaps the row, and run again.",
    ),
];

#[derive(Default)]
pub(super) struct RowRemap(Vec<Flags>);

#[derive(Default)]
struct Flags {
    raised: [bool; FLAGS.len()],
    is_current: bool,
    /// Cards before Ampere remap no rows.
    is_too_old: bool,
}

impl Checker for RowRemap {
    fn kind(&self) -> Kind {
        Kind::Ecc
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (flags, facts) = (slot(&mut self.0, gpu.index()), Facts(facts));
        for (raised, (key, ..)) in flags.raised.iter_mut().zip(FLAGS) {
            if !*raised && facts.count(key) > Some(0) {
                (*raised, run.has_news) = (true, true);
            }
        }
        // Only newer drivers tell of the SRAM, so its silence leaves the rest tested.
        flags.is_current = facts.count("remap_failed").and(facts.count("remap_pending")).is_some();
        flags.is_too_old |= facts.number("compute_capability").is_some_and(|family| family < 8.0);
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let flags = &self.0[gpu.index];
        let raised = FLAGS.into_iter().zip(flags.raised).find(|&(_, is_raised)| is_raised);
        let finding = raised.map(|((key, message, action, remedy), _)| {
            (run.finding(Kind::Ecc, Some(gpu.place), message.into()))
                .remedy(remedy)
                .action(action)
                .text("cause", key.replace('_', "-"))
        });
        let why_not = "its row remaps could not be read";
        match flags.is_too_old && finding.is_none() {
            true => Conclusion::NotApplicable,
            false => Conclusion::of(finding, flags.is_current, why_not),
        }
    }
}
