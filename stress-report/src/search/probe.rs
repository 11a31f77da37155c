//! Watches a probe's intervals, and ends it once it is decided or at its cap.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use stress_controller::{
    Builder, Observer, Stopper,
    report::{Interval, Summary},
};

use super::{
    binomial::Decision,
    plan::Plan,
    probe_result::{Course, ProbeResult},
};

/// In the shortest probe, so that the backlog's trend shows.
const INTERVALS: u32 = 20;
/// Each look is a chance to be wrong, so they are few: each this much later than the last.
const LOOK_AGAIN_AFTER: f64 = 1.5;
const REQUESTS_IN_A_BRIEF_PROBE: u64 = 10;

/// What a probe's intervals show that its summary does not.
#[derive(Debug, Default)]
struct IntervalCounts {
    requests: u64,
    misses: u64,
    misses_by_interval: Vec<u64>,
    backlogs: Vec<u64>,
    /// The mean of the last interval in which a request was served.
    latency: Duration,
    /// The least of those means.
    least_latency: Option<Duration>,
}

impl IntervalCounts {
    /// The backlog all through the last quarter is above any in the first, and twice as large.
    fn backlog_grows(&self, plan: &Plan) -> bool {
        let quarter = self.backlogs.len() / 4;
        // A server's open requests are in the backlog, which swings for as long as a burst lasts.
        if plan.lone_request.is_some() && quarter < self.intervals_in_a_burst(plan) {
            return false;
        }
        let (first, last) =
            (&self.backlogs[..quarter], &self.backlogs[self.backlogs.len() - quarter..]);
        last.iter().min().copied() > first.iter().max().map(|most| most + 2)
            && last.iter().sum::<u64>() > 2 * first.iter().sum::<u64>()
    }

    fn intervals_in_a_burst(&self, plan: &Plan) -> usize {
        let burst = plan.burst(self.least_latency.unwrap_or_default());
        (burst.div_duration_f64(plan.shortest / INTERVALS).ceil() as usize).max(1)
    }

    /// The most misses that came together.
    fn worst_burst(&self, plan: &Plan) -> u64 {
        let (all, width) = (&self.misses_by_interval, self.intervals_in_a_burst(plan));
        let sums = all.iter().enumerate().scan(0, |sum, (index, misses)| {
            *sum = *sum + misses - index.checked_sub(width).map_or(0, |gone| all[gone]);
            Some(*sum)
        });
        sums.max().unwrap_or(0)
    }

    /// A single burst is no reason to give up early: a longer probe may outweigh it.
    fn without_worst_burst(&self, plan: &Plan) -> Decision {
        plan.decide(self.requests, self.misses - self.worst_burst(plan))
    }

    fn is_decided(&self, plan: &Plan, is_settled: bool) -> bool {
        // Requests that are still under way may add a few misses.
        let to_come = if self.misses > 0 { 1 + self.misses / 20 } else { 0 };
        self.backlog_grows(plan)
            || (is_settled && plan.decide(self.requests, self.misses + to_come) == Decision::Pass)
            || self.without_worst_burst(plan) == Decision::Fail
    }

    /// It has had at most one burst of misses, and that is over.
    fn is_promising(&self, plan: &Plan) -> bool {
        let mut lately = self.misses_by_interval.iter().rev().take(self.intervals_in_a_burst(plan));
        self.requests >= REQUESTS_IN_A_BRIEF_PROBE
            && lately.all(|&misses| misses == 0)
            && self.misses == self.worst_burst(plan)
    }
}

/// One run of a [`Search`](super::Search), which needs both [`attach`](Self::attach) and
/// [`stop_with`](Self::stop_with) in order to end.
#[derive(Debug)]
#[must_use]
pub struct Probe(Arc<Mutex<ProbeState>>);

#[derive(Debug)]
struct ProbeState {
    plan: Plan,
    rate: f64,
    /// It may end as soon as it looks good.
    may_be_brief: bool,
    time_left: Duration,
    /// Why it was ended before it could be decided, if it was.
    ended_early: Option<&'static str>,
    /// `None` once the probe has been told to stop.
    next_look: Option<Duration>,
    counts: IntervalCounts,
    stopper: Option<Stopper>,
}

impl Probe {
    pub(super) fn new(plan: Plan, rate: f64, may_be_brief: bool, time_left: Duration) -> Self {
        Self(Arc::new(Mutex::new(ProbeState {
            plan,
            rate,
            may_be_brief,
            time_left,
            ended_early: None,
            next_look: Some(plan.shortest),
            counts: IntervalCounts::default(),
            stopper: None,
        })))
    }

    /// The fewest requests with which it can pass.
    pub fn fewest_to_pass(&self) -> u64 {
        self.0.lock().plan.fewest_to_pass()
    }

    /// The requests a second to offer.
    pub fn rate(&self) -> f64 {
        self.0.lock().rate
    }

    /// Sets the run's interval, and adds the observer that decides when it has seen enough. Give
    /// the run no duration.
    pub fn attach(&self, builder: Builder) -> Builder {
        let interval = self.0.lock().plan.shortest / INTERVALS;
        builder.interval(interval).observer(ProbeObserver(self.0.clone()))
    }

    /// Gives it the stopper of the controller or simulation, before that runs.
    pub fn stop_with(&self, stopper: Stopper) {
        self.0.lock().stopper = Some(stopper);
    }

    pub(super) fn judge(self, summary: &Summary) -> ProbeResult {
        let &ProbeState { ref plan, rate, ref counts, ended_early, .. } = &*self.0.lock();
        let (backlog_grows, worst_burst) = (counts.backlog_grows(plan), counts.worst_burst(plan));
        ProbeResult::judge(rate, plan, summary, Course { backlog_grows, worst_burst, ended_early })
    }
}

struct ProbeObserver(Arc<Mutex<ProbeState>>);

impl Observer for ProbeObserver {
    fn interval(&mut self, interval: &Interval) {
        let ProbeState {
            plan,
            rate,
            may_be_brief,
            time_left,
            ended_early,
            next_look,
            counts,
            stopper,
        } = &mut *self.0.lock();
        let Some(look) = *next_look else { return };
        if let Some(requests) = &interval.requests {
            let misses = requests.offered - requests.met;
            counts.requests += requests.offered;
            counts.misses += misses;
            counts.misses_by_interval.push(misses);
            // A queue shows in TTFT, and a trace has busy times of its own.
            counts
                .backlogs
                .extend(requests.backlog.filter(|_| plan.ttft.is_none() && plan.trace.is_none()));
            if let Some(latency) = &requests.latency_ns {
                counts.latency = Duration::from_nanos(latency.mean as u64);
                let least = counts.least_latency.get_or_insert(counts.latency);
                *least = counts.latency.min(*least);
            }
        }
        let elapsed = Duration::from_nanos(interval.end_ns);
        let is_settled = plan.is_settled(elapsed, counts.latency);
        let is_capped = is_settled
            && elapsed >= plan.cap(*rate)
            && (elapsed >= plan.cap_after_a_burst(*rate)
                || counts.without_worst_burst(plan) != Decision::Pass);
        // With no miss there is nothing to be wrong about, and the next look may be minutes away.
        let is_look = elapsed >= look
            || (plan.lone_request.is_some() && elapsed >= plan.shortest && counts.misses == 0);
        let is_done = is_capped || (is_look && counts.is_decided(plan, is_settled));
        if !is_done && elapsed >= *time_left {
            *ended_early = Some("the time limit came");
        } else if !is_done && *may_be_brief && is_look && is_settled && counts.is_promising(plan) {
            *ended_early = Some("a brief look on the way up");
        }
        if is_done || ended_early.is_some() {
            *next_look = None;
            stopper.iter().for_each(Stopper::stop);
        } else if elapsed >= look {
            *next_look = Some(look.mul_f64(LOOK_AGAIN_AFTER));
        }
    }
}

#[cfg(test)]
mod tests {
    use stress_controller::report::Requests;

    use super::*;

    /// When a probe with an SLO of 15 ms is stopped, given each 100 ms's misses and backlog.
    fn seconds_until_stopped(rate: u64, each: impl Fn(u64) -> (u64, u64)) -> f64 {
        let plan = Plan::new(Duration::from_millis(15), &Default::default()).unwrap();
        let mut observer = ProbeObserver(Probe::new(plan, rate as f64, false, Duration::MAX).0);
        let is_last = |&tenth: &u64| {
            let (mut interval, mut requests) = (Interval::default(), Requests::default());
            let (misses, backlog) = each(tenth);
            (requests.offered, requests.met, requests.backlog) =
                (rate / 10, rate / 10 - misses, Some(backlog));
            (interval.end_ns, interval.requests) = (tenth * 100_000_000, Some(requests));
            observer.interval(&interval);
            observer.0.lock().next_look.is_none()
        };
        (1..1000).find(is_last).unwrap() as f64 / 10.0
    }

    #[test]
    fn a_probe_goes_on_until_it_is_decided_or_capped() {
        assert_eq!(seconds_until_stopped(1000, |_| (0, 1)), 2.0, "passes, but no sooner");
        assert_eq!(seconds_until_stopped(1000, |_| (50, 1)), 2.0, "fails, but no sooner");
        assert_eq!(seconds_until_stopped(160, |_| (0, 1)), 3.0, "needs 459 requests");
        assert_eq!(seconds_until_stopped(1000, |_| (1, 1)), 10.0, "on the limit");
        assert_eq!(
            seconds_until_stopped(1000, |at| (if at == 3 { 35 } else { 0 }, 1)),
            6.8,
            "a stall"
        );
        assert_eq!(seconds_until_stopped(1000, |at| (1, 5 * at)), 2.0, "the backlog grows");
    }
}
