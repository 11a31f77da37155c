//! `corrupt-output`, from what the verifier compared and from the burn-in tests' own checks.

use super::{
    checker::{Checker, Conclusion},
    records::{GpuRecord, Records},
    verifier::{EMPTY, NO_MAJORITY, UNLIKE_PEERS, Wrong},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind, next_action::NextAction},
    settings::{Level, Settings, Test},
    types::{Capabilities, Count, GpuId, SEEDED_INPUTS},
};

/// Each seeded input twice. Fewer would miss even a GPU that is often wrong.
const LEAST_CHECKS: u64 = 2 * SEEDED_INPUTS as u64;

pub(super) struct CorruptOutput;

/// What the burn-in tests left out. A card may lack any of them but that of its memory.
fn unchecked(gpu: &GpuRecord, run: &Records) -> Option<String> {
    for (test, record) in gpu.tests().filter(|(_, record)| !record.has_run()) {
        match &record.skipped {
            Some(_) if test != Test::Memory && gpu.has_burned() => {}
            Some(why) => return Some(format!("{} was skipped: {why}", test.name())),
            None => return Some(format!("{} gave no result", test.name())),
        }
    }
    let is_partial =
        run.settings.level >= Some(Level::Standard) && gpu.burns.memory_passes < Some(1);
    is_partial.then(|| "no whole pass over the memory was reported: raise --duration".into())
}

impl Checker for CorruptOutput {
    fn kind(&self) -> Kind {
        Kind::CorruptOutput
    }

    fn obstacle(&self, settings: &Settings, _: &Capabilities) -> Option<&'static str> {
        (settings.verify.is_none() && !settings.has_tests()).then_some("it needs --verify")
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        // A server runs any model: one may ignore its input, and a fault is more likely a model's.
        let is_card = run.capabilities.has_profile;
        let by_gpu = run.verifier.iter().flat_map(|verifier| verifier.wrong_outputs(is_card));
        let mut findings = run.incidents.findings(Kind::CorruptOutput, run);
        for (gpu, models) in run.gpus.iter().zip(by_gpu) {
            let mut models = Vec::from_iter(models);
            if is_card {
                models
                    .sort_by_key(|(_, wrong)| (wrong.flaw == NO_MAJORITY, u64::MAX - wrong.count));
                models.truncate(1);
            }
            findings.extend(models.into_iter().map(|(entry, Wrong { flaw, count, checked })| {
                let (key, cause) = match flaw {
                    NO_MAJORITY => ("disputed", "no-majority"),
                    _ => ("wrong", "wrong-output"),
                };
                let remedy = match flaw {
                    NO_MAJORITY => "Run again with a third GPU to break the tie. For unlike cards, set a tolerance.",
                    EMPTY => "If the model rightly finds nothing in random data, give it real requests with --input.",
                    _ if !is_card => "Run that model alone with one Infer at a time. If dynamic batching changes its rounding, set a tolerance.",
                    UNLIKE_PEERS => Kind::CorruptOutput.remedy(),
                    _ => "Take the GPU out of service and test its memory.",
                };
                let action = match flaw {
                    NO_MAJORITY => NextAction::Retest,
                    _ if flaw == EMPTY || !is_card => NextAction::FixSoftware,
                    _ => NextAction::Replace,
                };
                let message = format!("{} of {} checked outputs were {flaw}", Count(count), Count(checked));
                run.finding(Kind::CorruptOutput, Some(gpu.place), message)
                    .remedy(remedy)
                    .action(action)
                    .model(run.model_path(entry))
                    .count("checked", checked)
                    .count(key, count)
                    .text("cause", cause)
            }));
        }
        findings
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if let Some(verifier) = run.verifier.as_ref().filter(|_| run.capabilities.is_llm) {
            return verifier.quizzes(gpu.index).conclude(gpu, run);
        }
        if run.has_tests {
            if let Some(why) = unchecked(gpu, run) {
                return Conclusion::NotTested(why.into());
            }
            let has_others = gpu.tests().count() < run.settings.models.len();
            if !has_others || run.settings.verify.is_none() || run.settings.level.is_some() {
                return Conclusion::Passed;
            }
        }
        let checks = run.verifier.as_ref().map_or(0, |all| all.checks_of(GpuId(gpu.index as u32)));
        let why_not =
            "fewer than 16 outputs could be compared: raise --duration or --verify-budget";
        Conclusion::of(None, checks >= LEAST_CHECKS, why_not)
    }

    /// An LLM server is held only to its own answers.
    fn spans_fleet(&self, run: &Records) -> bool {
        !run.capabilities.is_llm
    }

    fn settled(&self, run: &Records) -> Vec<Finding> {
        run.incidents.findings(Kind::CorruptOutput, run)
    }
}
