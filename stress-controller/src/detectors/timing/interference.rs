//! `interference`: Infers are slower beside a load than alone.
//!
//! A busy GPU always has a load under way, so Infers run alone only in a pause. The stress policy
//! makes one in the warm-up. While Infers stay as fast as they were in it, there is no need for
//! another. Once they slow down, only a further pause can tell loads from any other cause.

use std::time::Duration;

use gpu_health::{
    Conclusion, Kind,
    evidence::{Excess, SUSTAINED_WINDOWS},
};

use crate::detectors::{
    checker::{Checker, Event, slot},
    records::{
        GpuRecord, Pause, Records,
        series::{Moments, Sides, WarmUp},
    },
};

/// Infers to run alone in a pause.
const PAUSE_INFERS: u32 = 8;
/// Pauses may take this long, and a fiftieth of the measured time.
const FIRST_BUDGET: Duration = Duration::from_millis(300);
const BUDGET_SHARE: u32 = 50;

#[derive(Default)]
pub(super) struct Interference {
    series: Vec<Comparison>,
    /// By GPU.
    paused: Vec<Duration>,
}

#[derive(Clone, Copy, Default)]
struct Comparison {
    /// The samples since the last trial, though beside loads only the latest that were enough.
    open: Sides<Moments>,
    last_beside: Moments,
    last_alone: Moments,
    /// The last trial's result, if it was over the threshold.
    suspected: Option<Excess>,
    found: Option<Excess>,
    /// The windows in a row in which it may have been slower beside loads, with no trial to tell.
    unexplained: u32,
}

/// Both sides of a pause must be slower, so that a card that merely changes speed is not blamed.
fn trial(before: Moments, alone: Moments, after: Moments, threshold: f64) -> Option<Excess> {
    let sides = [before, after].into_iter().filter_map(|side| Some((side.mean()?, side.margin())));
    let (ns, margin) = sides.min_by(|a, b| a.0.total_cmp(&b.0))?;
    let excess = Excess { ns, reference_ns: alone.mean()? };
    let is_beyond_chance = ns - excess.reference_ns > margin.hypot(alone.margin());
    (excess.ratio() > 1.0 + threshold && is_beyond_chance).then_some(excess)
}

impl Comparison {
    fn add(&mut self, window: Sides<Moments>, threshold: f64) {
        let alone = self.open.alone.merged(window.alone);
        let beside = self.open.beside.merged(window.beside);
        self.open = Sides { alone, beside };
        let Some(beside_ns) = beside.mean() else { return };
        let before =
            std::mem::replace(&mut self.last_beside, std::mem::take(&mut self.open.beside));
        if alone.mean().is_some() {
            // A long run has many trials, so it takes two in a row.
            let excess = trial(before, alone, beside, threshold);
            self.found = self.found.or(excess.filter(|_| self.suspected.is_some()));
            (self.suspected, self.last_alone) = (excess, std::mem::take(&mut self.open.alone));
            self.unexplained = 0;
        }
        let is_as_fast =
            |alone_ns: f64| beside_ns - beside.margin() <= alone_ns * (1.0 + threshold);
        let is_clear = self.suspected.is_none() && self.last_alone.mean().is_some_and(is_as_fast);
        self.unexplained = if is_clear { 0 } else { self.unexplained + 1 };
    }
}

impl Checker for Interference {
    fn kind(&self) -> Kind {
        Kind::Interference
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        let Event::MeasuringBegan = event else { return };
        for series in run.gpus.iter().flat_map(|gpu| &gpu.series) {
            let WarmUp { before, alone, after } = series.warmup;
            *slot(&mut self.series, series.index) = Comparison {
                last_alone: alone,
                last_beside: if after.mean().is_some() { after } else { before },
                found: trial(before, alone, after, run.settings.thresholds.interference),
                ..Default::default()
            };
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        let budget = FIRST_BUDGET + (run.now - run.measured_from) / BUDGET_SHARE;
        for gpu in &mut run.gpus {
            let (mut wanted, mut kinds, mut longest_ns, mut is_found) = (false, 0, 0.0f64, false);
            for series in gpu.series.iter().filter(|series| series.task.is_infer) {
                let state = slot(&mut self.series, series.index);
                if let Some(window) = series.window() {
                    let was_found = state.found.is_some();
                    state.add(series.open, run.settings.thresholds.interference);
                    run.has_changed |= state.found.is_some() != was_found;
                    wanted |= state.unexplained > 0;
                    (kinds, longest_ns) = (kinds + 1, longest_ns.max(window.mean().unwrap_or(0.0)));
                }
                is_found |= state.found.is_some();
            }
            // What is outstanding ran beside a load, so the pause must outlast that too.
            let (window, infers) = (&gpu.window.infer, PAUSE_INFERS * kinds.min(4));
            let queue_ns = window.outstanding_ns.checked_div(window.count).unwrap_or(0);
            let length = Duration::from_nanos(queue_ns + (f64::from(infers) * longest_ns) as u64);
            let paused = slot(&mut self.paused, gpu.index);
            if wanted && !is_found && *paused + length <= budget {
                *paused += length;
                gpu.pause = Some(Pause { infers, until: run.now + 2 * length });
            }
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let all = || {
            gpu.series.iter().filter_map(|series| Some((series, self.series.get(series.index)?)))
        };
        let findings = all().filter_map(|(series, state)| {
            let against = "beside a load, against {} alone";
            Some(state.found?.of_task(series.task, against, &run.standard))
        });
        let is_compared =
            |state: &Comparison| state.last_alone.mean().and(state.last_beside.mean()).is_some();
        let mut compared =
            all().map(|(_, state)| state).filter(|state| is_compared(state)).peekable();
        if compared.peek().is_none() {
            let why_not = "too few Infers ran both beside a load and alone: it needs churn, and a longer --warmup";
            return Conclusion::of(findings, false, run.why_untimed(gpu, why_not));
        }
        let is_clear = compared.all(|state| state.unexplained < SUSTAINED_WINDOWS);
        Conclusion::of(
            findings,
            is_clear,
            run.why_untimed(
                gpu,
                "Infers slowed down, and too few ran alone since to tell why: raise --duration",
            ),
        )
    }
}
