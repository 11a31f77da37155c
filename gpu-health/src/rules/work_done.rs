//! `slow-gpu` and `no-progress` by work done, for a GPU that reports sound device times and yet
//! completes little. They clear no GPU: that is for the checks of device time and of stalls.

use std::collections::{BTreeMap, BTreeSet};

use clockwork_proto::ActionKind;

use super::{Case, Needs, Rule, Ruling, Stage};
use crate::{
    Conclusion, Evidence, Finding, Kind, NextAction,
    evidence::{DeviceTimes, LaneEvidence, Shortfall},
    lanes::{LANES, lane_name},
    peers::highest,
    text::{Nanos, counting},
};

pub(super) const SLOW: Rule = Rule::new(Kind::SlowGpu, Needs::Work, |it| judge(Kind::SlowGpu, it));
pub(super) const STALLED: Rule =
    Rule::new(Kind::NoProgress, Needs::Work, |it| judge(Kind::NoProgress, it));

/// In a health check, a host that holds up most of its cards has kept them from being tested.
pub(super) const STARVED_HOST: Rule = Rule::new(Kind::Incomplete, Needs::Nothing, |case| {
    let finding = |worker| {
        Finding::new("its cards waited on their host, which is short of CPU or was paused, so their speed could not be judged")
            .at(worker, None)
            .remedy("Stop what else runs on that host, or give the worker more cores, and run again.")
            .action(NextAction::Retest)
            .text("cause", "host-starved")
            .text("check", "host")
    };
    let findings = starved_hosts(case).into_iter().map(finding).collect();
    Ruling { findings, ..case.each(|_| Conclusion::NotApplicable) }
});

pub(crate) const WORK_DONE: &str = "work-done";
/// Over less, one pause of the host would decide.
const LEAST_HELD_NS: f64 = 1e9;

pub(super) fn starved_hosts<'a>(case: &Case<'a>) -> BTreeSet<&'a str> {
    if !case.standard.is_check() {
        return BTreeSet::new();
    }
    // A slow device also gets little done.
    let is_slow = |it: &DeviceTimes| {
        let limit_ns = it.profiled_ns as f64 * (1.0 + case.standard.slow_threshold);
        it.profiled_ns > 0 && it.times.is_some_and(|mean| mean.ns > limit_ns)
    };
    let mut hosts = BTreeMap::<_, (usize, usize)>::new();
    for (card, conclusion) in case.cards().zip(shortfalls(Kind::SlowGpu, case).cards) {
        let is_short = matches!(conclusion, Conclusion::Found(_)) && !card.has_failed_work;
        let (waiting, all) = hosts.entry(&*card.worker).or_default();
        *waiting += usize::from(is_short && !card.device_times.iter().any(is_slow));
        *all += usize::from(!case.was_idle(card));
    }
    hosts
        .into_iter()
        .filter(|&(_, (waiting, all))| 2 * waiting > all)
        .map(|(host, _)| host)
        .collect()
}

fn judge(kind: Kind, case: &Case) -> Ruling {
    let (mut ruling, starved) = (shortfalls(kind, case), starved_hosts(case));
    for (card, conclusion) in case.cards().zip(&mut ruling.cards) {
        if starved.contains(&*card.worker) {
            *conclusion = Conclusion::NotApplicable;
        }
    }
    ruling
}

fn shortfalls(kind: Kind, case @ &Case { standard, stage, .. }: &Case) -> Ruling {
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
