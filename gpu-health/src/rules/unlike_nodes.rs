//! `config-mismatch`: a node's IOMMU, GPUDirect or RDMA is set up unlike that of most like nodes.

use std::collections::BTreeMap;

use super::{
    Case, Needs, Rule, Ruling,
    ports::{machine, nodes},
};
use crate::{
    Conclusion, Evidence, Finding, Kind,
    facts::{GpuDirect, Iommu},
    text::counting,
};

pub(super) const RULE: Rule = Rule::new(Kind::ConfigMismatch, Needs::Facts, judge);

type Read = fn(&Evidence) -> Option<String>;

/// Each with its cause and its name.
const COMPARED: [(&str, &str, Read); 3] =
    [("iommu", "IOMMU", iommu), ("gpudirect", "GPUDirect RDMA", gpudirect), ("rdma", "RDMA", rdma)];

fn iommu(node: &Evidence) -> Option<String> {
    node.facts.iommu.last().map(Iommu::to_string)
}

/// It matters only where there is a port to use it.
fn gpudirect(node: &Evidence) -> Option<String> {
    let means = node.facts.gpudirect.last().filter(|_| !node.ports.is_empty())?;
    Some(if *means == GpuDirect::Unavailable { "unavailable" } else { "possible" }.into())
}

fn rdma(node: &Evidence) -> Option<String> {
    Some(if node.ports.is_empty() { "absent" } else { "present" }.into())
}

fn judge(case: &Case) -> Ruling {
    let mut findings = Vec::new();
    for (cause, name, read) in COMPARED {
        let mut counts = BTreeMap::<_, BTreeMap<String, usize>>::new();
        for node in nodes(&case.fleet.cards).chain(nodes(&case.fleet.baseline)) {
            let counts = counts.entry(machine(node)).or_default();
            read(node).into_iter().for_each(|value| *counts.entry(value).or_default() += 1);
        }
        findings.extend(nodes(&case.fleet.cards).filter_map(|node| {
            let counts = &counts[&machine(node)];
            let is_worse = |value: &str| matches!(value, "translated" | "unavailable" | "absent");
            let (usual, count) =
                counts.iter().max_by_key(|&(value, count)| (count, !is_worse(value)))?;
            let (own, all) =
                (read(node).filter(|own| own != usual)?, counts.values().sum::<usize>());
            let message =
                format!("its {name} is {own}, against {usual} on {count} of {all} like nodes");
            let finding = Finding::new(message).text("cause", cause).text("value", own);
            Some(finding.text("usual", usual).at(&node.worker, None))
        }));
    }
    Ruling { findings, note: overview(case), ..case.each(|_| Conclusion::NotApplicable) }
}

/// How the nodes that have ports are set up. A check shows it even if all are alike.
fn overview(case: &Case) -> Option<String> {
    let mut counts = BTreeMap::<String, u64>::new();
    for node in
        nodes(&case.fleet.cards).filter(|it| case.standard.is_check() && !it.ports.is_empty())
    {
        let active = node.ports.values().filter(|port| port.is_active()).count();
        let [iommu, gpudirect] =
            [iommu(node), node.facts.gpudirect.last().map(GpuDirect::to_string)]
                .map(|value| value.unwrap_or("unknown".into()));
        let ports = counting(node.ports.len() as u64, "RDMA port");
        let setup = format!("{active} of {ports} active, IOMMU {iommu}, GPUDirect {gpudirect}");
        *counts.entry(setup).or_default() += 1;
    }
    let lines =
        counts.into_iter().map(|(setup, count)| format!("{}: {setup}", counting(count, "node")));
    lines.reduce(|all, one| all + "; " + &one)
}
