//! `link-degraded`: a PCIe link sends packets again more often than a sound one does.

use std::time::Duration;

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
};
use crate::{report::kind::Kind, types::Time};

const MINUTE: Duration = Duration::from_secs(60);
/// The error rate that PCIe allows, as in DCGM: 16 a minute on Gen4 x16, and 31 on Gen5 x16.
const ERRORS_PER_GIGABIT: f64 = 1e-3;

#[derive(Default)]
pub(super) struct PcieReplays(Vec<Counter>);

#[derive(Default)]
struct Counter {
    /// The count at the start of the present minute.
    start: Option<(Time, u64)>,
    has_whole_minute: bool,
    why_not: Option<&'static str>,
    /// The replays, the time that they took, and the limit for a minute.
    found: Option<(u64, Duration, f64)>,
}

impl Checker for PcieReplays {
    fn kind(&self) -> Kind {
        Kind::LinkDegraded
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (counter, facts) = (slot(&mut self.0, gpu.index()), Facts(facts));
        let Some((count, link)) = facts.count("pcie_replays").zip(facts.link("pcie_link_max"))
        else {
            counter.why_not = Some("PCIe replays could not be read");
            return;
        };
        // The counter starts again when the driver does.
        let (since, first) = counter.start.filter(|it| it.1 <= count).unwrap_or((run.now, count));
        let (replays, time) = (count - first, run.now - since);
        let limit = (link.gigabits() * ERRORS_PER_GIGABIT * MINUTE.as_secs_f64()).ceil();
        let minutes = time.div_duration_f64(MINUTE);
        if replays as f64 > limit * minutes.max(1.0) && counter.found.is_none() {
            (counter.found, run.has_news) = (Some((replays, time, limit)), true);
        }
        counter.has_whole_minute |= time >= MINUTE;
        let is_open = time.is_zero() || replays as f64 > limit * minutes;
        counter.why_not = (is_open && !counter.has_whole_minute)
            .then_some("PCIe replays were counted too briefly: raise --duration");
        counter.start = Some(if time >= MINUTE { (run.now, count) } else { (since, first) });
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let Counter { found, why_not, .. } = self.0[gpu.index];
        let finding = found.map(|(replays, time, limit)| {
            let message = format!(
                "its PCIe link had {replays} replays in {time:.0?}, and a sound one has at most {limit} a minute"
            );
            (run.finding(Kind::LinkDegraded, Some(gpu.place), message))
                .text("cause", "pcie-replays")
                .count("replays", replays)
                .count("period_ns", time.as_nanos())
        });
        Conclusion::of(finding, why_not.is_none(), why_not.unwrap_or_default())
    }
}
