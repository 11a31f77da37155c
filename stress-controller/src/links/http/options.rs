//! How to treat inference servers.

use std::{fmt, sync::Arc};

use super::samples::Samples;
use crate::types::{ConfigError, Endpoint};

const USUAL_DIM_SIZE: u32 = 16;

/// How to treat inference servers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Servers {
    pub(crate) may_load: bool,
    pub(crate) token: Option<Token>,
    pub(crate) dim_size: u32,
    pub(crate) samples: Arc<Samples>,
    pub(crate) metrics: Vec<Endpoint>,
    pub(crate) pids: Vec<u32>,
}

/// A secret, which does not print.
#[derive(Clone)]
pub(crate) struct Token(pub String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[token]")
    }
}

impl Default for Servers {
    fn default() -> Self {
        Self {
            may_load: false,
            token: None,
            dim_size: USUAL_DIM_SIZE,
            samples: Arc::default(),
            metrics: Vec::new(),
            pids: Vec::new(),
        }
    }
}

impl Servers {
    /// Lets the policy load and unload the run's models, which disrupts the servers' other clients.
    /// They are put back as they were found when the run ends, unless it is dropped. By default
    /// only Infers are sent, to models that are loaded.
    pub fn load_and_unload(mut self, is_allowed: bool) -> Self {
        self.may_load = is_allowed;
        self
    }

    /// Sends this in an `Authorization` header. It appears in no log, error or report.
    pub fn bearer_token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(Token(token.into()));
        self
    }

    /// The size of the variable dimensions of seeded inputs, other than the batch: 16 by default.
    pub fn dim_size(mut self, size: u32) -> Self {
        self.dim_size = size;
        self
    }

    /// Requests to send in place of seeded inputs. `json` holds requests of the protocol for every
    /// model, or `{"format": 1, "models": {"NAME": [REQUEST, ...]}}`.
    pub fn sample_requests(mut self, json: &str) -> Result<Self, ConfigError> {
        self.samples = Arc::new(Samples::parse(json)?);
        Ok(self)
    }

    /// Adds a Prometheus page on which to watch memory: one for each worker, in their order.
    pub fn metrics(mut self, url: &str) -> Result<Self, ConfigError> {
        self.metrics.push(Endpoint::from_url(url.trim(), "metrics")?);
        Ok(self)
    }

    /// Adds a process on this machine whose memory to watch, with that of its descendants: one for
    /// each worker, in their order.
    pub fn pid(mut self, pid: u32) -> Self {
        self.pids.push(pid);
        self
    }

    pub(crate) fn check(&self, workers: usize) -> Result<(), ConfigError> {
        for (setting, count) in [("metrics", self.metrics.len()), ("pid", self.pids.len())] {
            if count != 0 && count != workers {
                let problem =
                    format!("give one for each worker, in their order: {workers}, not {count}");
                return Err(ConfigError::new(setting, problem));
            }
        }
        if self.dim_size == 0 {
            return Err(ConfigError::new("dim-size", "dim-size must be at least 1"));
        }
        let is_unfit = |Token(token): &Token| {
            token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic())
        };
        if self.token.as_ref().is_some_and(is_unfit) {
            let problem = "the token must be one word of printable ASCII";
            return Err(ConfigError::new("token-file", problem));
        }
        Ok(())
    }
}
