//! Counts a policy's own requests, for the interval and for the run.

use super::tally::{Percentiles, Spread};
use crate::{
    report::{Requests, tallies::Buckets},
    types::{Fate, Request, Time, nanos},
};

#[derive(Default)]
pub(crate) struct RequestCounter {
    /// For the interval, then for the run.
    tallies: [RequestTally; 2],
    /// Announced and not yet recorded; `None` for a policy that announces none.
    backlog: Option<u64>,
}

impl RequestCounter {
    pub fn announce(&mut self, is_measured: bool) {
        *self.backlog.get_or_insert(0) += 1;
        self.tallies.iter_mut().for_each(|tally| tally.arrived += u64::from(is_measured));
    }

    /// "Within" is within the measured period.
    pub fn record(&mut self, request: Request, now: Time, was_due_within: bool, ends_within: bool) {
        self.backlog = self.backlog.map(|count| count.saturating_sub(1));
        let is_served = matches!(request.fate, Fate::Met | Fate::Late);
        for tally in &mut self.tallies {
            tally.served_within += u64::from(ends_within && is_served);
            tally.met_within += u64::from(ends_within && request.fate == Fate::Met);
            if was_due_within {
                tally.add(request, is_served, now);
            }
        }
    }

    pub fn interval(&self, length_ns: u64) -> Requests {
        self.tallies[0].report(length_ns, self.backlog)
    }

    pub fn latency_buckets(&self) -> Buckets {
        self.tallies[0].times[0].1.buckets()
    }

    pub fn run(&self, measured_ns: u64) -> Requests {
        self.tallies[1].report(measured_ns, self.backlog)
    }

    pub fn begin_interval(&mut self) {
        let tally = &mut self.tallies[0];
        tally.counts = Requests::default();
        (tally.arrived, tally.served_within, tally.met_within) = (0, 0, 0);
        for (spread, percentiles) in &mut tally.times {
            *spread = Spread::default();
            percentiles.clear();
        }
    }
}

#[derive(Default)]
struct RequestTally {
    counts: Requests,
    arrived: u64,
    served_within: u64,
    met_within: u64,
    /// Latency, then lag.
    times: [(Spread, Percentiles); 2],
}

impl RequestTally {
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

    fn report(&self, period_ns: u64, backlog: Option<u64>) -> Requests {
        let [latency_ns, lag_ns] = self
            .times
            .each_ref()
            .map(|(spread, percentiles)| spread.distribution(|share| percentiles.at(share)));
        let rate = |count: u64| (period_ns > 0).then(|| count as f64 * 1e9 / period_ns as f64);
        Requests {
            offered_per_second: rate(backlog.map_or(self.counts.offered, |_| self.arrived)),
            achieved_per_second: rate(self.served_within),
            goodput_per_second: rate(self.met_within),
            backlog,
            latency_ns,
            lag_ns,
            ..self.counts.clone()
        }
    }
}
