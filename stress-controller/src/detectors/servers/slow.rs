//! `slow-gpu` on a server. With no profile, a model is held to like servers and to its own past.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;
use serde::{Deserialize, Serialize};

use super::{ByModel, LEAST_INFERS, LEAST_PER_POINT, Times, Yardstick, slower};
use crate::{
    detectors::{
        checker::{Checker, Conclusion, News, Period, SUSTAINED_WINDOWS, Served},
        peers::{Spell, Sustained, lowest},
        records::{GpuRecord, Records, Stage},
        series::{Excess, Sides},
        share::Card,
    },
    report::{Summary, finding::Finding, kind::Kind},
};

/// A model's fastest Infers must take this many times as long as its usual ones did.
const STEP: f64 = 2.0;

#[derive(Default)]
struct Crowd {
    times: Times,
    concurrency_sum: u64,
}

/// A time, and how many Infers were outstanding on average. Each can have waited for the others.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Usual {
    ns: f64,
    concurrency: f64,
}

impl Crowd {
    fn at(&self, quantile: f64) -> Usual {
        let concurrency = self.concurrency_sum as f64 / self.times.count as f64;
        Usual { ns: self.times.at(quantile), concurrency }
    }
}

impl Usual {
    /// The most that it could take beside as many as `other` had.
    fn as_crowded_as(self, other: Self) -> f64 {
        self.ns * (other.concurrency / self.concurrency).max(1.0)
    }
}

#[derive(Default)]
struct Past {
    window: Crowd,
    /// The lowest median of any window so far.
    best: Option<Usual>,
}

impl Past {
    /// The first Infers of a burst wait for none of those behind them, so they must be the fewer.
    fn has_enough(&self) -> bool {
        let Crowd { times: Times { count, .. }, concurrency_sum } = self.window;
        count >= LEAST_PER_POINT && count * count >= 2 * concurrency_sum
    }

    fn learn(&mut self) {
        if self.has_enough() {
            let median = self.window.at(0.5);
            self.best = self.best.filter(|best| best.ns < median.ns).or(Some(median));
        }
    }

    /// None if the window has too little to tell. `usual_ns` is what a turn of all models takes.
    fn close(&mut self, usual_ns: f64, run: &Records) -> Option<Option<Excess>> {
        let best = self.best.filter(|_| self.window.times.count >= LEAST_PER_POINT)?;
        let window = std::mem::take(&mut self.window);
        let (fastest, with_others) = (window.at(0.0), Usual { ns: usual_ns.max(best.ns), ..best });
        let step = STEP.max(1.0 + run.settings.thresholds.slow);
        let is_slow = fastest.ns
            > step * with_others.as_crowded_as(fastest) + Yardstick::of(run).allowance_ns;
        Some(is_slow.then(|| Excess { ns: window.times.at(0.5), reference_ns: best.ns }))
    }
}

#[derive(Default)]
struct Speed {
    /// Under churn a window may hold no Infer that ran alone, so each side is held to its own past.
    past: Sides<Past>,
    /// Only the Infers that ran with no load under way.
    whole_run: Crowd,
    /// In a merge, what `whole_run` came to.
    saved: Option<[Usual; 2]>,
    windows: u32,
    stepped: Sustained<Excess>,
}

impl Speed {
    /// The whole run's 10th percentile and median, if it has enough Infers.
    fn overall(&self) -> Option<[Usual; 2]> {
        let has_enough = self.whole_run.times.count >= LEAST_INFERS;
        has_enough.then(|| [0.1, 0.5].map(|quantile| self.whole_run.at(quantile))).or(self.saved)
    }
}

#[derive(Serialize, Deserialize)]
pub(in crate::detectors) struct SavedSpeed {
    pub model: u32,
    overall: Option<[Usual; 2]>,
    windows: u32,
    spell: Option<Spell<Excess>>,
}

#[derive(Default)]
pub(crate) struct SlowServer {
    models: ByModel<Speed>,
    /// By make and model: the GPU with the lowest median, of at least two.
    best_peers: BTreeMap<(usize, u32), usize>,
}

impl SlowServer {
    fn against_peers(&self, gpu: &GpuRecord, entry: u32, run: &Records) -> Option<Option<Excess>> {
        let (threshold, allowance_ns) =
            (run.settings.thresholds.slow, Yardstick::of(run).allowance_ns);
        let own = self.models.0[&(gpu.index, entry)].overall()?;
        let best = self.models.0[&(*self.best_peers.get(&(gpu.make, entry))?, entry)].overall()?;
        let is_slower = own
            .into_iter()
            .zip(best)
            .all(|(own, best)| own.ns > best.as_crowded_as(own) * (1.0 + threshold) + allowance_ns);
        Some(is_slower.then_some(Excess { ns: own[1].ns, reference_ns: best[1].ns }))
    }
}

impl Checker for SlowServer {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        match *news {
            News::Served(served @ &Served { sample, period, concurrency, .. })
                if sample.kind == ActionKind::Infer && period != Period::Drain =>
            {
                let Some(ns) = Yardstick::measure(served) else { return };
                let is_usual = period == Period::Measured && !sample.beside_load;
                let Speed { past, whole_run, .. } = self.models.of(sample.gpu, sample.entry);
                let window = &mut past.side(sample.beside_load).window;
                for crowd in [Some(window), is_usual.then_some(whole_run)].into_iter().flatten() {
                    crowd.times.add(ns);
                    crowd.concurrency_sum += u64::from(concurrency);
                }
            }
            News::MeasuringBegan => self.window_closed(run),
            _ => {}
        }
    }

    fn window_closed(&mut self, run: &mut Records) {
        // A server that takes turns makes each model wait for the others.
        let mut all_ns = BTreeMap::<usize, f64>::new();
        for (&(gpu, _), Speed { past, .. }) in &mut self.models.0 {
            past.alone.learn();
            past.beside.learn();
            *all_ns.entry(gpu).or_default() +=
                past.alone.best.or(past.beside.best).map_or(0.0, |best| best.ns);
        }
        for (&(gpu, _), speed) in &mut self.models.0 {
            let [alone, beside] =
                [false, true].map(|side| speed.past.side(side).close(all_ns[&gpu], run));
            if let Some(excess) = alone.or(beside) {
                speed.windows += 1;
                run.has_news |= speed.stepped.add(excess.map(|it| (it.ns, it)), run.now);
            }
        }
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let medians = self.models.0.iter().filter_map(|(&(gpu, entry), speed)| {
            Some(((run.gpus[gpu].make, entry), speed.overall()?[1].ns, gpu))
        });
        let best = lowest(medians.clone().map(|(key, ns, _)| (key, ns)));
        let best = medians.filter(|(key, ns, _)| best.get(key) == Some(ns));
        self.best_peers = best.map(|(key, _, gpu)| (key, gpu)).collect();
        if let Some(summary) =
            summary.filter(|_| self.best_peers.is_empty() && !self.models.0.is_empty())
        {
            summary.notes.push("with no like server at work beside it, a server is held only to its own earlier speed: one that was slow from the start would pass".into());
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.capabilities.has_lanes {
            return Conclusion::NotApplicable;
        }
        let (mut findings, mut is_tested) = (Vec::new(), false);
        for (entry, speed) in self.models.on(gpu) {
            let peers = self.against_peers(gpu, entry, run);
            is_tested |= peers.is_some() || speed.windows > SUSTAINED_WINDOWS;
            let finding = |excess, against, reference| {
                slower(
                    Kind::SlowGpu,
                    (gpu, entry),
                    (excess, Yardstick::of(run).figure),
                    against,
                    run,
                )
                .remedy("Look for other clients or processes on that server, and for throttling.")
                .text("reference", reference)
            };
            let stepped = speed
                .stepped
                .worst()
                .map(|excess| speed.stepped.date(finding(excess, "against {} earlier", "earlier")));
            let peers = peers.flatten().filter(|_| run.stage > Stage::Interval);
            findings
                .extend(stepped.or(
                    peers.map(|excess| finding(excess, "against {} on like servers", "peers")),
                ));
        }
        Conclusion::of(
            findings,
            is_tested,
            "it takes a like server, or 2.5 s of Infers: raise --duration",
        )
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        let save = |(model, speed): (u32, &Speed)| SavedSpeed {
            model,
            overall: speed.overall(),
            windows: speed.windows,
            spell: speed.stepped.save(),
        };
        card.speeds = self.models.on(gpu).map(save).collect();
    }

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {
        for &SavedSpeed { model, overall: saved, windows, spell } in &card.speeds {
            let stepped = Sustained::restored(spell);
            let speed = Speed { saved, windows, stepped, ..Default::default() };
            self.models.0.insert((gpu.index, model), speed);
        }
    }
}
