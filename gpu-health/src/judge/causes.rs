//! One cause gives one finding: a cause hides its symptoms, but never a failure behind a warning.

use std::collections::{HashMap, HashSet};

use crate::{Finding, Kind, Severity, Standard, rules::WORK_DONE};

pub(super) fn without_symptoms(findings: Vec<Finding>, standard: &Standard) -> Vec<Finding> {
    let mut by_place = HashMap::<_, Vec<_>>::new();
    for finding in &findings {
        by_place.entry((finding.worker.as_deref(), finding.gpu)).or_default().push(finding);
    }
    // One card with a bad link or a low clock slows the all-reduce of its whole node.
    let slows_node = |it: &&Finding| {
        let is_cause = matches!(it.kind, Kind::LinkDegraded | Kind::Throttled)
            || (it.kind == Kind::BelowSpec
                && ["nvlink", "pcie"].iter().any(|test| it.says("cause", test)));
        is_cause && it.gpu.is_some() && it.severity == Severity::Failure
    };
    let slowed = HashSet::<_>::from_iter(findings.iter().filter(slows_node).map(|it| &it.worker));
    let is_symptom = |symptom: &&Finding| {
        if symptom.kind == Kind::BelowSpec && symptom.says("cause", "allreduce") {
            return slowed.contains(&symptom.worker);
        }
        let places = [symptom.gpu, None].map(|gpu| by_place.get(&(symptom.worker.as_deref(), gpu)));
        places
            .into_iter()
            .flatten()
            .flatten()
            .any(|cause| cause.severity >= symptom.severity && explains(cause, symptom, standard))
    };
    let mut kept: Vec<Finding> = Vec::new();
    // On a GPU, one model stands for all that show the same. A server's models each have their own.
    let mut places = HashMap::new();
    for finding in findings.iter().filter(|finding| !is_symptom(finding)) {
        let is_timing = matches!(finding.kind, Kind::SlowGpu | Kind::Drift | Kind::Interference);
        if finding.kind == Kind::NoProgress || (is_timing && !standard.workers.is_server()) {
            let key = (finding.kind, &finding.worker, finding.gpu);
            let index = *places.entry(key).or_insert(kept.len());
            if let Some(known) = kept.get_mut(index) {
                if finding.ratio() > known.ratio() {
                    *known = finding.clone();
                }
                continue;
            }
        }
        kept.push(finding.clone());
    }
    kept
}

fn explains(cause: &Finding, symptom: &Finding, standard: &Standard) -> bool {
    use Kind::*;
    let is_lack_of_work = |finding: &Finding| finding.says("cause", WORK_DONE);
    let is_same_work = cause.model == symptom.model
        && cause.evidence.get("action") == symptom.evidence.get("action");
    match (cause.kind, symptom.kind) {
        // The network's finding quotes the port's.
        (_, LinkDegraded) if symptom.port.is_some() && symptom.model.is_none() => {
            cause.model.is_some() && cause.message.ends_with(&symptom.message)
        }
        (Timeout | ActionErrors | Disconnect | Protocol | MissingGpu, NoProgress) => {
            // Errors and bad results say nothing of a lane that stands still.
            matches!(cause.kind, Timeout | Disconnect) || !symptom.says("cause", "stall")
        }
        // Only where timeouts are allowed, since they say more.
        (NoProgress, Timeout) => cause.severity > symptom.severity,
        (NoProgress, NoProgress) => is_lack_of_work(symptom) && !is_lack_of_work(cause),
        (NoProgress, SlowGpu) => is_lack_of_work(symptom) || is_lack_of_work(cause),
        (
            Timeout | ActionErrors | Disconnect | Throttled | Drift | Interference | SlowGpu,
            SlowGpu,
        ) if is_lack_of_work(symptom) => !is_lack_of_work(cause),
        (Throttled, Drift | SlowGpu) => symptom.says("action", "infer"),
        (MissingGpu | Xid, ActionErrors | Timeout) => cause.gpu.is_some(),
        (CorruptOutput | Xid, NoProgress) => !symptom.says("cause", "stall"),
        (CorruptOutput | MissingGpu | Xid, SlowGpu) => is_lack_of_work(symptom),
        (Throttled, BelowSpec) => symptom.model.is_some() && !symptom.says("unit", "GB/s"),
        (LinkDegraded, BelowSpec) => {
            symptom.says("reference", "peers")
                && symptom.says("cause", "pcie")
                && cause.evidence.contains_key("link")
        }
        (BelowSpec, SlowGpu) => cause.model == symptom.model,
        (Drift, SlowGpu) => is_same_work,
        (Interference, SlowGpu) if symptom.says("reference", "earlier") => is_same_work,
        (Interference, SlowGpu) => {
            is_same_work && symptom.ratio() / cause.ratio() <= 1.0 + standard.slow_threshold
        }
        _ => false,
    }
}
