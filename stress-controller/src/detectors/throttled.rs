//! `throttled`, from the clock that each Infer's result carries, and from the card's own word.

use super::{
    checker::{Checker, Conclusion, News, SUSTAINED_WINDOWS, WINDOW, slot},
    peers::{Sustained, highest},
    records::{GpuRecord, Records},
};
use crate::{report::kind::Kind, settings::Settings, types::Capabilities};

/// A card that is hardly used lowers its clock by design.
const MIN_CLOCKS: u64 = 8;
/// In the names of the reasons that are faults. A power cap under load is normal.
const FAULTY_REASON: &str = "slowdown";
/// One reading of these is enough. The others can show for a moment while a sound card changes state.
const GRAVE_REASONS: [&str; 2] = ["hw_thermal_slowdown", "hw_power_brake_slowdown"];
const POWER_CAP: &str = "sw_power_cap";

#[derive(Default)]
pub(super) struct Throttled(Vec<ClockWatch>);

#[derive(Clone, Copy)]
struct Throttling {
    mhz: f64,
    usual_mhz: f64,
    is_against_peers: bool,
}

#[derive(Default)]
struct ClockWatch {
    /// The latest windows' means, newest last; 0 before there are any.
    recent_mhz: [f64; SUSTAINED_WINDOWS as usize],
    /// Its clock after the warm-up, or the highest that it has sustained since.
    settled_mhz: f64,
    windows: u32,
    low: Sustained<Throttling>,
    /// The last reasons that the card gave for throttling.
    reasons: Option<String>,
    /// How many readings in a row have given a faulty one. It stays once there are two.
    faulty_readings: u32,
    /// Whether the latest facts gave reasons, or said that there are none.
    has_reasons: bool,
    /// Whether it was at its power cap, and nothing worse, under work whose clock is judged.
    was_capped: bool,
}

impl ClockWatch {
    fn add(&mut self, mhz: f64) {
        self.recent_mhz[0] = mhz;
        self.recent_mhz.rotate_left(1);
        let sustained =
            if self.windows == 0 { mhz } else { self.recent_mhz.into_iter().fold(mhz, f64::min) };
        self.settled_mhz = self.settled_mhz.max(sustained);
        self.windows += 1;
    }
}

impl Checker for Throttled {
    fn kind(&self) -> Kind {
        Kind::Throttled
    }

    fn obstacle(&self, settings: &Settings, capabilities: &Capabilities) -> Option<&'static str> {
        if !capabilities.has_lanes {
            return Some("an inference server does not report its clock");
        }
        (settings.is_shorter_than(SUSTAINED_WINDOWS * WINDOW) && !settings.is_passive())
            .then_some("it takes a --duration of 2s")
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let watch = slot(&mut self.0, gpu.index());
        let reasons = facts.get("throttle_reasons").map_or("", String::as_str);
        watch.has_reasons = !reasons.is_empty();
        watch.was_capped |=
            reasons == POWER_CAP && run.now >= run.gpus[gpu.index()].burns.recovered_at;
        if watch.faulty_readings < 2 {
            watch.faulty_readings = match reasons.contains(FAULTY_REASON) {
                _ if GRAVE_REASONS.iter().any(|grave| reasons.contains(grave)) => 2,
                true => watch.faulty_readings + 1,
                false => 0,
            };
            run.has_news |= watch.faulty_readings == 2;
            if !matches!(reasons, "" | "none") {
                watch.reasons = Some(reasons.into());
            }
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        let mean = |gpu: &mut GpuRecord| {
            let (sum, count) =
                (gpu.clock_mhz.1 >= MIN_CLOCKS).then(|| std::mem::take(&mut gpu.clock_mhz))?;
            Some((gpu.index, gpu.make, sum as f64 / count as f64))
        };
        let means: Vec<_> = run.gpus.iter_mut().filter_map(mean).collect();
        let peers = highest(means.iter().map(|&(_, make, mhz)| (make, mhz)));
        for (gpu, make, mhz) in means {
            let watch = &mut self.0[gpu];
            watch.add(mhz);
            let usual_mhz = peers.get(&make).map_or(0.0, |&mhz| mhz).max(watch.settled_mhz);
            let is_against_peers = usual_mhz > watch.settled_mhz;
            let is_low = mhz < usual_mhz * (1.0 - run.settings.thresholds.throttle);
            let low = is_low.then_some((-mhz, Throttling { mhz, usual_mhz, is_against_peers }));
            run.has_news |= watch.low.add(low, run.now);
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let watch = &self.0[gpu.index];
        let finding = |message| run.finding(Kind::Throttled, Some(gpu.place), message);
        let is_admitted = watch.faulty_readings >= if run.settings.is_passive() { 1 } else { 2 };
        let low = watch.low.worst().filter(|_| is_admitted || !watch.was_capped);
        let measured = low.map(|Throttling { mhz, usual_mhz, is_against_peers }| {
            let whose = if is_against_peers { "on like GPUs" } else { "earlier" };
            let message =
                format!("its clock stayed at {mhz:.0} MHz against {usual_mhz:.0} MHz {whose}");
            (watch.low.date(finding(message)))
                .count("clock_mhz", mhz as i64)
                .count("reference_mhz", usual_mhz as i64)
        });
        let admitted = || is_admitted.then(|| finding("its clock is held down".into()));
        let finding = measured.or_else(admitted).map(|mut finding| {
            let Some(reasons) = &watch.reasons else { return finding };
            finding.message += &format!("; the card says: {reasons}");
            finding.text("reasons", reasons)
        });
        if run.settings.is_passive() || gpu.has_only_burned() {
            let why_not = "the card's reasons for throttling could not be read";
            return Conclusion::of(finding, watch.has_reasons, why_not);
        }
        let why_not = match (watch.windows, gpu.clock_mhz.1, gpu.lanes.infer.successes) {
            (0, 0, 1..) => "its results carry no clock readings",
            _ => "it takes 2 s of steady Infers: raise --duration",
        };
        Conclusion::of(finding, watch.windows >= SUSTAINED_WINDOWS, why_not)
    }
}
