//! Collects a run's settings.

use std::{collections::HashSet, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    controller::Controller,
    observer::{SharedObserver, wanted_by},
    threads::Threads,
};
use crate::{
    collector::Collector,
    detectors::{Detector, Records, Retest, check_testable},
    engine::{Coordinator, Engine, Reader, Setup},
    links::clockwork::tcp::Access,
    merge::EndedRun,
    policies::HealthCheck,
    report::{Kind, Severity, observer::Observer, requirement::Requirement},
    settings::{ModelSpec, Settings, Thresholds, Verify},
    types::{Capabilities, ConfigError, Endpoint},
};

const MAX_WORKERS: usize = 100_000;

/// Collects a run's settings. Start with [`Controller::builder`].
///
/// A clone has the same settings, and shares the observers: each sees every run of every clone.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(super) workers: Vec<Endpoint>,
    pub(super) access: Access,
    pub(super) settings: Settings,
    pub(super) threads: Threads,
    pub(super) observers: Vec<SharedObserver>,
    detectors: Vec<Arc<dyn Fn() -> Box<dyn Detector> + Send + Sync>>,
    retest: Option<Arc<Retest>>,
    #[cfg(feature = "http")]
    pub(super) servers: crate::links::servers::http::Servers,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            workers: Vec::new(),
            access: Access::default(),
            settings: Settings::default(),
            threads: Threads::Count(1),
            observers: Vec::new(),
            detectors: Vec::new(),
            retest: None,
            #[cfg(feature = "http")]
            servers: Default::default(),
        }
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

    /// Speaks only to workers that hold this secret, and over TLS. It is what their `--secret-file`
    /// holds: 16 or more random bytes.
    #[cfg(feature = "secret")]
    pub fn secret(self, secret: &[u8]) -> Result<Self, ConfigError> {
        let secret = clockwork_io::Secret::new(secret);
        let secret = secret.map_err(|error| ConfigError::new("secret-file", error.to_string()))?;
        Ok(self.shared_secret(secret))
    }

    /// For `stressctl`, which has checked the secret already.
    #[doc(hidden)]
    pub fn shared_secret(mut self, secret: clockwork_io::Secret) -> Self {
        self.access.secret = Some(secret);
        self
    }

    /// For `stressctl`'s launcher, whose workers are named after their nodes: where one listens, or
    /// why it could not be started.
    #[doc(hidden)]
    pub fn route(mut self, worker: Endpoint, route: Result<Endpoint, String>) -> Self {
        self.access.routes.insert(worker, route);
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

    /// How long to wait for a result: 10 s by default. The closing drain lasts at most 1 s more,
    /// unless it waits for a server's load or for a backlog of inputs.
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

    /// Makes a kind of finding a failure or a warning. Making it a failure asks for that check: the
    /// run is refused, or fails as `incomplete`, if the check cannot test every GPU.
    pub fn severity(mut self, kind: Kind, severity: Severity) -> Self {
        self.settings.severities.insert(kind, severity);
        self
    }

    /// Makes every warning that is found a failure, but for kinds given a [`severity`](Self::severity).
    pub fn fail_on_warnings(mut self, fails: bool) -> Self {
        self.settings.fails_on_warnings = fails;
        self
    }

    /// Adds a check of your own. `make` is called once for each run.
    pub fn detector<D: Detector>(mut self, make: impl Fn() -> D + Send + Sync + 'static) -> Self {
        self.detectors.push(Arc::new(move || Box::new(make())));
        self
    }

    /// Says how to treat workers that are inference servers.
    #[cfg(feature = "http")]
    pub fn servers(mut self, servers: crate::links::servers::http::Servers) -> Self {
        self.settings.watches_memory = servers.asks_for_memory();
        self.servers = servers;
        self
    }

    /// Sets the run up for that policy: its models, in place of any others, its length, and checked
    /// outputs. `link-degraded`, `below-spec`, `throttled`, `overheating` and `slow-gpu` become failures.
    pub fn health_check(mut self, check: &HealthCheck) -> Self {
        self.settings.level = Some(check.level());
        (self.settings.planned, self.settings.steps) = (check.planned(), check.steps());
        // A passive check ends itself, once the readings have settled.
        self.settings.duration = Some(check.duration()).filter(|_| !self.settings.is_passive());
        if !self.settings.is_passive() {
            self.settings.verify.get_or_insert_default();
        }
        self.settings.models.clear();
        let builder = self.warmup(Duration::ZERO);
        check.models().into_iter().fold(builder, |it, (path, copies)| it.model(path, copies))
    }

    /// Adds to the floors for `below-spec`, or replaces some, from JSON such as
    /// `[{"names": ["NVIDIA L4"], "floors": {"bf16": 45, "memory": 200}, "source": "our rack"}]`.
    pub fn floors(mut self, json: &str) -> Result<Self, ConfigError> {
        let added = self.settings.floors.extend(json);
        added.map(|()| self).map_err(|error| ConfigError::new("floors", error.to_string()))
    }

    /// Makes the cards that passed in a stored run peers of this run's cards.
    pub fn baseline(mut self, run: &EndedRun) -> Result<Self, ConfigError> {
        self.settings.baseline = Arc::new(run.passed_cards());
        match self.settings.baseline.cards.is_empty() {
            true => Err(ConfigError::new("baseline", "no GPU passed in that run")),
            false => Ok(self),
        }
    }

    /// Makes this a retest of some of a stored run's workers. Call it after the workers, floors and
    /// counts of GPUs are set, since it adds that run's to them. The last summary is of that run's
    /// whole fleet, with these workers' new evidence in place of the old.
    ///
    /// `loosened` says how this run asks less than that one did, such as `its level is lower`. Such a
    /// retest clears nothing. It is returned, as is the like if a floor is lower.
    pub fn retest(mut self, first: EndedRun, loosened: Option<String>) -> (Self, Option<String>) {
        let (expected, settings) = (first.expected_gpus(), &mut self.settings);
        for (place, worker) in self.workers.iter().enumerate() {
            let given = settings.expect_gpus_of.get(&place).copied().or(settings.expect_gpus);
            let most = given.max(expected.get(&*worker.to_string()).copied());
            settings.expect_gpus_of.extend(most.map(|count| (place, count)));
        }
        let mut retest = first.into_retest(loosened, &mut self.settings.floors);
        retest.partners.clone_from(&self.settings.partners);
        let loosened = retest.loosened.clone();
        (Self { retest: Some(Arc::new(retest)), ..self }, loosened)
    }

    /// Before [`retest`](Self::retest): these of its workers passed, and are there only as partners in
    /// the test of the network. They are given no other work, and their first results stand.
    pub fn partners(mut self, workers: impl IntoIterator<Item = String>) -> Self {
        self.settings.partners.extend(workers);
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

    /// Shares the workers among threads, if the policy [forks](crate::Policy::fork). By default the
    /// run takes one task of the caller's runtime, and a [`Handle`](crate::Handle)'s always does.
    pub fn threads(mut self, threads: Threads) -> Self {
        self.threads = threads;
        self
    }

    /// Adds an observer, which gets a thread of its own.
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.observers.push(Arc::new(Mutex::new(observer)));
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
        let capabilities = self.capabilities()?;
        if !capabilities.is_server() {
            self.settings.watches_memory = false;
        }
        self.check(&capabilities)?;
        Ok(Controller::new(self, capabilities))
    }

    fn capabilities(&self) -> Result<Capabilities, ConfigError> {
        if !self.workers.iter().any(Endpoint::is_server) {
            return Ok(Capabilities::WORKER);
        }
        if !self.workers.iter().all(Endpoint::is_server) {
            let problem = "inference servers and Clockwork workers cannot share a run";
            return Err(ConfigError::new("workers", problem));
        }
        if self.access.secret.is_some() {
            let problem = "it is for Clockwork workers; a server takes a bearer token or a header";
            return Err(ConfigError::new("secret-file", problem));
        }
        #[cfg(feature = "http")]
        return (self.servers.check(self.workers.len()))
            .map(|()| Capabilities { can_load: self.servers.may_load, ..Capabilities::SERVER });
        #[cfg(not(feature = "http"))]
        Err(ConfigError::new("workers", "a URL needs stress-controller's `http` feature"))
    }

    /// Only workers with profiles take copies of a model, and only the others can list their own.
    pub(super) fn check(&mut self, capabilities: &Capabilities) -> Result<(), ConfigError> {
        if self.settings.level.is_some() && capabilities.is_server() {
            return Err(ConfigError::new(
                "workers",
                "an inference server cannot run a health check",
            ));
        }
        if capabilities.is_server() {
            self.settings.models.iter_mut().for_each(|model| model.copies = 1);
        } else if self.settings.models.is_empty() {
            return Err(ConfigError::new("model", "there must be at least one model"));
        }
        self.threads.checked()?;
        self.settings.check()?;
        check_testable(&self.settings, capabilities)
    }

    /// An engine for each share of the workers, and the collector unless a lone engine has it.
    pub(super) fn engines(
        &self,
        workers: Vec<String>,
        shares: &[Range<usize>],
        capabilities: Capabilities,
        epoch_ns: u64,
    ) -> (Vec<Engine>, Option<Collector>) {
        let (settings, wanted) = (Arc::new(self.settings.clone()), wanted_by(&self.observers));
        let records = Records::new(settings.clone(), capabilities, workers.clone());
        let detectors = self.detectors.iter().map(|make| make()).collect();
        let mut collector = Some(Collector::new(records, detectors, wanted, epoch_ns));
        collector.iter_mut().for_each(|collector| collector.retest.clone_from(&self.retest));
        let reports_completions = !self.detectors.is_empty();
        let setup =
            Setup { settings, workers, capabilities, wanted, reports_completions, epoch_ns };
        let engine = |(share, membership): (&Range<usize>, _)| {
            let own = collector.take_if(|_| shares.len() == 1);
            let reader = own.map_or_else(Reader::elsewhere, |own| Reader::Here(Box::new(own)));
            Engine::new(&setup, share.clone(), membership, reader)
        };
        let mut engines: Vec<_> =
            shares.iter().zip(Coordinator::members(shares.len())).map(engine).collect();
        if let (Threads::Count(2..), 1, 2..) = (self.threads, shares.len(), setup.workers.len()) {
            engines[0].journal.note("the policy does not fork, so the run is on one thread");
        }
        (engines, collector)
    }
}
