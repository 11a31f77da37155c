//! The faults that can be planted.

mod catalogue;
mod settings;

use std::{fmt, str::FromStr, time::Duration};

use clockwork_proto::{ActionKind, Status};

#[cfg(feature = "cli")]
pub(crate) use self::catalogue::help;
pub(crate) use self::{catalogue::Kind, settings::Settings};

/// One way in which a simulated worker misbehaves: built from a constructor and setters, or parsed
/// from `KIND` or `KIND:key=value,...`. `worker-sim --help` and `docs/worker-sim.md` list the kinds,
/// their keys and their defaults.
///
/// This makes GPU 1 take 30% longer, from five seconds after the worker's first connection:
///
/// ```
/// use std::time::Duration;
/// use worker_sim::Fault;
///
/// let fault = Fault::slow(0.3).gpu(1).from(Duration::from_secs(5));
/// assert_eq!(fault.to_string(), "slow:by=0.3,gpu=1,from=5s");
/// ```
///
/// [`Builder::build`](crate::Builder::build) refuses what the parser would: a value out of range,
/// or a key that the kind does not take. Two faults are equal if they are spelled alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    spec: String,
}

/// One setter for each key.
impl Fault {
    /// Strikes only this worker, counted from 0.
    #[must_use]
    pub fn worker(self, index: u32) -> Self {
        self.with("worker", index)
    }

    /// Strikes only this GPU, counted from 0.
    #[must_use]
    pub fn gpu(self, index: u32) -> Self {
        self.with("gpu", index)
    }

    /// Begins this long after the worker's first connection.
    #[must_use]
    pub fn from(self, start: Duration) -> Self {
        self.with("from", spelled(start))
    }

    /// The key `for`: ends this long after it began.
    #[must_use]
    pub fn lasting(self, length: Duration) -> Self {
        self.with("for", spelled(length))
    }

    /// Strikes this share of the actions, from 0 to 1.
    #[must_use]
    pub fn rate(self, share: f64) -> Self {
        self.with("rate", share)
    }

    /// Strikes at most this many actions.
    #[must_use]
    pub fn count(self, actions: u64) -> Self {
        self.with("count", actions)
    }

    /// Strikes only `LoadWeights`, only `Infer` or only `EvictWeights`.
    #[must_use]
    pub fn action(self, kind: ActionKind) -> Self {
        let name = settings::ACTIONS
            .iter()
            .find(|action| action.1 == kind)
            .map_or(kind.name(), |action| action.0);
        self.with("action", name)
    }

    /// The status with which [`errors`](Self::errors) fails an action.
    #[must_use]
    pub fn status(self, status: Status) -> Self {
        self.with("status", status.0)
    }

    /// The code that an [`xid`](Self::xid) reports.
    #[must_use]
    pub fn code(self, code: u32) -> Self {
        self.with("code", code)
    }

    /// Strikes only this burn-in test, such as `bf16`.
    #[must_use]
    pub fn test(self, name: &str) -> Self {
        self.with("test", name)
    }

    /// How long a [`drift`](Self::drift) rises or a [`delay`](Self::delay) holds a result, or how
    /// far a [`skew`](Self::skew) puts the clock ahead.
    #[must_use]
    pub fn time(self, time: Duration) -> Self {
        self.with("time", spelled(time))
    }

    /// A negative `time`: how far a [`skew`](Self::skew) puts the clock behind.
    #[must_use]
    pub fn behind(self, time: Duration) -> Self {
        self.with("time", format_args!("-{}", spelled(time)))
    }

    fn with(self, key: &str, value: impl fmt::Display) -> Self {
        let separator = if self.spec.contains([':', ',']) { ',' } else { ':' };
        Self { spec: format!("{self}{separator}{key}={value}") }
    }

    pub(crate) fn settings(&self) -> Result<Settings, ParseFaultError> {
        self.spec.parse()
    }
}

/// Without spaces, so that a printed fault is one word to a shell.
fn spelled(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace(' ', "")
}

/// A fault's spelling is wrong. The message says how.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseFaultError(String);

impl FromStr for Fault {
    type Err = ParseFaultError;

    fn from_str(spec: &str) -> Result<Self, Self::Err> {
        spec.parse::<Settings>().map(|_| Self { spec: spec.into() })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Simulator;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_typed_fault_prints_as_a_spelling_that_parses_back() {
        let parsed = |spec: &str| spec.parse::<Fault>().unwrap();
        for (fault, spec) in [
            (Fault::hang(), "hang"),
            (Fault::drift(0.5).worker(2).time(90 * SECOND), "drift:by=0.5,worker=2,time=1m30s"),
            (Fault::freeze().from(SECOND / 4).lasting(Duration::ZERO), "freeze:from=250ms,for=0s"),
            (
                Fault::errors().rate(0.25).count(3).status(Status(53)),
                "errors:rate=0.25,count=3,status=53",
            ),
            (Fault::drop().action(ActionKind::EvictWeights), "drop:action=evict"),
            (Fault::skew().behind(SECOND + Duration::from_nanos(1)), "skew:time=-1s1ns"),
            (parsed("slow,by=10%").gpu(1), "slow,by=10%,gpu=1"),
        ] {
            assert_eq!(fault.to_string(), spec);
            assert_eq!(parsed(spec), fault);
        }
    }

    #[test]
    fn the_builder_refuses_what_the_parser_would() {
        for (fault, expected) in [
            (Fault::slow(f64::NAN), "must be a share"),
            (Fault::throttle(1.0), "from 0% to 99%"),
            (Fault::drop().rate(-0.1), "from 0 to 1"),
            (Fault::freeze().gpu(0), "freeze has no key \"gpu\""),
            (Fault::hang().from(Duration::MAX), "up to ten years"),
            (Fault::delay().behind(SECOND), "must be a duration"),
            (Fault::hang().action(ActionKind::ClearCache), "load, infer or evict"),
            (Fault::hang().gpu(1), "names a GPU that does not exist"),
        ] {
            let error = Simulator::builder().fault(fault).build().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
