//! `slow-gpu` by device time: over the profile, or over that of the best like GPUs.

use clockwork_proto::ActionKind;

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{
    Conclusion, Evidence, Kind,
    evidence::{DeviceTimes, Slowness, Task},
    peers::lowest,
    text::counting,
};

pub(super) const RULE: Rule = Rule::new(Kind::SlowGpu, Needs::Work, judge);

fn judge(case: &Case) -> Ruling {
    // Each at its slowest plausible, so that a lucky mean sets no standard.
    let best = lowest(case.peers().flat_map(|card| {
        let times = card.device_times.iter().filter_map(|it| Some((it.task, it.times?)));
        times.map(|(task, mean)| ((card.model(), task), mean.ns + mean.margin()))
    }));
    let peers_ns = |card: &Evidence, task| best.get(&(card.model(), task)).copied();
    let is_lone = |card: &&Evidence| {
        card.device_times.iter().any(|it| it.profiled_ns != 0)
            && card.device_times.iter().all(|it| peers_ns(card, it.task).is_none())
    };
    let lone = case.cards().filter(is_lone).count() as u64;
    let note = (lone > 0 && !case.standard.is_check()).then(|| format!(
        "{} had no like GPU at work beside it, and so is held only to its own profile: a card that was already slow when it was profiled would pass",
        counting(lone, "GPU")
    ));
    Ruling { note, ..case.each(|card| conclude(card, |task| peers_ns(card, task), case)) }
}

fn conclude(card: &Evidence, peers_ns: impl Fn(Task) -> Option<f64>, case: &Case) -> Conclusion {
    if case.standard.workers.is_server() {
        return Conclusion::NotApplicable;
    }
    let (threshold, mut findings) = (case.standard.slow_threshold, Vec::new());
    let mut lack = Some("it gave too few device times: raise --duration");
    for &DeviceTimes { task, profiled_ns, times, episode } in &card.device_times {
        let Some(mean) = times else { continue };
        let overall = Slowness::of(mean, profiled_ns, peers_ns(task));
        if task.is_infer == (case.main_lane == ActionKind::Infer) {
            lack = lack.and(match overall {
                None => Some("it has neither a profile nor a like GPU to be held to"),
                Some(_) if mean.margin() > threshold * mean.ns => {
                    Some("its times vary too much for so few: raise --duration")
                }
                Some(_) => None,
            });
        }
        let overall = overall.filter(|Slowness { excess, .. }| {
            case.stage > Stage::Interval
                && excess.ratio() > 1.0 + threshold
                && excess.ns - mean.margin() > excess.reference_ns
        });
        findings.extend(episode.map(|it| it.worst).or(overall).map(|slow| {
            let (against, reference) = match slow.is_against_peers {
                true => ("against {} on like GPUs", "peers"),
                false => ("against {} in its profile", "profile"),
            };
            let finding = slow.excess.of_task(task, against, case.standard);
            finding.text("reference", reference).during(episode)
        }));
    }
    match lack {
        // Its speed is judged by the tests' rates.
        Some(_) if card.has_only_burned() || case.standard.is_check() => {
            Conclusion::found_or(findings, Conclusion::NotApplicable)
        }
        _ => Conclusion::of(findings, lack.is_none(), lack.unwrap_or_default()),
    }
}
