//! `link-degraded`: a PCIe link is narrower than it could be, or slower under load.

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::{Facts, Link},
    records::{GpuRecord, Records},
};
use crate::report::kind::Kind;

/// An idle card lowers its generation by design, though not its width.
const LOADED_PERCENT: f64 = 50.0;
/// A link takes a moment to speed up, and facts are a little old when they come.
const SLOW_READINGS: u32 = 2;

#[derive(Default)]
pub(super) struct PcieLink(Vec<Watch>);

#[derive(Default)]
struct Watch {
    is_readable: bool,
    /// The GPU's successes at the last reading.
    successes: u64,
    was_at_full_speed: bool,
    slow_readings: u32,
    /// What was wrong, the link, and the best that it could be.
    found: Option<(&'static str, Link, Link)>,
}

impl Checker for PcieLink {
    fn kind(&self) -> Kind {
        Kind::LinkDegraded
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (watch, facts) = (slot(&mut self.0, gpu.index()), Facts(facts));
        let lanes = &run.gpus[gpu.index()].lanes;
        let successes = lanes.load.successes + lanes.infer.successes;
        let is_loaded = successes > std::mem::replace(&mut watch.successes, successes)
            && facts.number("utilization_pct").is_none_or(|busy| busy >= LOADED_PERCENT);
        let links = facts.link("pcie_link").zip(facts.link("pcie_link_max"));
        watch.is_readable = links.is_some();
        let Some((link, best)) = links.filter(|_| watch.found.is_none()) else { return };
        let is_slow = link.generation < best.generation;
        watch.was_at_full_speed |= is_loaded && !is_slow;
        watch.slow_readings = if is_loaded && is_slow { watch.slow_readings + 1 } else { 0 };
        if link.width < best.width {
            watch.found = Some(("pcie-width", link, best));
        } else if watch.slow_readings >= SLOW_READINGS {
            watch.found = Some(("pcie-generation", link, best));
        }
        run.has_news |= watch.found.is_some();
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let watch = &self.0[gpu.index];
        let finding = watch.found.map(|(cause, link, best)| {
            let message = match link.width < best.width {
                true => format!("its PCIe link has {} of its {} lanes", link.width, best.width),
                false => format!("its PCIe link stayed at {link} under load, and can do {best}"),
            };
            (run.finding(Kind::LinkDegraded, Some(gpu.place), message))
                .text("cause", cause)
                .text("link", link.to_string())
                .text("link_max", best.to_string())
        });
        let why_not = match watch.is_readable {
            true => "the PCIe link has its full width, but its speed was not read under load",
            false => "the PCIe link could not be read",
        };
        Conclusion::of(finding, watch.is_readable && watch.was_at_full_speed, why_not)
    }
}
