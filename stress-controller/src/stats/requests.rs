//! Counts a policy's own requests, for the interval and for the run.

mod export;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    sketch::FineSketch,
    tally::{Percentiles, Spread},
};
use crate::{
    report::{Requests, tallies::Buckets},
    types::{Fate, ModelId, Request, Time, nanos},
};

/// One engine's requests, since they were last taken.
#[derive(Default)]
pub(crate) struct RequestSums {
    tally: RequestTally<FineSketch>,
    /// Announced and not yet recorded; `None` for a policy that announces none.
    backlog: Option<u64>,
    backlog_when_taken: u64,
    pub is_closed_loop: bool,
}

impl RequestSums {
    #[inline]
    pub fn announce(&mut self, is_measured: bool) {
        *self.backlog.get_or_insert(0) += 1;
        self.tally.arrived += u64::from(is_measured);
    }

    /// "Within" is within the measured period.
    pub fn record(&mut self, request: Request, now: Time, was_due_within: bool, ends_within: bool) {
        self.backlog = self.backlog.map(|count| count.saturating_sub(1));
        self.is_closed_loop = request.is_in_closed_loop;
        let is_served = matches!(request.fate, Fate::Met | Fate::Late);
        self.tally.served_within += u64::from(ends_within && is_served);
        self.tally.met_within += u64::from(ends_within && request.fate == Fate::Met);
        if let (Some(model), Fate::Met) = (request.cut_by, request.fate) {
            self.tally.add_cut(model, [was_due_within, ends_within].map(u64::from));
        }
        if was_due_within {
            self.tally.add(request, is_served, now);
        }
    }

    pub(super) fn take(&mut self) -> Self {
        let Self { backlog, is_closed_loop, .. } = *self;
        let backlog_when_taken = backlog.unwrap_or(0);
        std::mem::replace(
            self,
            Self { tally: Default::default(), backlog, backlog_when_taken, is_closed_loop },
        )
    }
}

#[derive(Default)]
pub(crate) struct RequestCounter {
    /// For the interval, then for the run.
    tallies: [RequestTally; 2],
    /// Over all engines.
    backlog: Option<u64>,
    /// The models whose short answers are missed. The first of those end before any whole answer
    /// can show this, so it is applied only when the figures are reported.
    pub strict: BTreeSet<ModelId>,
}

impl RequestCounter {
    pub fn add(
        &mut self,
        RequestSums { tally: new, backlog, backlog_when_taken, .. }: &RequestSums,
    ) {
        if let Some(backlog) = backlog {
            self.backlog = Some(self.backlog.unwrap_or(0) + backlog - backlog_when_taken);
        }
        for tally in &mut self.tallies {
            let counts = &mut tally.counts;
            counts.offered += new.counts.offered;
            counts.met += new.counts.met;
            counts.missed += new.counts.missed;
            counts.dropped += new.counts.dropped;
            counts.served += new.counts.served;
            counts.cold_starts += new.counts.cold_starts;
            tally.arrived += new.arrived;
            tally.served_within += new.served_within;
            tally.met_within += new.met_within;
            new.cut.iter().for_each(|(&model, &more)| tally.add_cut(model, more));
            for ((spread, percentiles), new) in tally.times.iter_mut().zip(&new.times) {
                spread.merge(&new.0);
                percentiles.add_sketch(&new.1);
            }
        }
    }

    pub fn interval(&self, length_ns: u64) -> Requests {
        self.tallies[0].report(length_ns, self)
    }

    pub fn latency_buckets(&self) -> Buckets {
        self.tallies[0].times[0].1.buckets()
    }

    pub fn run(&self, measured_ns: u64) -> Requests {
        self.tallies[1].report(measured_ns, self)
    }

    pub fn begin_interval(&mut self) {
        let tally = &mut self.tallies[0];
        tally.counts = Requests::default();
        tally.cut.clear();
        (tally.arrived, tally.served_within, tally.met_within) = (0, 0, 0);
        for (spread, percentiles) in &mut tally.times {
            *spread = Spread::default();
            percentiles.clear();
        }
    }
}

#[derive(Default)]
struct RequestTally<Q = Percentiles> {
    counts: Requests,
    arrived: u64,
    served_within: u64,
    met_within: u64,
    /// How many of `met` and of `met_within` had short answers.
    cut: BTreeMap<ModelId, [u64; 2]>,
    /// Latency, then lag.
    times: [(Spread, Q); 2],
}

impl<Q> RequestTally<Q> {
    #[cold]
    fn add_cut(&mut self, model: ModelId, more: [u64; 2]) {
        let counts = self.cut.entry(model).or_default();
        *counts = [counts[0] + more[0], counts[1] + more[1]];
    }
}

impl RequestTally<FineSketch> {
    fn add(&mut self, request: Request, is_served: bool, now: Time) {
        let counts = &mut self.counts;
        *match request.fate {
            Fate::Met => &mut counts.met,
            Fate::Late | Fate::Shed => &mut counts.missed,
            Fate::Dropped => &mut counts.dropped,
            Fate::Abandoned => return,
        } += 1;
        counts.offered += 1;
        counts.served += u64::from(is_served);
        counts.cold_starts += u64::from(request.cold_start);
        for ((spread, percentiles), time) in
            self.times.iter_mut().zip([is_served.then(|| now - request.due), request.lag])
        {
            if let Some(ns) = time.map(nanos) {
                spread.add(ns);
                percentiles.record(ns);
            }
        }
    }
}

impl RequestTally {
    fn report(&self, period_ns: u64, counter: &RequestCounter) -> Requests {
        let (backlog, cuts) =
            (counter.backlog, counter.strict.iter().flat_map(|it| self.cut.get(it)));
        let [cut, cut_within] = [0, 1].map(|which| cuts.clone().map(|it| it[which]).sum::<u64>());
        let [latency_ns, lag_ns] = self
            .times
            .each_ref()
            .map(|(spread, percentiles)| spread.distribution(|share| percentiles.at(share)));
        let rate = |count: u64| (period_ns > 0).then(|| count as f64 * 1e9 / period_ns as f64);
        Requests {
            offered_per_second: rate(backlog.map_or(self.counts.offered, |_| self.arrived)),
            achieved_per_second: rate(self.served_within),
            goodput_per_second: rate(self.met_within - cut_within),
            met: self.counts.met - cut,
            missed: self.counts.missed + cut,
            backlog,
            latency_ns,
            lag_ns,
            ..self.counts.clone()
        }
    }
}
