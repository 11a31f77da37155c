//! `drift`: device time rises steadily.

use std::time::Duration;

use gpu_health::{Conclusion, Kind, Standard, evidence::Excess};

use super::trend::Trend;
use crate::{
    detectors::{
        checker::{Checker, slot},
        records::{GpuRecord, Records},
    },
    types::Capabilities,
};

/// The shortest run that has a trend's five windows.
const SHORTEST_TREND: Duration = Duration::from_millis(2500);
/// Five means see a rise from the middle of the first to the middle of the last.
const SHARE_SEEN: f64 = 0.8;

/// By series.
#[derive(Default)]
pub(super) struct Drift(Vec<Rise>);

#[derive(Default)]
struct Rise {
    /// From the first full window on.
    trend: Option<Box<Trend>>,
    /// The latest steady rises, as far as they overlap.
    climb: Option<Excess>,
    largest: Option<Excess>,
}

impl Checker for Drift {
    fn kind(&self) -> Kind {
        Kind::Drift
    }

    fn obstacle(&self, standard: &Standard, _: &Capabilities) -> Option<&'static str> {
        standard.is_shorter_than(SHORTEST_TREND).then_some("it takes a --duration of 2.5s")
    }

    fn window_closed(&mut self, run: &mut Records) {
        for series in run.gpus.iter().flat_map(|gpu| &gpu.series) {
            let Some(window) = series.window() else { continue };
            let Rise { trend, climb, largest } = slot(&mut self.0, series.index);
            let Some(mut rise) = trend.get_or_insert_default().extend(window) else { continue };
            if let Some(before) = climb.filter(|before| rise.reference_ns <= before.ns) {
                rise.reference_ns = rise.reference_ns.min(before.reference_ns);
            }
            let (before, limit) =
                (largest.map_or(1.0, Excess::ratio), 1.0 + run.settings.thresholds.drift);
            if climb.insert(rise).ratio() > before {
                *largest = Some(rise);
                run.has_changed |= before <= limit && rise.ratio() > limit;
            }
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let rises =
            || gpu.series.iter().filter_map(|series| Some((series, self.0.get(series.index)?)));
        let threshold = run.settings.thresholds.drift;
        let findings = Vec::from_iter(rises().filter_map(|(series, rise)| {
            let rise = rise.largest.filter(|rise| rise.ratio() > 1.0 + threshold)?;
            Some(rise.of_task(series.task, "after rising steadily from {}", &run.standard))
        }));
        let is_close = |Rise { trend, largest, .. }: &Rise| {
            let nearly_steady = trend.as_ref().map_or(1.0, |trend| trend.nearly_steady);
            largest.map_or(1.0, Excess::ratio).max(nearly_steady) > 1.0 + SHARE_SEEN * threshold
        };
        if findings.is_empty() && rises().any(|(_, rise)| is_close(rise)) {
            let why = "its time rose, and came too close to a drift to be cleared";
            return Conclusion::NotTested(run.why_untimed(gpu, why).into());
        }
        let is_long_enough = rises().any(|(series, rise)| {
            series.task.is_infer == run.has_infers
                && rise.trend.as_ref().is_some_and(|trend| trend.is_long_enough())
        });
        Conclusion::of(
            findings,
            is_long_enough,
            run.why_untimed(
                gpu,
                "it takes 2.5 s of steady work with device times: raise --duration",
            ),
        )
    }
}
