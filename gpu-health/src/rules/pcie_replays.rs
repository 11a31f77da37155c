//! `link-degraded`: a PCIe link sends packets again more often than a sound one does.

use std::time::Duration;

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind, evidence::Replays};

pub(super) const RULE: Rule = Rule::new(Kind::LinkDegraded, Needs::Facts, |case| {
    case.each(|card| judge(card, case.standard.is_passive()))
});

const UNREAD: &str = "PCIe replays could not be read";

fn judge(Evidence { facts, pcie, .. }: &Evidence, is_passive: bool) -> Conclusion {
    let Some((replays, &link)) = pcie.replays.zip(facts.pcie_link_max.last()) else {
        return Conclusion::NotTested(UNREAD.into());
    };
    let (Replays { count, period_ns }, limit) = (replays, Replays::limit(link));
    let finding = replays.are_too_many(link).then(|| {
        let time = Duration::from_nanos(period_ns);
        Finding::new(format!(
            "its PCIe link had {count} replays in {time:.0?}, and a sound one has at most {limit} a minute"
        ))
        .text("cause", "pcie-replays")
        .count("replays", count)
        .count("period_ns", period_ns)
    });
    if facts.pcie_replays.current().and(facts.pcie_link_max.current()).is_none() {
        return Conclusion::of(finding, false, UNREAD);
    }
    let is_clear = period_ns > 0 && count as f64 <= limit * replays.minutes();
    let why_not = "PCIe replays were counted too briefly: raise --duration";
    Conclusion::of(finding, is_clear || is_passive || pcie.has_whole_minute, why_not)
}
