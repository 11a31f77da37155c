//! Holds each of a server's models to its own past, and sums its speed up for `slow-gpu`.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;
use gpu_health::{
    Finding, Kind, Standard,
    evidence::{Episode, Excess, Latency, ServerSpeed},
};

use super::times::{ByModel, LEAST_INFERS, LEAST_PER_POINT, Times, speed_ns};
use crate::{
    detectors::{
        checker::{Checker, Event, Period, Served},
        records::{Records, series::Sides},
        streak::Streak,
    },
    report::Summary,
};

/// A model's fastest Infers must take this many times as long as its usual ones did.
const STEP: f64 = 2.0;

#[derive(Default)]
struct Samples {
    times: Times,
    concurrency_sum: u64,
}

impl Samples {
    fn at(&self, quantile: f64) -> Latency {
        let concurrency = self.concurrency_sum as f64 / self.times.count as f64;
        Latency { ns: self.times.at(quantile), concurrency }
    }
}

#[derive(Default)]
struct Past {
    window: Samples,
    /// The lowest median of any window so far.
    best: Option<Latency>,
}

impl Past {
    fn learn(&mut self) {
        let Samples { times: Times { count, .. }, concurrency_sum } = self.window;
        // The first Infers of a burst wait for none of those behind them, so they must be the fewer.
        if count >= LEAST_PER_POINT && count * count >= 2 * concurrency_sum {
            let median = self.window.at(0.5);
            self.best = self.best.filter(|best| best.ns < median.ns).or(Some(median));
        }
    }

    /// None if the window has too little to tell. `usual_ns` is what a turn of all models takes.
    fn close(&mut self, usual_ns: f64, standard: &Standard) -> Option<Option<Excess>> {
        let best = self.best.filter(|_| self.window.times.count >= LEAST_PER_POINT)?;
        let window = std::mem::take(&mut self.window);
        let (fastest, with_others) =
            (window.at(0.0), Latency { ns: usual_ns.max(best.ns), ..best });
        let (step, (_, allowance_ns)) =
            (STEP.max(1.0 + standard.slow_threshold), standard.workers.speed_figure());
        let is_slow = fastest.ns > step * with_others.at_concurrency_of(fastest) + allowance_ns;
        Some(is_slow.then(|| Excess { ns: window.times.at(0.5), reference_ns: best.ns }))
    }
}

#[derive(Default)]
struct Speed {
    /// Under churn a window may hold no Infer that ran alone, so each side is held to its own past.
    past: Sides<Past>,
    /// Only the Infers that ran with no load under way.
    whole_run: Samples,
    windows: u32,
    streak: Streak,
    episode: Option<Episode<Excess>>,
}

#[derive(Default)]
pub(super) struct ServerSpeeds(ByModel<Speed>);

impl Checker for ServerSpeeds {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        match *event {
            Event::Served(served @ &Served { sample, period, concurrency, .. })
                if sample.kind == ActionKind::Infer && period != Period::Drain =>
            {
                let Some(ns) = speed_ns(served) else { return };
                let is_usual = period == Period::Measured && !sample.beside_load;
                let Speed { past, whole_run, .. } = self.0.of(sample.gpu, sample.entry);
                let window = &mut past.side(sample.beside_load).window;
                for samples in [Some(window), is_usual.then_some(whole_run)].into_iter().flatten() {
                    samples.times.add(ns);
                    samples.concurrency_sum += u64::from(concurrency);
                }
            }
            Event::MeasuringBegan => self.window_closed(run),
            _ => {}
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        // A server that takes turns makes each model wait for the others.
        let mut all_ns = BTreeMap::<usize, f64>::new();
        for (&(gpu, _), Speed { past, .. }) in &mut self.0.0 {
            past.alone.learn();
            past.beside.learn();
            *all_ns.entry(gpu).or_default() +=
                past.alone.best.or(past.beside.best).map_or(0.0, |best| best.ns);
        }
        for (&(gpu, _), Speed { past, windows, streak, episode, .. }) in &mut self.0.0 {
            let [alone, beside] =
                [false, true].map(|side| past.side(side).close(all_ns[&gpu], &run.standard));
            if let Some(excess) = alone.or(beside) {
                *windows += 1;
                run.has_changed |= streak.add(excess.map(|it| (it.ns, it)), run.now, episode);
            }
        }
    }

    fn sum_up(&mut self, run: &mut Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let evidence = |(model, &Speed { ref whole_run, windows, episode, .. })| {
            let has_enough = whole_run.times.count >= LEAST_INFERS;
            let overall = has_enough.then(|| [0.1, 0.5].map(|quantile| whole_run.at(quantile)));
            ServerSpeed { model, overall, windows, episode }
        };
        for (gpu, card) in run.gpus.iter().zip(&mut run.fleet.cards) {
            card.server_speeds = self.0.on(gpu).map(evidence).collect();
        }
        Vec::new()
    }
}
