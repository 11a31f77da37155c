//! A run's settings, and their checks.

mod baseline;
mod thresholds;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use clockwork_proto::ActionKind;
use gpu_health::{Floors, Kind, Severity, Standard};
pub(crate) use gpu_health::{Level, Test};

pub(crate) use self::baseline::Baseline;
pub use self::thresholds::{Thresholds, Verify};
use crate::{
    report::{Step, requirement::Requirement},
    types::{Capabilities, ConfigError, nanos},
};

const MAX_COPIES: u64 = 1 << 16;
const MAX_PATH_BYTES: usize = 4096;
const LONGEST_ANSWER: Duration = Duration::from_secs(3600);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 86_400);

#[derive(Clone, Debug)]
pub(crate) struct ModelSpec {
    pub path: String,
    pub copies: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub models: Vec<ModelSpec>,
    pub batch: u32,
    pub gpus_per_worker: Option<u32>,
    pub expect_gpus: Option<u32>,
    /// By worker, in place of `expect_gpus`.
    pub expect_gpus_of: BTreeMap<usize, u32>,
    pub warmup: Duration,
    pub duration: Option<Duration>,
    pub interval: Duration,
    pub timeout: Duration,
    pub load_timeout: Duration,
    pub connect_timeout: Duration,
    pub ignore_worker_errors: bool,
    pub send_inputs: bool,
    pub verify: Option<Verify>,
    pub requirements: Vec<Requirement>,
    pub severities: BTreeMap<Kind, Severity>,
    pub thresholds: Thresholds,
    pub seed: u64,
    pub fails_on_warnings: bool,
    /// A source of servers' memory was given, which asks for `memory-growth`.
    pub watches_memory: bool,
    /// If the run is a health check.
    pub level: Option<Level>,
    /// How long that check gives each test on its own.
    pub planned: BTreeMap<Test, Duration>,
    pub steps: Vec<Step>,
    pub floors: Floors,
    pub baseline: Arc<Baseline>,
    /// The workers that a retest has only borrowed.
    pub partners: BTreeSet<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            batch: 1,
            gpus_per_worker: None,
            expect_gpus: None,
            expect_gpus_of: BTreeMap::new(),
            warmup: Duration::ZERO,
            duration: None,
            interval: Duration::from_secs(1),
            timeout: Duration::from_secs(10),
            load_timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(10),
            ignore_worker_errors: false,
            send_inputs: false,
            verify: None,
            requirements: Vec::new(),
            severities: BTreeMap::new(),
            thresholds: Thresholds::default(),
            seed: 0,
            fails_on_warnings: false,
            watches_memory: false,
            level: None,
            planned: BTreeMap::new(),
            steps: Vec::new(),
            floors: Floors::default(),
            baseline: Arc::default(),
            partners: BTreeSet::new(),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), ConfigError> {
        self.check_models()?;
        if let Some(test) = self.collectives().next().filter(|_| self.level.is_none()) {
            let problem = format!(
                "burn/{test} joins several cards, so only `check --tests {test}` can run it"
            );
            return Err(ConfigError::new("model", problem));
        }
        for (setting, count) in [
            ("batch", Some(self.batch)),
            ("gpus", self.gpus_per_worker),
            ("expect-gpus", self.expect_gpus),
            ("expect-gpus", self.expect_gpus_of.values().copied().min()),
        ] {
            if count == Some(0) {
                return Err(ConfigError::new(setting, format!("{setting} must be at least 1")));
            }
        }
        let instant = Duration::from_nanos(1);
        for (setting, time, least) in [
            ("warmup", self.warmup, Duration::ZERO),
            ("duration", self.duration.unwrap_or(instant), instant),
            ("interval", self.interval, SHORTEST_INTERVAL),
            ("timeout", self.timeout, instant),
            ("load-timeout", self.load_timeout, instant),
            ("connect-timeout", self.connect_timeout, instant),
        ] {
            if !(least..=LONGEST_TIME).contains(&time) {
                return Err(ConfigError::new(
                    setting,
                    format!("{setting} must be from {least:?} to ten years, not {time:?}"),
                ));
            }
        }
        self.verify.as_ref().map_or(Ok(()), Verify::check)?;
        self.thresholds.check()
    }

    fn check_models(&self) -> Result<(), ConfigError> {
        let mut seen = HashSet::new();
        for ModelSpec { path, copies } in &self.models {
            if !(1..=MAX_PATH_BYTES).contains(&path.len()) || path.contains(char::is_control) {
                let problem = format!(
                    "a model's path must be 1 to {MAX_PATH_BYTES} bytes without control characters, not {path:?}"
                );
                return Err(ConfigError::new("model", problem));
            }
            if !seen.insert(path) {
                return Err(ConfigError::new(
                    "model",
                    format!("model {path:?} is listed twice; ask for more copies instead"),
                ));
            }
            if *copies == 0 {
                return Err(ConfigError::new("copies", "copies must be at least 1"));
            }
        }
        if self.models.iter().map(|model| u64::from(model.copies)).sum::<u64>() > MAX_COPIES {
            return Err(ConfigError::new(
                "copies",
                format!("there can be at most {MAX_COPIES} copies over all models"),
            ));
        }
        Ok(())
    }

    #[inline]
    pub fn timeout_of(&self, kind: ActionKind, capabilities: &Capabilities) -> Duration {
        let is_move = matches!(kind, ActionKind::LoadWeights | ActionKind::EvictWeights);
        if is_move && capabilities.is_server() { self.load_timeout } else { self.timeout }
    }

    /// When the engine gives an action up. Where the link keeps the timeouts, this is a backstop.
    #[inline]
    pub fn limit_of(&self, kind: ActionKind, capabilities: &Capabilities) -> Duration {
        let timeout = self.timeout_of(kind, capabilities);
        if capabilities.kind.is_llm() { timeout + LONGEST_ANSWER } else { timeout }
    }

    /// For each [`ModelId`](crate::ModelId), the index of its entry in `models`. Copies take turns,
    /// so that any stretch of ids is a fair mix of the models.
    pub fn entries_of_copies(&self) -> Vec<u32> {
        let mut copies: Vec<_> = (0..)
            .zip(&self.models)
            .flat_map(|(entry, model)| (0..model.copies).map(move |copy| (copy, entry)))
            .collect();
        copies.sort_unstable();
        copies.into_iter().map(|(_, entry)| entry).collect()
    }

    pub fn is_passive(&self) -> bool {
        self.level == Some(Level::Passive)
    }

    /// Whether burn-in tests are to run.
    pub fn has_tests(&self) -> bool {
        !self.is_passive() && self.models.iter().any(|model| Test::of_model(&model.path).is_some())
    }

    /// The tests that join cards. They take as long as they need, so the policy then ends the run.
    pub fn collectives(&self) -> impl Iterator<Item = Test> {
        let tests = self.models.iter().filter_map(|model| Test::of_model(&model.path));
        tests.filter(|test| test.is_collective())
    }

    /// How often facts are read. A health check's steps are short, so it reads up to 1,000 GPUs a second.
    pub fn facts_period(&self, gpus: usize) -> Duration {
        Duration::from_millis(if self.level.is_some() {
            gpus.clamp(1000, 5000) as u64
        } else {
            5000
        })
    }

    /// A health check churns a large fleet's GPUs a group at a time, to spare the network.
    pub fn churn_groups(&self, gpus: usize) -> usize {
        if self.level.is_some() { gpus.div_ceil(128).clamp(1, 8) } else { 1 }
    }

    pub fn expected_gpus(&self, worker: u32) -> Option<u32> {
        self.expect_gpus_of.get(&(worker as usize)).copied().or(self.expect_gpus)
    }

    /// What the rules need of these.
    pub fn standard(&self, capabilities: &Capabilities) -> Standard {
        Standard {
            level: self.level,
            workers: capabilities.kind,
            models: self.models.iter().map(|model| model.path.clone()).collect(),
            duration_ns: self.duration.map(nanos),
            planned_ns: self.planned.iter().map(|(&test, &time)| (test, nanos(time))).collect(),
            is_open_loop: false,
            verify: self.verify.is_some(),
            watches_memory: self.watches_memory,
            requirements: self.requirements.iter().map(ToString::to_string).collect(),
            floors: self.floors.clone(),
            slow_threshold: self.thresholds.slow,
            throttle_threshold: self.thresholds.throttle,
            severities: self.severities.clone(),
            fails_on_warnings: self.fails_on_warnings,
        }
    }
}
