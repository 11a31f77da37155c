//! `slow-gpu` on a server. With no profile, a model is held to like servers and to its own past.

use std::collections::BTreeMap;

use clockwork_proto::ActionKind;

use super::{ALLOWANCE_NS, ByModel, LEAST_INFERS, LEAST_PER_POINT, Times, slower};
use crate::{
    detectors::{
        checker::{Checker, Conclusion, News, Period, SUSTAINED_WINDOWS, Served},
        peers::{Sustained, lowest},
        records::{GpuRecord, Records, Stage},
        series::Excess,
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
#[derive(Clone, Copy)]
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
struct Speed {
    /// Under churn a window may hold no Infer that ran alone, so those beside a load count too.
    window: Crowd,
    /// Only the Infers that ran with no load under way.
    whole_run: Crowd,
    windows: u32,
    /// The lowest median of any window so far.
    best: Option<Usual>,
    stepped: Sustained<Excess>,
}

#[derive(Default)]
pub(crate) struct SlowServer {
    models: ByModel<Speed>,
    /// By make and model: the GPU with the lowest median, of at least two.
    best_peers: BTreeMap<(usize, u32), usize>,
}

impl SlowServer {
    fn against_peers(&self, gpu: &GpuRecord, entry: u32, threshold: f64) -> Option<Option<Excess>> {
        let own = &self.models.0[&(gpu.index, entry)].whole_run;
        let best = &self.models.0[&(*self.best_peers.get(&(gpu.make, entry))?, entry)].whole_run;
        let is_slower = |quantile| {
            let (own, best) = (own.at(quantile), best.at(quantile));
            own.ns > best.as_crowded_as(own) * (1.0 + threshold) + ALLOWANCE_NS
        };
        let excess = Excess { ns: own.times.at(0.5), reference_ns: best.times.at(0.5) };
        (own.times.count >= LEAST_INFERS)
            .then(|| (is_slower(0.1) && is_slower(0.5)).then_some(excess))
    }
}

impl Checker for SlowServer {
    fn kind(&self) -> Kind {
        Kind::SlowGpu
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        match *news {
            News::Served(&Served { sample, period, concurrency, .. })
                if sample.kind == ActionKind::Infer && period != Period::Drain =>
            {
                let is_usual = period == Period::Measured && !sample.beside_load;
                let Speed { window, whole_run, .. } = self.models.of(sample.gpu, sample.entry);
                for crowd in [Some(window), is_usual.then_some(whole_run)].into_iter().flatten() {
                    crowd.times.add(sample.measured.e2e_ns);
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
        for (&(gpu, _), speed) in &mut self.models.0 {
            if speed.window.times.count >= LEAST_PER_POINT {
                let median = speed.window.at(0.5);
                speed.best = speed.best.filter(|best| best.ns < median.ns).or(Some(median));
            }
            *all_ns.entry(gpu).or_default() += speed.best.map_or(0.0, |best| best.ns);
        }
        for (&(gpu, _), speed) in &mut self.models.0 {
            let Some(best) = speed.best.filter(|_| speed.window.times.count >= LEAST_PER_POINT)
            else {
                continue;
            };
            let window = std::mem::take(&mut speed.window);
            let (fastest, with_others) = (window.at(0.0), Usual { ns: all_ns[&gpu], ..best });
            let step = STEP.max(1.0 + run.settings.thresholds.slow);
            let is_slow = fastest.ns > step * with_others.as_crowded_as(fastest) + ALLOWANCE_NS;
            let excess = Excess { ns: window.times.at(0.5), reference_ns: best.ns };
            speed.windows += 1;
            run.has_news |= speed.stepped.add(is_slow.then_some((excess.ns, excess)), run.now);
        }
    }

    fn sum_up(&mut self, run: &Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let enough =
            self.models.0.iter().filter(|(_, speed)| speed.whole_run.times.count >= LEAST_INFERS);
        let medians = enough.map(|(&(gpu, entry), speed)| {
            ((run.gpus[gpu].make, entry), speed.whole_run.times.at(0.5), gpu)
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
            let peers = self.against_peers(gpu, entry, run.settings.thresholds.slow);
            is_tested |= peers.is_some() || speed.windows > SUSTAINED_WINDOWS;
            let finding = |excess, against, reference| {
                slower(Kind::SlowGpu, (gpu, entry), (excess, "median end-to-end"), against, run)
                    .remedy(
                        "Look for other clients or processes on that server, and for throttling.",
                    )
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
}
