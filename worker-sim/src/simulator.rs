//! What to simulate.

use std::{io, path::PathBuf};

use worker_core::{ModelDir, Worker};

use crate::{
    Fault, ParseFaultError, device::SimulatedDevice, fault::Settings, misbehaviour::Misbehaving,
    planted::Planted,
};

/// A V100's, as in Clockwork.
pub(crate) const DEFAULT_CACHE_PAGES: u32 = 1376;
const MAX_GPUS: u32 = 4096;
const MAX_WORKERS: u32 = 10_000;
const MAX_FLEET_GPUS: u32 = 1 << 18;
pub(crate) const MAX_THREADS: u32 = 1024;
const MAX_CACHE_PAGES: u32 = 1 << 20;

/// A checked description of one simulated worker, or of several that are alike.
#[derive(Clone, Debug)]
pub struct Simulator {
    pub(crate) workers: u32,
    pub(crate) gpus: u32,
    pub(crate) threads: u32,
    pub(crate) cache_pages: u32,
    pub(crate) model_dir: Option<ModelDir>,
    seed: u64,
    faults: Vec<Settings>,
}

impl Simulator {
    /// Starts from one healthy worker with one GPU.
    pub fn builder() -> Builder {
        let simulator = Self {
            workers: 1,
            gpus: 1,
            threads: 1,
            cache_pages: DEFAULT_CACHE_PAGES,
            model_dir: None,
            seed: 0,
            faults: Vec::new(),
        };
        Builder { simulator, model_dir: None, faults: Vec::new() }
    }

    pub(crate) fn service(&self, worker: u32) -> Misbehaving {
        let faults =
            self.faults.iter().filter(|fault| fault.worker.is_none_or(|only| only == worker));
        let planted = Planted::new(faults.cloned(), self.seed ^ (u64::from(worker) << 32));
        Misbehaving::new(Worker::new(SimulatedDevice::new(self.clone(), worker, planted)))
    }
}

/// Builds a [`Simulator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    simulator: Simulator,
    model_dir: Option<PathBuf>,
    faults: Vec<Fault>,
}

impl Builder {
    /// GPUs in each worker, from 1 to 4,096.
    pub fn gpus(mut self, count: u32) -> Self {
        self.simulator.gpus = count;
        self
    }

    /// How many workers, from 1 to 10,000. Each has its own port, models and caches.
    pub fn workers(mut self, count: u32) -> Self {
        self.simulator.workers = count;
        self
    }

    /// How many threads may be at work once it [listens](Simulator::listen), from 1, the default, to
    /// 1,024. A worker is served by one thread; those that are left over expand LZ4 inputs.
    pub fn threads(mut self, count: u32) -> Self {
        self.simulator.threads = count;
        self
    }

    /// 16 MiB pages in each GPU's cache; 1,376 by default.
    pub fn cache_pages(mut self, count: u32) -> Self {
        self.simulator.cache_pages = count;
        self
    }

    /// A folder of `PATH.measurements` files. No file outside it is opened.
    pub fn model_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.model_dir = Some(folder.into());
        self
    }

    /// Seeds the faults' randomness.
    pub fn seed(mut self, seed: u64) -> Self {
        self.simulator.seed = seed;
        self
    }

    /// Plants one more fault.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Simulator, BuildError> {
        let mut simulator = self.simulator;
        let Simulator { workers, gpus, threads, cache_pages, .. } = simulator;
        for (setting, value, max) in [
            ("gpus", gpus, MAX_GPUS),
            ("workers", workers, MAX_WORKERS),
            ("threads", threads, MAX_THREADS),
            ("cache-pages", cache_pages, MAX_CACHE_PAGES),
            ("workers times gpus", workers.saturating_mul(gpus), MAX_FLEET_GPUS),
        ] {
            if !(1..=max).contains(&value) {
                return Err(BuildError::OutOfRange { setting, value, max });
            }
        }
        for fault in self.faults {
            let settings = fault
                .settings()
                .map_err(|cause| BuildError::BadFault { fault: fault.to_string(), cause })?;
            for (target, chosen, count) in
                [("GPU", settings.gpu, gpus), ("worker", settings.worker, workers)]
            {
                if chosen.is_some_and(|chosen| chosen >= count) {
                    return Err(BuildError::NoSuchTarget {
                        fault: fault.to_string(),
                        target,
                        count,
                    });
                }
            }
            simulator.faults.push(settings);
        }
        if let Some(path) = self.model_dir {
            simulator.model_dir =
                Some(ModelDir::open(&path).map_err(|cause| BuildError::ModelDir { path, cause })?);
        }
        Ok(simulator)
    }
}

/// Why a [`Simulator`] cannot be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum BuildError {
    /// A count is 0 or over its limit.
    #[error("{setting} must be from 1 to {max}, not {value}")]
    #[non_exhaustive]
    OutOfRange { setting: &'static str, value: u32, max: u32 },
    /// A fault would never strike.
    #[error("the fault {fault:?} names a {target} that does not exist: they count from 0 to {}", count - 1)]
    #[non_exhaustive]
    NoSuchTarget { fault: String, target: &'static str, count: u32 },
    /// The model folder cannot be used.
    #[error("cannot use {path:?} as the model folder: {cause}")]
    #[non_exhaustive]
    ModelDir { path: PathBuf, cause: io::Error },
    /// A fault was given a value out of range, or a key that its kind does not take.
    #[error("cannot plant the fault {fault:?}: {cause}")]
    #[non_exhaustive]
    BadFault { fault: String, cause: ParseFaultError },
}
