//! The figures by which cards' speeds are compared. The controller sums them up window by window.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Finding, Kind, Standard, WorkerKind, text::Nanos};

/// A run is watched in windows of this length, whatever its reporting interval.
pub const WINDOW: Duration = Duration::from_millis(500);
/// Trouble that lasts this many windows in a row is a finding, however long the run.
pub const SUSTAINED_WINDOWS: u32 = 4;
/// Chance moves a mean this far about once in a thousand times.
const STANDARD_ERRORS: f64 = 3.0;
/// Workers spend time between actions, and servers differ in which models they hold, so against
/// the profile and among servers it takes at least a halving.
const COARSE_SHARE: f64 = 0.5;

/// The worst of some trouble that was sustained, and when it was.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Episode<T> {
    pub worst: T,
    pub from_ns: u64,
    pub until_ns: u64,
}

impl Finding {
    /// Adds when it was, if it was sustained.
    pub(crate) fn during<T>(mut self, episode: Option<Episode<T>>) -> Self {
        let Some(Episode { from_ns, until_ns, .. }) = episode else { return self };
        let [from, until] = [from_ns, until_ns].map(|ns| Nanos(ns as f64));
        self.message += &format!(", between {from} and {until} into the run");
        self.count("first_at_ns", from_ns).count("last_at_ns", until_ns)
    }
}

/// A time that is worse than the one that it is compared with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Excess {
    pub ns: f64,
    pub reference_ns: f64,
}

impl Excess {
    /// How many times longer it is.
    pub fn ratio(self) -> f64 {
        self.ns / self.reference_ns
    }

    /// A finding about a GPU's device time. `against` has a `{}` for the reference time.
    pub fn of_task(self, task: Task, against: &str, standard: &Standard) -> Finding {
        let Task { model, is_infer, batch } = task;
        let work = if is_infer { format!("Infers of batch {batch}") } else { "loads".into() };
        let finding = (self.finding(&format!("{work} took"), against))
            .model(standard.model(model))
            .text("action", if is_infer { "infer" } else { "load" });
        if is_infer { finding.count("batch", batch) } else { finding }
    }

    /// A finding about some figure of a server's Infers of one model.
    pub fn of_server(self, model: &str, figure: &str, against: &str) -> Finding {
        let finding = self.finding(&format!("its Infers' {figure} time was"), against);
        finding.model(model).text("action", "infer").text("figure", figure)
    }

    fn finding(self, subject: &str, against: &str) -> Finding {
        let against = against.replace("{}", &Nanos(self.reference_ns).to_string());
        let (time, percent) = (Nanos(self.ns), 100.0 * (self.ratio() - 1.0));
        Finding::new(format!("{subject} {time} {against} (+{percent:.0}%)"))
            .count("measured_ns", self.ns as i64)
            .count("reference_ns", self.reference_ns as i64)
            .number("ratio", self.ratio())
    }
}

/// Work whose times are comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Task {
    /// Its place among the standard's models.
    pub model: u32,
    /// Otherwise it is a load.
    pub is_infer: bool,
    /// An Infer's batch size.
    pub batch: u32,
}

/// The mean of enough times that jitter alone cannot move it past a threshold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Mean {
    pub count: u64,
    pub ns: f64,
    /// That of the mean, and not of the samples.
    pub variance: f64,
}

impl Mean {
    /// The fewest samples that make one.
    pub const LEAST_COUNT: u64 = 4;

    /// How far the true mean may be from this one.
    pub fn margin(self) -> f64 {
        STANDARD_ERRORS * self.variance.sqrt()
    }
}

/// One GPU's device times for one task.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeviceTimes {
    /// The work.
    #[serde(flatten)]
    pub task: Task,
    /// What the worker promised, or 0.
    pub profiled_ns: u64,
    /// Over the whole run.
    pub times: Option<Mean>,
    /// Windows in which it was slow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub episode: Option<Episode<Slowness>>,
}

/// A mean against the lower of its profile and its peers'.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Slowness {
    pub excess: Excess,
    pub is_against_peers: bool,
}

impl Slowness {
    /// `None` with neither a profile nor a peer.
    pub fn of(mean: Mean, profiled_ns: u64, peers_ns: Option<f64>) -> Option<Self> {
        let profile = (profiled_ns != 0).then_some((profiled_ns as f64, false));
        let references = profile.into_iter().chain(peers_ns.map(|ns| (ns, true)));
        let (reference_ns, is_against_peers) = references.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(Self { excess: Excess { ns: mean.ns, reference_ns }, is_against_peers })
    }
}

/// What one lane of a GPU got done.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LaneEvidence {
    /// In the measured period.
    pub successes: u64,
    /// The longest that one action is profiled to take.
    pub longest_ns: u64,
    /// Over the whole run.
    pub work: Work,
    /// Windows in which it did little.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slow: Option<Episode<Shortfall>>,
    /// Windows in which it did next to nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled: Option<Episode<Shortfall>>,
}

/// A lane's pace is the profiled time of what it completed, over the time for which its worker had
/// something for it to do. That suits any policy, and leaves out what the controller and the
/// network add.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    /// Successes.
    pub count: f64,
    /// Their profiled time, or on a server their count.
    pub done_ns: f64,
    /// For how long the lane had anything outstanding.
    pub wanted_ns: f64,
    /// The end-to-end time of those that carry the worker's timestamps.
    pub outstanding_ns: f64,
    /// The part of it that they spent in the worker.
    pub in_worker_ns: f64,
}

/// Less work than a lane should have done.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Shortfall {
    pub work: Work,
    /// Of the work that it should have done.
    pub share: f64,
    pub is_against_peers: bool,
}

impl Work {
    /// For how long the worker had something to do: less the time that actions spent on the way.
    pub fn held_ns(self) -> f64 {
        self.wanted_ns - (self.wanted_ns.min(self.outstanding_ns) - self.in_worker_ns).max(0.0)
    }

    /// At its least: the first action may have begun before the period.
    pub fn pace(self) -> Option<f64> {
        let done_ns = self.done_ns * (1.0 - 1.0 / self.count);
        (self.count >= Mean::LEAST_COUNT as f64 && self.held_ns() > 0.0)
            .then(|| (done_ns / self.held_ns()).min(1.0))
    }

    /// Whether it is little enough to be `slow-gpu` or `no-progress`, whichever `kind` is.
    pub fn shortfall(
        self,
        kind: Kind,
        longest_ns: u64,
        peers_pace: Option<f64>,
        standard: &Standard,
    ) -> Option<Shortfall> {
        // Each action must also have lost some time, so that a busy host is not taken for a bad card.
        let (least_share, allowance_ns) = match kind {
            Kind::NoProgress => (0.1, 5e6),
            _ => (1.0 / (1.0 + 2.0 * standard.slow_threshold), 1e6),
        };
        // At its most: one more action may be all but done.
        let one_ns = if self.count == 0.0 { longest_ns as f64 } else { self.done_ns / self.count };
        let against = |pace: f64, least_share: f64, is_against_peers| {
            let most_ns = (self.done_ns + one_ns) / pace;
            let is_short = most_ns < least_share * self.held_ns()
                && self.held_ns() - most_ns > allowance_ns * self.count;
            let share = self.done_ns / pace / self.held_ns();
            (is_short && one_ns > 0.0).then_some(Shortfall { work: self, share, is_against_peers })
        };
        let coarse_share = least_share.min(COARSE_SHARE);
        let peers_share = if standard.workers.is_server() { coarse_share } else { least_share };
        peers_pace.and_then(|pace| against(pace, peers_share, true)).or_else(|| {
            against(1.0, coarse_share, false)
                .filter(|_| self.in_worker_ns > 0.0 || self.count == 0.0)
        })
    }
}

/// The clock that a GPU's Infers carried.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Clock {
    /// The lowest that it has stayed at or under for as long as trouble must be sustained.
    pub lowest_mhz: Option<f64>,
    /// The windows that had enough readings.
    pub windows: u32,
    /// Readings that no window has taken.
    pub spare_readings: u64,
    /// Windows in which it was low.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub episode: Option<Episode<Throttling>>,
}

/// A clock against its settled value or its peers'.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Throttling {
    pub mhz: f64,
    pub usual_mhz: f64,
    pub is_against_peers: bool,
}

impl Throttling {
    /// Whether it is beyond the threshold.
    pub fn is_fault(&self, standard: &Standard) -> bool {
        self.mhz < self.usual_mhz * (1.0 - standard.throttle_threshold)
    }
}

/// A server's speed for one model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ServerSpeed {
    /// Its place among the standard's models.
    pub model: u32,
    /// The whole run's 10th percentile and median, if it had enough Infers.
    pub overall: Option<[Latency; 2]>,
    /// The windows that were compared with its own past.
    pub windows: u32,
    /// Windows in which it was slower than before.
    pub episode: Option<Episode<Excess>>,
}

/// A time, and how many Infers were outstanding on average. Each can have waited for the others.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Latency {
    pub ns: f64,
    pub concurrency: f64,
}

impl Latency {
    /// The most that it could take at the other's concurrency.
    pub fn at_concurrency_of(self, other: Self) -> f64 {
        self.ns * (other.concurrency / self.concurrency).max(1.0)
    }
}

impl WorkerKind {
    /// The figure that tells a server's speed, and how far its host's scheduler alone can move that.
    /// An answer's whole time goes with its length, so for a stream it is the time for each token.
    pub fn speed_figure(self) -> (&'static str, f64) {
        if self.streams() { ("median per-token", 0.5e6) } else { ("median end-to-end", 2e6) }
    }
}
