//! `slow-gpu` and `no-progress` by work done, for a GPU that reports sound device times and yet
//! completes little. They clear no GPU: that is for the checks of device time and of stalls.

use clockwork_proto::ActionKind;

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{
    Conclusion, Evidence, Finding, Kind,
    evidence::{LaneEvidence, Shortfall},
    lanes::{LANES, lane_name},
    peers::highest,
    text::{Nanos, counting},
};

pub(super) const SLOW: Rule = Rule::new(Kind::SlowGpu, Needs::Work, |it| judge(Kind::SlowGpu, it));
pub(super) const STALLED: Rule =
    Rule::new(Kind::NoProgress, Needs::Work, |it| judge(Kind::NoProgress, it));

pub(crate) const WORK_DONE: &str = "work-done";
/// Over less, one pause of the host would decide.
const LEAST_HELD_NS: f64 = 1e9;

fn judge(kind: Kind, case @ &Case { standard, stage, .. }: &Case) -> Ruling {
    let best = highest(case.cards().flat_map(|card| {
        let pace = |lane| Some(((card.model(), lane), card.lanes[lane].work.pace()?));
        LANES.into_iter().filter_map(pace)
    }));
    let is_judged = |&lane: &ActionKind| {
        !standard.workers.is_server()
            || (lane == ActionKind::Infer && kind == Kind::SlowGpu && !standard.is_open_loop)
    };
    let finding = |card: &Evidence, lane| {
        let LaneEvidence { work, longest_ns, slow, stalled, .. } = card.lanes[lane];
        let episode = if kind == Kind::SlowGpu { slow } else { stalled };
        let is_enough = stage > Stage::Interval && work.held_ns() >= LEAST_HELD_NS;
        let peers_pace = best.get(&(card.model(), lane)).copied();
        let overall = work.shortfall(kind, longest_ns, peers_pace, standard).filter(|_| is_enough);
        Some(describe(episode.map(|it| it.worst).or(overall)?, lane).during(episode))
    };
    case.each(|card| {
        let findings = LANES.into_iter().filter(is_judged).filter_map(|lane| finding(card, lane));
        Conclusion::found_or(findings, Conclusion::NotApplicable)
    })
}

fn describe(Shortfall { work, share, is_against_peers }: Shortfall, lane: ActionKind) -> Finding {
    let (whose, reference) = match is_against_peers {
        true => ("like GPUs do", "peers"),
        false => ("its profile promises", "profile"),
    };
    let message = format!(
        "it completed {} in {} with work waiting, which is {:.1}% of what {whose}",
        counting(work.count as u64, lane_name(lane)),
        Nanos(work.held_ns()),
        100.0 * share
    );
    Finding::new(message)
        .remedy("Look for what holds the worker up between actions: a starved or swapping host, or a stuck lock.")
        .text("cause", WORK_DONE)
        .text("action", lane_name(lane).to_lowercase())
        .text("reference", reference)
        .count("count", work.count as i64)
        .number("share", share)
}
