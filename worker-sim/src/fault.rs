//! The faults that can be planted, and their spelling.

use std::{fmt, str::FromStr};

use clockwork_proto::{ActionKind, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Slow,
    SlowProfile,
    Drift,
    Throttle,
    Interference,
    Jitter,
    Leak,
    Errors,
    Ecc,
    FlipBit,
    ZeroOutput,
    WrongOutput,
    Hang,
    Drop,
    Delay,
    Garbage,
    Duplicate,
    UnknownId,
    WrongType,
    WrongSize,
    MissingGpu,
    Disconnect,
    Freeze,
    StopReading,
    Skew,
}

/// Name, kind, the keys that it takes besides `worker`, their defaults, and what it does.
type Entry = (&'static str, Kind, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const CATALOGUE: &[Entry] = &[
    ("slow",         Kind::Slow,         "gpu from for rate count action by",     "by=30%",            "device time is longer"),
    ("slow-profile", Kind::SlowProfile,  "gpu by",                                "by=30%",            "device time is longer, and so is the worker's profile"),
    ("drift",        Kind::Drift,        "gpu from for action by time",           "by=50%,time=10s",   "device time rises by `by` over `time`, then stays"),
    ("throttle",     Kind::Throttle,     "gpu from for by",                       "by=30%",            "the clock falls, and Infers slow down with it"),
    ("interference", Kind::Interference, "gpu from for by",                       "by=30%",            "Infers are slower while a load is under way"),
    ("jitter",       Kind::Jitter,       "gpu from for action by",                "by=5%",             "device time varies evenly within plus or minus `by`"),
    ("leak",         Kind::Leak,         "gpu from for rate count by",            "by=95%",            "each load loses 1% of the cache, until `by` of it is gone"),
    ("errors",       Kind::Errors,       "gpu from for rate count action status", "rate=5%,status=2",  "actions fail"),
    ("ecc",          Kind::Ecc,          "gpu from",                              "from=2s",           "the card reports an uncorrected ECC error"),
    ("flip-bit",     Kind::FlipBit,      "gpu from for rate count",               "rate=1%",           "one bit of an output is flipped"),
    ("zero-output",  Kind::ZeroOutput,   "gpu from for rate count",               "",                  "outputs are all zeros"),
    ("wrong-output", Kind::WrongOutput,  "gpu from for rate count",               "rate=1%",           "an Infer returns the previous input's output"),
    ("hang",         Kind::Hang,         "gpu from for action",                   "",                  "actions are never run or answered"),
    ("drop",         Kind::Drop,         "gpu from for rate count action",        "rate=1%",           "actions run, and their results are lost"),
    ("delay",        Kind::Delay,        "gpu from for rate count action time",   "rate=1%,time=1s",   "results are sent `time` late"),
    ("garbage",      Kind::Garbage,      "gpu from for rate count action",        "count=1",           "bytes that are no frame take a result's place"),
    ("duplicate",    Kind::Duplicate,    "gpu from for rate count action",        "count=1",           "a result is sent twice"),
    ("unknown-id",   Kind::UnknownId,    "gpu from for rate count action",        "count=1",           "a result comes for an id that was never sent"),
    ("wrong-type",   Kind::WrongType,    "gpu from for rate count action",        "count=1",           "a result is of another action's type"),
    ("wrong-size",   Kind::WrongSize,    "gpu from for rate count",               "count=1",           "an Infer's output is 4 bytes too long"),
    ("missing-gpu",  Kind::MissingGpu,   "gpu from for",                          "gpu=0",             "the worker's state leaves the GPU out"),
    ("disconnect",   Kind::Disconnect,   "from for",                              "from=2s,for=0s",    "connections are closed, and new ones too while it lasts"),
    ("freeze",       Kind::Freeze,       "from for",                              "",                  "the worker neither reads nor answers"),
    ("stop-reading", Kind::StopReading,  "from for",                              "",                  "the worker answers what it has, and reads no more"),
    ("skew",         Kind::Skew,         "time",                                  "time=1h",           "the worker's clock is ahead (behind, with a minus sign)"),
];

/// One way in which a simulated worker misbehaves, parsed from `KIND` or `KIND:key=value,...`.
///
/// `slow:gpu=1,by=30%,from=5s,for=20m` makes GPU 1 take 30% longer for twenty minutes, starting
/// five seconds after the worker's first connection. `worker-sim --help` and `docs/worker-sim.md`
/// list the kinds and their keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    spec: String,
    pub(crate) kind: Kind,
    pub(crate) worker: Option<u32>,
    pub(crate) gpu: Option<u32>,
    pub(crate) action: Option<ActionKind>,
    pub(crate) from_ns: u64,
    pub(crate) for_ns: u64,
    /// The share of chances that it takes, and how many it takes at most.
    pub(crate) rate: f64,
    pub(crate) count: u64,
    pub(crate) by: f64,
    pub(crate) time_ns: i64,
    pub(crate) status: Status,
}

/// A fault's spelling is wrong. The message says how.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseFaultError(String);

impl FromStr for Fault {
    type Err = ParseFaultError;

    fn from_str(spec: &str) -> Result<Self, Self::Err> {
        let (name, options) = spec.split_once([':', ',']).unwrap_or((spec, ""));
        let name = name.trim();
        let Some(&(_, kind, keys, defaults, _)) = CATALOGUE.iter().find(|entry| entry.0 == name)
        else {
            let nearest = CATALOGUE
                .iter()
                .map(|entry| entry.0)
                .min_by_key(|known| strsim::levenshtein(known, name));
            let nearest = nearest.unwrap_or_default();
            return Err(ParseFaultError(format!(
                "there is no fault {name:?}; the nearest is {nearest:?}, and --help lists all"
            )));
        };
        let mut fault = Self {
            spec: spec.into(),
            kind,
            worker: None,
            gpu: None,
            action: None,
            from_ns: 0,
            for_ns: u64::MAX,
            rate: 1.0,
            count: u64::MAX,
            by: 0.0,
            time_ns: 0,
            status: Status::RUNTIME_ERROR,
        };
        // Whoever gives a rate or a count means that alone, and not the other's default as well.
        let says_how_often = options.contains("rate") || options.contains("count");
        let defaults = defaults.split(',').filter(|pair| {
            !(says_how_often && (pair.starts_with("rate") || pair.starts_with("count")))
        });
        for pair in defaults.chain(options.split(',')).filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair
                .split_once('=')
                .map_or((pair.trim(), ""), |(key, value)| (key.trim(), value.trim()));
            if key != "worker" && !keys.split(' ').any(|known| known == key) {
                return Err(ParseFaultError(format!(
                    "{name} has no key {key:?}; it takes: worker {keys}"
                )));
            }
            fault
                .set(key, value)
                .map_err(|wanted| ParseFaultError(format!("{key}={value:?} must be {wanted}")))?;
        }
        Ok(fault)
    }
}

impl Fault {
    /// On failure, says what the value must be.
    fn set(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        const WHOLE: &str = "a whole number";
        match key {
            "worker" => self.worker = Some(value.parse().or(Err(WHOLE))?),
            "gpu" => self.gpu = Some(value.parse().or(Err(WHOLE))?),
            "count" => self.count = value.parse().or(Err(WHOLE))?,
            "status" => self.status = Status(value.parse().or(Err(WHOLE))?),
            "from" => self.from_ns = nanoseconds(value)? as u64,
            "for" => self.for_ns = nanoseconds(value)? as u64,
            "time" => match value.strip_prefix('-') {
                Some(behind) if self.kind == Kind::Skew => self.time_ns = -nanoseconds(behind)?,
                _ => self.time_ns = nanoseconds(value)?,
            },
            "rate" => self.rate = share(value, 1.0).ok_or("from 0 to 1, or from 0% to 100%")?,
            "by" => {
                self.by = match self.kind {
                    Kind::Throttle | Kind::Jitter => share(value, 0.99).ok_or("from 0% to 99%")?,
                    Kind::Leak => share(value, 1.0).ok_or("from 0% to 100%")?,
                    _ => share(value, 1e6).ok_or("a share such as 30% or 0.3")?,
                }
            }
            _ => {
                self.action = Some(match value {
                    "load" => ActionKind::LoadWeights,
                    "infer" => ActionKind::Infer,
                    "evict" => ActionKind::EvictWeights,
                    _ => return Err("load, infer or evict"),
                })
            }
        }
        Ok(())
    }
}

fn nanoseconds(text: &str) -> Result<i64, &'static str> {
    const TEN_YEARS_NS: i64 = 315_576_000_000_000_000;
    let duration = humantime::parse_duration(text)
        .ok()
        .and_then(|duration| i64::try_from(duration.as_nanos()).ok());
    duration
        .filter(|&ns| ns <= TEN_YEARS_NS)
        .ok_or("a duration such as 500ms or 2s, up to ten years")
}

fn share(text: &str, max: f64) -> Option<f64> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    Some(number.parse::<f64>().ok()? / whole).filter(|share| (0.0..=max).contains(share))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spec)
    }
}

#[cfg(feature = "cli")]
pub(crate) fn help() -> String {
    let mut text = String::from(
        "Faults, as KIND or KIND:key=value,...\n  \
         worker=N, gpu=N   where it strikes, from 0 (default: everywhere)\n  \
         from=T, for=T     when, from the worker's first connection (default: always)\n  \
         rate=P, count=N   the share of actions that it strikes, and how many at most\n  \
         action=A          only load, infer or evict\n\n",
    );
    for (name, _, _, defaults, effect) in CATALOGUE {
        text += &format!("  {name:13} {defaults:17} {effect}\n");
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn keys_override_the_defaults() {
        let fault: Fault = "delay: gpu=1, from=2s, for=1m, count=3, action=load".parse().unwrap();
        assert_eq!(
            (fault.gpu, fault.from_ns, fault.for_ns),
            (Some(1), 2_000_000_000, 60_000_000_000)
        );
        assert_eq!((fault.rate, fault.count, fault.time_ns), (1.0, 3, 1_000_000_000));
        assert_eq!("skew:time=-2ms".parse::<Fault>().unwrap().time_ns, -2_000_000);
    }

    #[test]
    fn every_kind_parses_bare_and_is_in_the_manual() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/worker-sim.md"))
                .unwrap();
        for &(name, kind, ..) in CATALOGUE {
            assert_eq!(name.parse::<Fault>().unwrap().kind, kind);
            assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (spec, expected) in [
            ("slwo", "the nearest is \"slow\""),
            ("freeze:gpu=1", "freeze has no key \"gpu\""),
            ("errors:rate=2", "rate=\"2\" must be from 0 to 1"),
            ("slow:by=NaN", "must be a share"),
            ("slow:from=5", "must be a duration"),
        ] {
            let error = spec.parse::<Fault>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn what_parses_is_in_range_and_prints_back(spec in "(slow|drift|jitter|errors|skew|\\PC{0,4})(:((gpu|from|for|rate|by|time|\\PC)=-?([0-9.e]{1,22}|inf)(%|s|y|ns)?,?){0,3})?") {
            if let Ok(fault) = spec.parse::<Fault>() {
                prop_assert!((0.0..=1.0).contains(&fault.rate) && fault.by.is_finite() && fault.by >= 0.0);
                prop_assert_eq!(fault.to_string().parse(), Ok(fault));
            }
        }
    }
}
