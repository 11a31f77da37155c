//! `corrupt-output`, from the votes.

use gpu_health::{Evidence, Finding, Kind, NextAction, Standard, text::Count};

use super::{EMPTY, NO_MAJORITY, UNLIKE_PEERS, Verifier, Wrong};

impl Verifier {
    pub(in crate::detectors) fn findings(
        &self,
        cards: &[Evidence],
        standard: &Standard,
    ) -> Vec<Finding> {
        // A server runs any model: one may ignore its input, and a fault is more likely a model's.
        let (is_card, mut findings) = (!standard.workers.is_server(), Vec::new());
        for (card, models) in cards.iter().zip(self.wrong_outputs(is_card)) {
            let mut models = Vec::from_iter(models);
            if is_card {
                models
                    .sort_by_key(|(_, wrong)| (wrong.flaw == NO_MAJORITY, u64::MAX - wrong.count));
                models.truncate(1);
            }
            findings.extend(models.into_iter().map(|(entry, wrong)| {
                let finding = describe(wrong, is_card).model(standard.model(entry));
                standard.complete(Kind::CorruptOutput, finding.at(&card.worker, Some(card.gpu)))
            }));
        }
        findings
    }
}

fn describe(Wrong { flaw, count, checked }: Wrong, is_card: bool) -> Finding {
    let (key, cause) = match flaw {
        NO_MAJORITY => ("disputed", "no-majority"),
        _ => ("wrong", "wrong-output"),
    };
    let (action, remedy) = match flaw {
        NO_MAJORITY => (
            NextAction::Retest,
            "Run again with a third GPU to break the tie. For unlike cards, set a tolerance.",
        ),
        EMPTY => (
            NextAction::FixSoftware,
            "If the model rightly finds nothing in random data, give it real requests with --input.",
        ),
        _ if !is_card => (
            NextAction::FixSoftware,
            "Run that model alone with one Infer at a time. If dynamic batching changes its rounding, set a tolerance.",
        ),
        UNLIKE_PEERS => (
            NextAction::Replace,
            "Take the GPU out of service and test its memory. For unlike cards, set a tolerance.",
        ),
        _ => (NextAction::Replace, "Take the GPU out of service and test its memory."),
    };
    Finding::new(format!("{} of {} checked outputs were {flaw}", Count(count), Count(checked)))
        .remedy(remedy)
        .action(action)
        .count("checked", checked)
        .count(key, count)
        .text("cause", cause)
}
