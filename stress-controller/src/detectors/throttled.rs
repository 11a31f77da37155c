//! `throttled`, from the clock that each Infer's result carries, and from the card's own word.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    checker::{Checker, Conclusion, News, SUSTAINED_WINDOWS, WINDOW, slot},
    peers::{Spell, Sustained, highest},
    records::{GpuRecord, Records},
    share::Card,
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    types::Capabilities,
};

/// A card that is hardly used lowers its clock by design.
const MIN_CLOCKS: u64 = 8;
/// In the names of the reasons that are faults. A power cap under load is normal.
const FAULTY_REASON: &str = "slowdown";
/// One reading of these is enough. The others can show for a moment while a sound card changes state.
const GRAVE_REASONS: [&str; 2] = ["hw_thermal_slowdown", "hw_power_brake_slowdown"];
const POWER_CAP: &str = "sw_power_cap";

#[derive(Default)]
pub(super) struct Throttled {
    watches: Vec<ClockWatch>,
    /// Merged runs have no windows in common, so their GPUs are compared at their lowest.
    is_merged: bool,
    /// By make.
    best_lowest_mhz: BTreeMap<usize, f64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedClock {
    lowest_mhz: Option<f64>,
    windows: u32,
    /// Those that no window has taken.
    spare_readings: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    spell: Option<Spell<Throttling>>,
    reasons: Option<String>,
    faulty_readings: u32,
    has_reasons: bool,
    was_capped: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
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
    /// The lowest that it has stayed at or under for as long as trouble must be sustained.
    lowest_mhz: Option<f64>,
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
        if self.windows >= SUSTAINED_WINDOWS {
            let ceiling = self.recent_mhz.into_iter().fold(mhz, f64::max);
            self.lowest_mhz = Some(self.lowest_mhz.map_or(ceiling, |known| known.min(ceiling)));
        }
    }
}

impl Throttling {
    fn is_fault(&self, run: &Records) -> bool {
        self.mhz < self.usual_mhz * (1.0 - run.settings.thresholds.throttle)
    }
}

impl Throttled {
    fn against_other_runs(&self, gpu: &GpuRecord, run: &Records) -> Option<Throttling> {
        let (mhz, usual_mhz) =
            (self.watches[gpu.index].lowest_mhz?, *self.best_lowest_mhz.get(&gpu.make)?);
        Some(Throttling { mhz, usual_mhz, is_against_peers: true }).filter(|it| it.is_fault(run))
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
        let watch = slot(&mut self.watches, gpu.index());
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
            let watch = &mut self.watches[gpu];
            watch.add(mhz);
            let usual_mhz = peers.get(&make).map_or(0.0, |&mhz| mhz).max(watch.settled_mhz);
            let is_against_peers = usual_mhz > watch.settled_mhz;
            let clock = Throttling { mhz, usual_mhz, is_against_peers };
            let low = clock.is_fault(run).then_some((-mhz, clock));
            run.has_news |= watch.low.add(low, run.now);
        }
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let gpus = run.gpus.iter().zip(&self.watches).filter(|_| self.is_merged);
        self.best_lowest_mhz =
            highest(gpus.filter_map(|(gpu, it)| Some((gpu.make, it.lowest_mhz?))));
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let watch = &self.watches[gpu.index];
        let finding = |message| run.finding(Kind::Throttled, Some(gpu.place), message);
        let is_admitted = watch.faulty_readings >= if run.settings.is_passive() { 1 } else { 2 };
        let low = watch.low.worst().or_else(|| self.against_other_runs(gpu, run));
        let low = low.filter(|_| is_admitted || !watch.was_capped);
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

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        let watch = &self.watches[gpu.index];
        card.clock = SavedClock {
            lowest_mhz: watch.lowest_mhz,
            windows: watch.windows,
            spare_readings: gpu.clock_mhz.1,
            spell: watch.low.save(),
            reasons: watch.reasons.clone(),
            faulty_readings: watch.faulty_readings,
            has_reasons: watch.has_reasons,
            was_capped: watch.was_capped,
        };
    }

    fn restore(&mut self, gpu: &mut GpuRecord, Card { clock, .. }: &Card) {
        (self.is_merged, gpu.clock_mhz.1) = (true, clock.spare_readings);
        *slot(&mut self.watches, gpu.index) = ClockWatch {
            lowest_mhz: clock.lowest_mhz,
            windows: clock.windows,
            low: Sustained::restored(clock.spell),
            reasons: clock.reasons.clone(),
            faulty_readings: clock.faulty_readings,
            has_reasons: clock.has_reasons,
            was_capped: clock.was_capped,
            ..Default::default()
        };
    }
}
