//! Watches a probe's intervals, and ends it once it is decided or at its cap.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use stress_controller::{
    Observer, Stopper,
    report::{Interval, Summary},
};

use super::{flags::Plan, probe::Outcome};

/// Each look is a chance to be wrong, so they are few: each this much later than the last.
const LOOK_AGAIN_AFTER: f64 = 1.5;

/// What a probe's intervals show that its summary does not.
#[derive(Clone, Debug, Default)]
pub struct Sightings {
    requests: u64,
    misses: u64,
    most_misses_in_an_interval: u64,
    backlogs: Vec<u64>,
}

impl Sightings {
    /// The backlog all through the last quarter is above any in the first, and twice as large.
    pub fn backlog_grows(&self) -> bool {
        let quarter = self.backlogs.len() / 4;
        let (first, last) =
            (&self.backlogs[..quarter], &self.backlogs[self.backlogs.len() - quarter..]);
        last.iter().min().copied() > first.iter().max().map(|most| most + 2)
            && last.iter().sum::<u64>() > 2 * first.iter().sum::<u64>()
    }

    fn is_decided(&self, plan: &Plan) -> bool {
        // Requests that are still under way may add a few misses.
        let to_come = if self.misses > 0 { 1 + self.misses / 20 } else { 0 };
        // A single stall is no reason to give up early: a longer probe may outweigh it.
        let spread_misses = self.misses - self.most_misses_in_an_interval;
        self.backlog_grows()
            || plan.test.decide(self.requests, self.misses + to_come) == Outcome::Pass
            || plan.test.decide(self.requests, spread_misses) == Outcome::Fail
    }
}

pub struct Watch {
    plan: Plan,
    cap: Duration,
    /// `None` once the probe has been told to stop.
    next_look: Option<Duration>,
    sightings: Sightings,
    result: Arc<OnceLock<Sightings>>,
    stopper: Arc<OnceLock<Stopper>>,
}

impl Watch {
    /// Also gives where its sightings will be, and where to put the run's stopper.
    pub fn new(plan: Plan, rate: f64) -> (Self, Arc<OnceLock<Sightings>>, Arc<OnceLock<Stopper>>) {
        let (result, stopper) = (Arc::default(), Arc::default());
        let watch = Self {
            plan,
            cap: plan.cap(rate),
            next_look: Some(plan.shortest),
            sightings: Sightings::default(),
            result: Arc::clone(&result),
            stopper: Arc::clone(&stopper),
        };
        (watch, result, stopper)
    }
}

impl Observer for Watch {
    fn interval(&mut self, interval: &Interval) {
        let Some(look) = self.next_look else { return };
        if let Some(requests) = &interval.requests {
            let (seen, misses) = (&mut self.sightings, requests.offered - requests.met);
            (seen.requests, seen.misses) = (seen.requests + requests.offered, seen.misses + misses);
            seen.most_misses_in_an_interval = seen.most_misses_in_an_interval.max(misses);
            seen.backlogs.extend(requests.backlog);
        }
        let elapsed = Duration::from_nanos(interval.end_ns);
        if elapsed >= self.cap || (elapsed >= look && self.sightings.is_decided(&self.plan)) {
            self.next_look = None;
            self.stopper.get().into_iter().for_each(Stopper::stop);
        } else if elapsed >= look {
            self.next_look = Some(look.mul_f64(LOOK_AGAIN_AFTER));
        }
    }

    fn finished(&mut self, _: &Summary) {
        self.result.get_or_init(|| self.sightings.clone());
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use stress_controller::report::Requests;

    use super::*;

    /// When a probe with an SLO of 15 ms is stopped, given each 100 ms's misses and backlog.
    fn seconds_until_stopped(rate: u64, each: impl Fn(u64) -> (u64, u64)) -> f64 {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            flags: crate::search::SearchFlags,
        }
        let plan = Line::parse_from(["search", "--slo", "15ms"]).flags.plan().unwrap();
        let (mut watch, ..) = Watch::new(plan, rate as f64);
        let is_last = |&tenth: &u64| {
            let (mut interval, mut requests) = (Interval::default(), Requests::default());
            let (misses, backlog) = each(tenth);
            (requests.offered, requests.met, requests.backlog) =
                (rate / 10, rate / 10 - misses, Some(backlog));
            (interval.end_ns, interval.requests) = (tenth * 100_000_000, Some(requests));
            watch.interval(&interval);
            watch.next_look.is_none()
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
