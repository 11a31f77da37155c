//! `link-degraded`: a PCIe link is narrower than it could be, or slower under load.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind, facts::Link};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, |case| case.each(judge));

fn judge(Evidence { facts, pcie, .. }: &Evidence) -> Conclusion {
    let links = facts.pcie_link.lowest().zip(facts.pcie_link_max.last());
    let finding = links.and_then(|(&narrowest, &best)| {
        let (cause, link, message) = if narrowest.width < best.width {
            let message =
                format!("its PCIe link has {} of its {} lanes", narrowest.width, best.width);
            ("pcie-width", narrowest, message)
        } else {
            let link = Link { generation: pcie.slow_generation?, ..narrowest };
            let message = format!("its PCIe link stayed at {link} under load, and can do {best}");
            ("pcie-generation", link, message)
        };
        let finding = Finding::new(message).text("cause", cause);
        Some(finding.text("link", link.to_string()).text("link_max", best.to_string()))
    });
    let is_readable = facts.pcie_link.current().and(facts.pcie_link_max.current()).is_some();
    let why_not = match is_readable {
        true => "the PCIe link has its full width, but its speed was not read under load",
        false => "the PCIe link could not be read",
    };
    Conclusion::of(finding, is_readable && pcie.was_at_full_speed, why_not)
}
