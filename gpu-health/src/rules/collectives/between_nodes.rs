//! `network`: names the node, the port or the switch that the bad pairs have in common.

use std::collections::{BTreeSet, HashMap};

use super::{conclude, describe, on_every_node};
use crate::{
    Case, Finding, Kind, NextAction, Rate, Test,
    collective::{
        SOCKETS,
        blame::Blame,
        nodes::{LEAST_SHARE, LikeNodes, Node},
    },
    evidence::{Trial, With},
    finding::UNDECIDED,
    rules::ports,
    text::counting,
};

const TEST: Test = Test::Network;
const NAMED_NODES: usize = 4;
const NAMED_GROUPS: usize = 3;
const NODE_REMEDY: &str =
    "Check that node's ports, cables and adapters (ibstat), and the switch's ends of them.";
const PAIR_REMEDY: &str = "Check both nodes again together with others that are known to be sound.";
const SWITCH_REMEDY: &str = "Check the switches between those groups and their uplinks. A fabric that is oversubscribed by design shows the same.";
const FLEET_REMEDY: &str = "Run it again with NCCL_DEBUG=INFO, and then on each half of the fleet.";
const SOCKETS_REMEDY: &str = "Install libibverbs and the adapter's provider or NCCL plugin, and let the worker open /dev/infiniband. If sockets are meant, set NCCL_IB_DISABLE=1.";

/// Each node's first fault of a port.
type PortFaults<'a> = HashMap<&'a str, &'a Finding>;

pub(super) fn findings(case: &Case) -> Vec<Finding> {
    let all = LikeNodes::all(case.fleet, case.standard, TEST);
    let faults = if all.is_empty() { Vec::new() } else { ports::faults(case) };
    let faults: PortFaults =
        faults.iter().rev().filter_map(|it| Some((it.worker.as_deref()?, it))).collect();
    let has_rdma =
        ports::nodes(&case.fleet.cards).filter(|it| it.ports.values().any(|port| port.is_active()));
    let has_rdma = BTreeSet::from_iter(has_rdma.map(|node| &*node.worker));
    let of_like = |like: &LikeNodes| {
        let sockets = sockets(like, &has_rdma);
        // That is why such a node is slow.
        let is_explained = |it: &Finding| {
            it.kind == Kind::BelowSpec && sockets.iter().any(|cause| cause.worker == it.worker)
        };
        let mut findings = pairs(like, &faults);
        findings.retain(|it| !is_explained(it));
        findings.into_iter().chain(sockets).chain(whole_fleet(like))
    };
    all.iter().flat_map(of_like).collect()
}

fn pairs(like: &LikeNodes, faults: &PortFaults) -> Vec<Finding> {
    let (meetings, places) = (like.meetings(), like.places());
    let blame = Blame::of(&meetings);
    let is_alike = like.nodes.len() > 2 && !(0..like.nodes.len()).any(|it| blame.has_passed(it));
    let (mut findings, mut across) = (Vec::new(), Vec::new());
    for (place, &node) in like.nodes.iter().enumerate() {
        let mut bad = Vec::new();
        for trial in node.trials().filter(|it| !it.reaches(like.least())) {
            match trial.partner().and_then(|partner| places.get(partner)) {
                Some(&partner) if blame.is_at_fault(partner) => {}
                Some(&partner) if blame.are_apart(place, partner) && !blame.is_at_fault(place) => {
                    across.push(trial)
                }
                _ => bad.push(trial),
            }
        }
        let finding = match blame.is_at_fault(place) {
            true if !bad.is_empty() => Some(at_fault(node, &bad, like, faults)),
            _ => undecided(node, bad, like, faults, is_alike),
        };
        findings.extend(finding.map(|it| it.at(node.name(), None)));
    }
    findings.extend((!across.is_empty()).then(|| switch(&blame.divided_groups(), &across, like)));
    findings
}

fn partners<'a>(trials: &[&'a Trial]) -> BTreeSet<&'a str> {
    trials.iter().filter_map(|trial| trial.partner()).collect()
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(NAMED_NODES);
    let named = Vec::from_iter(names.take(NAMED_NODES)).join(", ");
    if more > 0 { format!("{named} and {more} more") } else { named }
}

fn at_fault(node: Node, bad: &[&Trial], like: &LikeNodes, faults: &PortFaults) -> Finding {
    let (partners, good) =
        (partners(bad), node.trials().filter(|it| it.reaches(like.least())).count());
    let whom = match (partners.len(), good) {
        (1, 0) => format!("with {}", listed(partners.iter().copied())),
        (count, 0) => format!("with each of {count} partners"),
        (count, _) => format!(
            "in {} of {} trials, with {}",
            bad.len(),
            bad.len() + good,
            counting(count as u64, "partner")
        ),
    };
    let mut finding = conclude(describe(TEST, bad, like), &whom, like).remedy(NODE_REMEDY);
    finding = finding.text("partners", listed(partners.into_iter()));

    let best = node.rails().filter_map(|(_, trial)| trial.gb_s).fold(0.0, f64::max);
    let bad_rails = Vec::from_iter(node.rails().filter(|(_, it)| !it.reaches(LEAST_SHARE * best)));
    if (1..node.rails().count()).contains(&bad_rails.len()) {
        let gpus = Vec::from_iter(bad_rails.iter().map(|(gpu, _)| gpu.to_string())).join(", ");
        let ports =
            BTreeSet::from_iter(bad_rails.iter().flat_map(|(_, it)| &it.ports).map(String::as_str));
        finding.message += &format!("; card by card, only through GPU {gpus}");
        finding.port = ports.first().filter(|_| ports.len() == 1).map(|&port| port.into());
        if !ports.is_empty() {
            finding.message += &format!(" ({})", listed(ports.into_iter()));
        }
        finding = finding.text("rail_gpus", gpus);
    }
    if let Some(fault) = faults.get(node.name()) {
        finding.message += &format!("; {}", fault.message);
        finding.port.clone_from(&fault.port);
    }
    finding
}

/// For bad trials that the other pairs do not explain.
fn undecided(
    node: Node,
    mut bad: Vec<&Trial>,
    like: &LikeNodes,
    faults: &PortFaults,
    is_alike: bool,
) -> Option<Finding> {
    let has_bad_port = faults.contains_key(node.name());
    // A bad port tells which end it was, and so does a wrong copy of a sum that was right elsewhere.
    let is_partners = |trial: &Trial| {
        (trial.is_wrong_elsewhere && trial.wrong_on.is_empty())
            || (!has_bad_port && trial.partner().is_some_and(|it| faults.contains_key(it)))
    };
    bad.retain(|trial| is_alike || !is_partners(trial));
    let finding = describe(TEST, &bad, like);
    let has_passed = node.trials().any(|it| it.reaches(like.least()));
    // One slow trial among good ones may have met other traffic.
    if bad.len() <= usize::from(finding.kind == Kind::BelowSpec && has_passed) {
        return None;
    }
    let is_own = |it: &&Trial| !it.wrong_on.is_empty() && !it.is_wrong_elsewhere;
    let whom = format!("with {}", listed(partners(&bad).into_iter()));
    let mut finding = conclude(finding, &whom, like).remedy(PAIR_REMEDY).action(NextAction::Retest);
    if is_alike {
        finding = on_every_node(finding, like);
    } else if has_bad_port {
        return Some(at_fault(node, &bad, like, faults));
    } else if bad.iter().any(is_own) {
        finding.message += "; only this node's copy of the sum was wrong";
        return Some(finding.remedy(NODE_REMEDY).action(NextAction::Inspect));
    } else {
        finding.message += "; it cannot be told whether this node, its partner or the way between them is at fault";
    }
    Some(finding.text("blame", UNDECIDED))
}

fn switch(groups: &[Vec<usize>], across: &[&Trial], like: &LikeNodes) -> Finding {
    let group = |members: &Vec<usize>| {
        format!("({})", listed(members.iter().map(|&it| like.nodes[it].name())))
    };
    let mut named = Vec::from_iter(groups.iter().take(NAMED_GROUPS).map(group));
    named.extend(
        (groups.len() > NAMED_GROUPS).then(|| format!("{} more", groups.len() - NAMED_GROUPS)),
    );
    let whom = format!("in every pair across the groups {}", named.join(" and "));
    let mut finding = conclude(describe(TEST, across, like), &whom, like);
    finding.message += "; pairs within each group passed, which points to a switch and to no node";
    finding.remedy(SWITCH_REMEDY).text("cause", "switch")
}

fn sockets(like: &LikeNodes, has_rdma: &BTreeSet<&str>) -> Vec<Finding> {
    let fell_back = |node: &&Node| {
        let is_sockets = |it: &Trial| it.transport.as_deref() == Some(SOCKETS) && !it.is_forced;
        has_rdma.contains(node.name()) && node.trials().any(is_sockets)
    };
    let nodes = Vec::from_iter(like.nodes.iter().filter(fell_back));
    let finding = |node: &&Node| {
        let finding =
            Finding::new("NCCL fell back to sockets, though the node has an active RDMA port");
        let finding =
            finding.action(NextAction::FixSoftware).model(TEST.model()).text("cause", "sockets");
        let finding =
            if nodes.len() == like.nodes.len() { on_every_node(finding, like) } else { finding };
        Finding { kind: Kind::LinkDegraded, ..finding.remedy(SOCKETS_REMEDY).at(node.name(), None) }
    };
    nodes.iter().map(finding).collect()
}

fn fleet_trial<'a>(like: &LikeNodes<'a>) -> Option<(usize, &'a Trial)> {
    like.nodes.iter().flat_map(|node| &node.seen.trials).find_map(|trial| match trial.with {
        With::Fleet(nodes) => Some((nodes, trial)),
        _ => None,
    })
}

/// Its rate depends on the size of the fleet, so only its sums are judged.
fn whole_fleet(like: &LikeNodes) -> Option<Finding> {
    let (nodes, trial) = fleet_trial(like).filter(|(_, trial)| !trial.reaches(0.0))?;
    let whom = format!("over {nodes} nodes at once, which had all passed in pairs");
    let finding =
        conclude(describe(TEST, &[trial], like), &whom, like).text("cause", "whole-fleet");
    Some(finding.remedy(FLEET_REMEDY).action(NextAction::Retest))
}

/// What was seen and is no finding.
pub(super) fn note(case: &Case) -> Option<String> {
    let mut notes = Vec::new();
    for like in LikeNodes::all(case.fleet, case.standard, TEST) {
        if let Some((nodes, Trial { gb_s: Some(rate), .. })) = fleet_trial(&like) {
            notes.push(format!(
                "all-reduce over {nodes} nodes at once reached {} GB/s",
                Rate::spell(*rate)
            ));
        }
        let meetings = like.meetings();
        let blame = Blame::of(&meetings);
        let is_once = |&place: &usize| {
            let open =
                Vec::from_iter(blame.unexplained(place).filter(|&it| !blame.are_apart(place, it)));
            let bad = meetings[place].iter().filter(|it| !it.is_good && open.contains(&it.partner));
            blame.has_passed(place) && bad.count() == 1
        };
        let once =
            Vec::from_iter((0..like.nodes.len()).filter(is_once).map(|it| like.nodes[it].name()));
        if !once.is_empty() {
            notes.push(format!(
                "{} each had one bad trial of the network, which did not recur",
                listed(once.into_iter())
            ));
        }
        if like.nodes.len() == 2
            && like.usual.is_some()
            && like.floor.is_none()
            && !like.has_baseline
        {
            notes.push("two nodes make one pair, so nothing says how fast the network should be; --baseline or --floors would".into());
        }
    }
    notes.into_iter().reduce(|all, one| all + "; " + &one)
}
