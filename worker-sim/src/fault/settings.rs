//! What a fault's spelling means.

use std::str::FromStr;

use clockwork_proto::{ActionKind, Status};
use gpu_health::Test;

use super::{Kind, ParseFaultError, catalogue::CATALOGUE};

/// The values of the key `action`.
pub(super) const ACTIONS: [(&str, ActionKind); 3] = [
    ("load", ActionKind::LoadWeights),
    ("infer", ActionKind::Infer),
    ("evict", ActionKind::EvictWeights),
];

/// A fault's keys, checked and with the defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub kind: Kind,
    pub worker: Option<u32>,
    pub gpu: Option<u32>,
    pub action: Option<ActionKind>,
    pub from_ns: u64,
    pub for_ns: u64,
    /// The share of chances that it takes, and how many it takes at most.
    pub rate: f64,
    pub count: u64,
    pub by: f64,
    pub time_ns: i64,
    pub status: Status,
    pub code: u32,
    test: Option<Test>,
}

impl FromStr for Settings {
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
            code: 0,
            test: None,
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

impl Settings {
    pub fn strikes_test(&self, test: Test) -> bool {
        self.test.is_none_or(|only| only == test)
    }

    /// On failure, says what the value must be.
    fn set(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        const WHOLE: &str = "a whole number";
        match key {
            "worker" => self.worker = Some(value.parse().or(Err(WHOLE))?),
            "gpu" => self.gpu = Some(value.parse().or(Err(WHOLE))?),
            "count" => self.count = value.parse().or(Err(WHOLE))?,
            "status" => self.status = Status(value.parse().or(Err(WHOLE))?),
            "code" => self.code = value.parse().or(Err(WHOLE))?,
            "test" => {
                self.test = Some(value.parse().or(Err("a burn-in test, such as bf16 or memory"))?);
            }
            "from" => self.from_ns = nanoseconds(value)? as u64,
            "for" => self.for_ns = nanoseconds(value)? as u64,
            "time" => match value.strip_prefix('-') {
                Some(behind) if self.kind == Kind::Skew => self.time_ns = -nanoseconds(behind)?,
                _ => self.time_ns = nanoseconds(value)?,
            },
            "rate" => self.rate = share(value, 1.0).ok_or("from 0 to 1, or from 0% to 100%")?,
            "by" => {
                self.by = match self.kind {
                    Kind::Throttle | Kind::Jitter | Kind::PowerLimit | Kind::LowPower => {
                        share(value, 0.99).ok_or("from 0% to 99%")?
                    }
                    Kind::Leak => share(value, 1.0).ok_or("from 0% to 100%")?,
                    _ => share(value, 1e6).ok_or("a share such as 30% or 0.3")?,
                }
            }
            _ => {
                let action = ACTIONS.iter().find(|action| action.0 == value);
                self.action = Some(action.ok_or("load, infer or evict")?.1);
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Fault;

    #[test]
    fn keys_override_the_defaults() {
        let fault: Settings =
            "delay: gpu=1, from=2s, for=1m, count=3, action=load".parse().unwrap();
        assert_eq!(
            (fault.gpu, fault.from_ns, fault.for_ns),
            (Some(1), 2_000_000_000, 60_000_000_000)
        );
        assert_eq!((fault.rate, fault.count, fault.time_ns), (1.0, 3, 1_000_000_000));
        assert_eq!("skew:time=-2ms".parse::<Settings>().unwrap().time_ns, -2_000_000);
    }

    #[test]
    fn every_kind_parses_bare_and_is_in_the_manual() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/worker-sim.md"))
                .unwrap();
        for &(name, kind, ..) in CATALOGUE {
            assert_eq!(name.parse::<Settings>().unwrap().kind, kind);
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
                let Settings { rate, by, .. } = fault.settings().unwrap();
                prop_assert!((0.0..=1.0).contains(&rate) && by.is_finite() && by >= 0.0);
                prop_assert_eq!(fault.to_string().parse(), Ok(fault));
            }
        }
    }
}
