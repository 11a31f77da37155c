//! A run's settings, and their checks.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use crate::{
    ActionKind, ConfigError, Controller, Endpoint, Observer,
    findings::{Kind, Requirement, Severity, Thresholds, Verify},
};

const MAX_WORKERS: usize = 100_000;
const MAX_COPIES: u64 = 1 << 16;
const MAX_PATH_BYTES: usize = 4096;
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
    /// The workers are inference servers, which take their time to load and make up no inputs.
    pub is_for_servers: bool,
    #[cfg(feature = "http")]
    pub servers: crate::http::Servers,
}

/// Collects a run's settings. Start with [`Controller::builder`].
#[must_use]
pub struct Builder {
    pub(crate) workers: Vec<Endpoint>,
    pub(crate) settings: Settings,
    pub(crate) observers: Vec<Box<dyn Observer>>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        let settings = Settings {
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
            is_for_servers: false,
            #[cfg(feature = "http")]
            servers: Default::default(),
        };
        Self { workers: Vec::new(), settings, observers: Vec::new() }
    }

    /// Adds a worker.
    pub fn worker(self, worker: Endpoint) -> Self {
        self.workers([worker])
    }

    /// Adds workers.
    pub fn workers(mut self, workers: impl IntoIterator<Item = Endpoint>) -> Self {
        self.workers.extend(workers);
        self
    }

    /// Adds a model, by the path that the workers know. Copies that a worker has already are reused.
    /// An inference server has one copy, whatever is asked.
    pub fn model(mut self, path: impl Into<String>, copies: u32) -> Self {
        self.settings.models.push(ModelSpec { path: path.into(), copies });
        self
    }

    /// The largest batch that will be sent, so that a worker that cannot run it is refused at the
    /// start. Models are registered for batches up to this or 32, whichever is more.
    pub fn largest_batch(mut self, size: u32) -> Self {
        self.settings.batch = size;
        self
    }

    /// Uses only the first `count` GPUs of each worker.
    pub fn gpus_per_worker(mut self, count: u32) -> Self {
        self.settings.gpus_per_worker = Some(count);
        self
    }

    /// A worker with fewer GPUs gets a `missing-gpu` finding.
    pub fn expect_gpus(mut self, count: u32) -> Self {
        self.settings.expect_gpus = Some(count);
        self
    }

    /// Like [`expect_gpus`](Self::expect_gpus), for the worker at this place in the list, from 0.
    pub fn expect_gpus_of(mut self, worker: usize, count: u32) -> Self {
        self.settings.expect_gpus_of.insert(worker, count);
        self
    }

    /// How long to run before measuring. None by default.
    pub fn warmup(mut self, time: Duration) -> Self {
        self.settings.warmup = time;
        self
    }

    /// How long to measure. By default the run goes on until it is finished or stopped.
    pub fn duration(mut self, time: Duration) -> Self {
        self.settings.duration = Some(time);
        self
    }

    /// How often observers get an [`Interval`](crate::report::Interval): 1 s by default, 10 ms at least.
    pub fn interval(mut self, time: Duration) -> Self {
        self.settings.interval = time;
        self
    }

    /// How long to wait for a result: 10 s by default. The closing drain lasts at most 1 s more.
    pub fn timeout(mut self, time: Duration) -> Self {
        self.settings.timeout = time;
        self
    }

    /// How long to wait for a model to be registered, or for a server to load or unload one: 10
    /// minutes by default.
    pub fn load_timeout(mut self, time: Duration) -> Self {
        self.settings.load_timeout = time;
        self
    }

    /// How long to keep trying a worker at the start: 10 s by default.
    pub fn connect_timeout(mut self, time: Duration) -> Self {
        self.settings.connect_timeout = time;
        self
    }

    /// Starts without the workers that are out of reach or refuse a model. They are findings, and
    /// join if they come up later.
    pub fn ignore_worker_errors(mut self, ignore: bool) -> Self {
        self.settings.ignore_worker_errors = ignore;
        self
    }

    /// Gives every Infer that has no input of its own a seeded one.
    pub fn send_inputs(mut self, send: bool) -> Self {
        self.settings.send_inputs = send;
        self
    }

    /// Compares outputs across time, copies and GPUs, for Infers that have no input of their own.
    pub fn verify(mut self, verify: Verify) -> Self {
        self.settings.verify = Some(verify);
        self
    }

    /// Adds a condition on the summary's figures.
    pub fn require(mut self, requirement: Requirement) -> Self {
        self.settings.requirements.push(requirement);
        self
    }

    /// Makes a kind of finding a failure or a warning.
    pub fn severity(mut self, kind: Kind, severity: Severity) -> Self {
        self.settings.severities.insert(kind, severity);
        self
    }

    /// Sets how far a GPU may stray before it is a finding.
    pub fn thresholds(mut self, thresholds: Thresholds) -> Self {
        self.settings.thresholds = thresholds;
        self
    }

    /// Seeds inputs and the policy's randomness: 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Adds an observer, which gets a thread of its own.
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.observers.push(Box::new(observer));
        self
    }

    /// Checks the settings. Nothing is connected until the controller runs.
    pub fn build(mut self) -> Result<Controller, ConfigError> {
        if !(1..=MAX_WORKERS).contains(&self.workers.len()) {
            return Err(ConfigError::new(
                "workers",
                format!("there must be from 1 to {MAX_WORKERS} workers"),
            ));
        }
        let mut seen = HashSet::new();
        if let Some(twice) = self
            .workers
            .iter()
            .find(|worker| !seen.insert((&worker.host, worker.port, worker.path())))
        {
            return Err(ConfigError::new("workers", format!("worker {twice} is listed twice")));
        }
        self.check_servers()?;
        self.settings.check()?;
        Ok(Controller::new(self))
    }

    fn check_servers(&mut self) -> Result<(), ConfigError> {
        self.settings.is_for_servers = self.workers.iter().any(Endpoint::is_server);
        if !self.settings.is_for_servers {
            return Ok(());
        }
        if !self.workers.iter().all(Endpoint::is_server) {
            let problem = "inference servers and Clockwork workers cannot share a run";
            return Err(ConfigError::new("workers", problem));
        }
        self.settings.models.iter_mut().for_each(|model| model.copies = 1);
        #[cfg(feature = "http")]
        return self.settings.servers.check(self.workers.len());
        #[cfg(not(feature = "http"))]
        Err(ConfigError::new("workers", "a URL needs stress-controller's `http` feature"))
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), ConfigError> {
        self.check_models()?;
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
        if self.models.is_empty() && !self.is_for_servers {
            return Err(ConfigError::new("model", "there must be at least one model"));
        }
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
    pub fn timeout_of(&self, kind: ActionKind) -> Duration {
        let is_move = matches!(kind, ActionKind::LoadWeights | ActionKind::EvictWeights);
        if self.is_for_servers && is_move { self.load_timeout } else { self.timeout }
    }

    pub fn expected_gpus(&self, worker: u32) -> Option<u32> {
        self.expect_gpus_of.get(&(worker as usize)).copied().or(self.expect_gpus)
    }

    pub fn severity(&self, kind: Kind) -> Severity {
        self.severities.get(&kind).copied().unwrap_or(kind.default_severity())
    }
}
