//! `link-degraded`: an InfiniBand or RoCE port is down, slow or counting errors.
//!
//! Machines have spare ports, and ports for other uses at other rates. So a port is held only to its
//! own past, and to the port of the same name and adapter on like nodes.

use std::collections::{BTreeMap, HashMap};

use super::{Case, Needs, Rule, Ruling};
use crate::{
    Conclusion, Evidence, Finding, Kind, NextAction,
    evidence::PortEvidence,
    facts::{Link, PortState},
    peers::highest,
    text::counting,
};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, |case| Ruling {
    findings: faults(case),
    ..case.each(|_| Conclusion::NotApplicable)
});

/// InfiniBand allows one wrong bit in 10^12, which its tools round to 120 errors an hour.
const ERRORS_AN_HOUR: f64 = 120.0;
/// In a short run, a few may be chance.
const LEAST_ERRORS: f64 = 10.0;
const REMEDY: &str =
    "Check that port's cable, its transceivers and the switch's end, and its adapter's seating.";

/// What makes nodes alike: their cards' model, and how many they have.
pub(super) fn machine(node: &Evidence) -> (&str, usize) {
    (node.model(), node.machine_gpus)
}

/// The cards that speak for their machines' ports.
pub(super) fn nodes(cards: &[Evidence]) -> impl Iterator<Item = &Evidence> + Clone {
    cards.iter().filter(|card| !card.facts.rdma_ports.is_empty())
}

fn adapter(port: &PortEvidence) -> Option<&String> {
    port.adapter.last()
}

/// The ports of some like nodes.
#[derive(Default)]
struct Usual<'a> {
    /// How many each of them has active.
    counts: Vec<usize>,
    /// On how many of them each port is active, by its name and adapter.
    active: BTreeMap<(&'a str, Option<&'a String>), usize>,
}

impl<'a> Usual<'a> {
    fn of(cards: &'a [Evidence]) -> HashMap<(&'a str, usize), Self> {
        let mut all = HashMap::<_, Self>::new();
        for node in nodes(cards) {
            let usual = all.entry(machine(node)).or_default();
            let active = node.ports.iter().filter(|(_, port)| port.was_active());
            usual.counts.push(active.clone().count());
            active.for_each(|(name, port)| {
                *usual.active.entry((name, adapter(port))).or_default() += 1
            });
        }
        all.values_mut().for_each(|usual| usual.counts.sort_unstable());
        all
    }

    /// Those that half of them or more use and this node does not, unless it uses others instead.
    fn lacking(&self, node: &Evidence, whose: &str) -> Vec<Finding> {
        let (all, own) = (self.counts.len(), node.ports.values());
        if own.clone().filter(|port| port.was_active()).count() >= self.counts[all / 2] {
            return Vec::new();
        }
        let lacks = |(&(name, kind), &count): (&(&str, _), &usize)| {
            // A node with none of these adapters may be built otherwise.
            own.clone().find(|port| adapter(port) == kind).filter(|_| 2 * count >= all)?;
            let state = match node.ports.get(name) {
                Some(port) if port.was_active() || adapter(port) != kind => return None,
                Some(port) => describe(port),
                None => "is missing".into(),
            };
            let message = format!("{state}, and is active on {count} of {all} {whose}");
            Some(finding(name, "port-down", message))
        };
        self.active.iter().filter_map(lacks).collect()
    }
}

fn describe(port: &PortEvidence) -> String {
    match port.state.current() {
        None => "is gone".into(),
        Some(PortState::Down | PortState::Active) => "is down".into(),
        Some(state) => format!("waits for a subnet manager, in the state {state}"),
    }
}

fn finding(port: &str, cause: &str, what: String) -> Finding {
    let finding = Finding::new(format!("its port {port} {what}")).text("cause", cause);
    Finding { port: Some(port.into()), ..finding.remedy(REMEDY).action(NextAction::Inspect) }
}

/// At most one for each port.
pub(super) fn faults(case: &Case) -> Vec<Finding> {
    let peers = nodes(&case.fleet.cards).chain(nodes(&case.fleet.baseline));
    let ports = peers.flat_map(|node| {
        let active = node.ports.iter().filter(|(_, port)| port.was_active());
        active.map(move |(name, port)| ((machine(node), name, adapter(port)), port))
    });
    let best = |read: fn(&PortEvidence) -> Option<f64>| {
        highest(ports.clone().filter_map(|(key, port)| Some((key, read(port)?))))
    };
    let rates = best(|port| port.gbit_s.highest().copied());
    let widths = best(|port| Some(port.pcie.highest()?.width.into()));
    let generations = best(|port| Some(port.pcie.highest()?.generation.into()));
    let usual = [
        (Usual::of(&case.fleet.cards), "like nodes"),
        (Usual::of(&case.fleet.baseline), "nodes of the baseline"),
    ];

    let of_node = |node: &Evidence| {
        let lacking = usual
            .iter()
            .filter_map(|(all, whose)| Some(all.get(&machine(node))?.lacking(node, whose)));
        let hours = node.read_ns.map_or(0.0, |[from, to]| to.saturating_sub(from) as f64 / 3.6e12);
        let own =
            node.ports.iter().filter(|(_, port)| port.was_active()).filter_map(|(name, port)| {
                let key = (machine(node), name, adapter(port));
                let link = widths.get(&key).zip(generations.get(&key));
                let link = link.map(|(&width, &generation)| Link {
                    width: width as u32,
                    generation: generation as u32,
                });
                let (cause, what) = fault(port, rates.get(&key).copied(), link, hours)?;
                Some(finding(name, cause, what))
            });
        let all =
            lacking.flatten().chain(own).map(|it| (it.port.clone(), it.at(&node.worker, None)));
        BTreeMap::from_iter(all).into_values()
    };
    nodes(&case.fleet.cards).flat_map(of_node).collect()
}

/// Of a port that was active at some time.
fn fault(
    port: &PortEvidence,
    usual_rate: Option<f64>,
    usual_link: Option<Link>,
    hours: f64,
) -> Option<(&'static str, String)> {
    let rates = port.gbit_s.lowest().copied().zip(usual_rate.or(port.gbit_s.highest().copied()));
    let links = port.pcie.lowest().copied().zip(usual_link.or(port.pcie.highest().copied()));
    let dipped =
        port.state.first() == port.state.highest() && port.state.lowest() != port.state.highest();
    let (downs, errors) = (port.downs.rise().max(dipped.into()), port.errors.rise());
    Some(if !port.is_active() {
        ("port-down", format!("was active earlier in the run, and now {}", describe(port)))
    } else if downs > 0 {
        ("port-flaps", format!("went down {} in the run", counting(downs, "time")))
    } else if let Some((own, usual)) = rates.filter(|(own, usual)| own < usual) {
        ("port-rate", format!("runs at {own} Gb/s of {usual}"))
    } else if let Some((own, usual)) =
        links.filter(|(own, usual)| own.width < usual.width || own.generation < usual.generation)
    {
        ("port-pcie", format!("has a PCIe link of {own}, against {usual}"))
    } else if errors as f64 > LEAST_ERRORS.max(ERRORS_AN_HOUR * hours) {
        ("port-errors", format!("counted {} in the run", counting(errors, "error")))
    } else {
        return None;
    })
}
