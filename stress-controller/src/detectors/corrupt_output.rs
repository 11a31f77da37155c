//! `corrupt-output`, from what the [`Verifier`] compared.

use super::{
    checker::{Checker, Conclusion},
    records::{GpuRecord, Records},
    verifier::{EMPTY, NO_MAJORITY, UNLIKE_PEERS, Wrong},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    types::{Capabilities, Count, GpuId, SEEDED_INPUTS},
};

/// Each seeded input twice. Fewer would miss even a GPU that is often wrong.
const LEAST_CHECKS: u64 = 2 * SEEDED_INPUTS as u64;

pub(super) struct CorruptOutput;

impl Checker for CorruptOutput {
    fn kind(&self) -> Kind {
        Kind::CorruptOutput
    }

    fn obstacle(&self, settings: &Settings, _: &Capabilities) -> Option<&'static str> {
        settings.verify.is_none().then_some("it needs --verify")
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        // A server runs any model: one may ignore its input, and a fault is more likely a model's.
        let is_card = run.capabilities.has_profile;
        let by_gpu = run.verifier.iter().flat_map(|verifier| verifier.wrong_outputs(is_card));
        let mut findings = Vec::new();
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
                let message = format!("{} of {} checked outputs were {flaw}", Count(count), Count(checked));
                run.finding(Kind::CorruptOutput, Some(gpu.place), message)
                    .remedy(remedy)
                    .model(run.model_path(entry))
                    .count("checked", checked)
                    .count(key, count)
                    .text("cause", cause)
            }));
        }
        findings
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let checks = run.verifier.as_ref().map_or(0, |all| all.checks_of(GpuId(gpu.index as u32)));
        let why_not =
            "fewer than 16 outputs could be compared: raise --duration or --verify-budget";
        Conclusion::of(None, checks >= LEAST_CHECKS, why_not)
    }
}
