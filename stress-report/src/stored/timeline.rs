//! A run's intervals in bounded memory, however long it was.

use std::collections::HashMap;

use stress_controller::{
    findings::Finding,
    report::{Distribution, Interval, Pressure, Requests, Stats, Tokens},
};

/// About one for each column of a chart.
const MOST_POINTS: usize = 600;
const MOST_FINDINGS: usize = 100_000;

/// One or more intervals in a row. Its percentiles are the highest of any of them, which no
/// percentile of the whole can exceed.
#[derive(Clone, Debug, Default)]
pub struct Period {
    pub end_ns: u64,
    pub length_ns: u64,
    pub intervals: u64,
    pub load: Stats,
    pub infer: Stats,
    pub requests: Option<Requests>,
    pub tokens: Option<Tokens>,
    pub pressure: Option<Pressure>,
}

impl Period {
    pub fn of(interval: &Interval) -> Self {
        Self {
            end_ns: interval.end_ns,
            length_ns: interval.length_ns,
            intervals: 1,
            load: interval.load.clone(),
            infer: interval.infer.clone(),
            requests: interval.requests.clone(),
            tokens: interval.tokens.clone(),
            pressure: interval.pressure.clone(),
        }
    }

    pub fn extend(&mut self, later: &Self) {
        let lengths = [self.length_ns, later.length_ns];
        add_stats(&mut self.load, &later.load, lengths);
        add_stats(&mut self.infer, &later.infer, lengths);
        if let Some(more) = &later.requests {
            add_requests(self.requests.get_or_insert_default(), more, lengths);
        }
        if let Some(more) = &later.tokens {
            add_tokens(self.tokens.get_or_insert_default(), more, lengths);
        }
        let pressures = self.pressure.take().into_iter().chain(later.pressure.clone());
        self.pressure = pressures.reduce(Pressure::join);
        self.end_ns = later.end_ns;
        self.length_ns = self.length_ns.saturating_add(later.length_ns);
        self.intervals += later.intervals;
    }
}

pub fn mean(times: &Option<Distribution>) -> Option<f64> {
    Some(times.as_ref()?.mean)
}

pub fn p50(times: &Option<Distribution>) -> Option<f64> {
    Some(times.as_ref()?.p50? as f64)
}

pub fn p99(times: &Option<Distribution>) -> Option<f64> {
    Some(times.as_ref()?.p99? as f64)
}

fn weighted(first: Option<f64>, second: Option<f64>, weights: [u64; 2]) -> Option<f64> {
    let [first_weight, second_weight] = weights.map(|weight| weight as f64);
    let sum = first.unwrap_or(0.0) * first_weight + second.unwrap_or(0.0) * second_weight;
    first.or(second).map(|_| sum / (first_weight + second_weight).max(1.0))
}

fn add_times(total: &mut Option<Distribution>, more: &Option<Distribution>, counts: [u64; 2]) {
    let Some(more) = more else { return };
    let Some(total) = total else { return *total = Some(more.clone()) };
    total.mean = weighted(Some(total.mean), Some(more.mean), counts).unwrap_or(total.mean);
    (total.min, total.max) = (total.min.min(more.min), total.max.max(more.max));
    (total.p50, total.p90) = (total.p50.max(more.p50), total.p90.max(more.p90));
    total.p95 = total.p95.max(more.p95);
    (total.p99, total.p999) = (total.p99.max(more.p99), total.p999.max(more.p999));
}

fn add_stats(total: &mut Stats, more: &Stats, lengths: [u64; 2]) {
    let counts = [total.count, more.count];
    total.per_second = weighted(total.per_second, more.per_second, lengths);
    total.efficiency = weighted(total.efficiency, more.efficiency, lengths);
    total.profiled_ns = weighted(total.profiled_ns, more.profiled_ns, counts);
    add_times(&mut total.exec_ns, &more.exec_ns, counts);
    add_times(&mut total.e2e_ns, &more.e2e_ns, counts);
    total.count = total.count.saturating_add(more.count);
    total.errors = total.errors.saturating_add(more.errors);
}

fn add_requests(total: &mut Requests, more: &Requests, lengths: [u64; 2]) {
    add_times(&mut total.latency_ns, &more.latency_ns, [total.served, more.served]);
    add_times(&mut total.lag_ns, &more.lag_ns, [total.offered, more.offered]);
    for (rate, more) in [
        (&mut total.offered_per_second, more.offered_per_second),
        (&mut total.achieved_per_second, more.achieved_per_second),
        (&mut total.goodput_per_second, more.goodput_per_second),
    ] {
        *rate = weighted(*rate, more, lengths);
    }
    for (count, more) in [
        (&mut total.offered, more.offered),
        (&mut total.met, more.met),
        (&mut total.missed, more.missed),
        (&mut total.dropped, more.dropped),
        (&mut total.served, more.served),
        (&mut total.cold_starts, more.cold_starts),
    ] {
        *count = count.saturating_add(more);
    }
    total.backlog = more.backlog;
}

/// Only what the charts and a comparison show.
fn add_tokens(total: &mut Tokens, more: &Tokens, lengths: [u64; 2]) {
    let answers = [total.answers, more.answers];
    add_times(&mut total.ttft_ns, &more.ttft_ns, answers);
    add_times(&mut total.itl_ns, &more.itl_ns, answers);
    add_times(&mut total.tpot_ns, &more.tpot_ns, answers);
    total.output_per_second = weighted(total.output_per_second, more.output_per_second, lengths);
    total.input_per_second = weighted(total.input_per_second, more.input_per_second, lengths);
    for (count, more) in [(&mut total.short, more.short), (&mut total.unmeasured, more.unmeasured)]
    {
        *count = more.map(|more| more.saturating_add(count.unwrap_or(0)));
    }
    total.answers = total.answers.saturating_add(more.answers);
}

#[derive(Debug, Default)]
pub struct Timeline {
    pub points: Vec<Period>,
    /// How many times neighbouring points have been joined.
    joins: u32,
    pub whole: Period,
    /// Each with the end of its interval.
    pub findings: Vec<(u64, Finding)>,
    /// By worker and GPU, over the intervals that list that GPU.
    pub gpus: HashMap<(String, u32), Period>,
}

impl Timeline {
    /// Takes in the fleet's figures.
    pub fn add(&mut self, interval: &Interval) {
        let period = Period::of(interval);
        self.whole.extend(&period);
        let full = self.intervals_per_point();
        match self.points.last_mut() {
            Some(last) if last.intervals < full => last.extend(&period),
            _ => self.points.push(period),
        }
        if self.points.len() > MOST_POINTS {
            let mut points = std::mem::take(&mut self.points).into_iter();
            while let Some(mut joined) = points.next() {
                points.next().iter().for_each(|later| joined.extend(later));
                self.points.push(joined);
            }
            self.joins += 1;
        }
    }

    /// Also keeps what is needed to stand in for a summary that was never written.
    pub fn add_in_detail(&mut self, interval: &Interval) {
        self.add(interval);
        let room = MOST_FINDINGS - self.findings.len();
        let findings = interval.findings.iter().take(room);
        self.findings.extend(findings.map(|finding| (interval.end_ns, finding.clone())));
        for gpu in &interval.gpus {
            let Period { load, infer, .. } =
                self.gpus.entry((gpu.worker.clone(), gpu.gpu)).or_default();
            // Only the times are used, so the rates need no weights.
            add_stats(load, &gpu.load, [0, 1]);
            add_stats(infer, &gpu.infer, [0, 1]);
        }
    }

    pub fn intervals_per_point(&self) -> u64 {
        1 << self.joins
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_keeps_its_totals_and_its_one_spike() {
        let times = |ns: u64| serde_json::json!({"min": ns, "mean": ns, "p99": ns, "max": ns});
        let mut timeline = Timeline::default();
        for second in 1..=86_400 {
            let mut interval = Interval::default();
            (interval.end_ns, interval.length_ns) = (second * 1_000_000_000, 1_000_000_000);
            let (count, ns) = if second == 50_000 { (0, 9_000) } else { (100, 1_000) };
            (interval.infer.count, interval.infer.per_second) = (count, Some(count as f64));
            interval.infer.e2e_ns = serde_json::from_value(times(ns)).unwrap();
            timeline.add(&interval);
        }
        assert!(timeline.points.len() <= MOST_POINTS);
        assert_eq!(timeline.points.iter().map(|point| point.infer.count).sum::<u64>(), 8_639_900);
        let p99 = |point: &&Period| point.infer.e2e_ns.as_ref().unwrap().p99 == Some(9_000);
        assert_eq!(timeline.points.iter().filter(p99).count(), 1);
        assert!((timeline.whole.infer.per_second.unwrap() - 8_639_900.0 / 86_400.0).abs() < 1e-6);
    }
}
