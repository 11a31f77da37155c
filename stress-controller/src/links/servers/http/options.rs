//! How to treat inference servers.

use std::{fmt, str::FromStr, sync::Arc};

use parking_lot::Mutex;

use super::{
    client::Client,
    connections::Connector,
    gauges::{Gauges, ProcessTree},
    headers::Headers,
    samples::Samples,
};
use crate::{
    links::servers::openai::Llm,
    types::{ConfigError, Endpoint},
};

const USUAL_DIM_SIZE: u32 = 16;

/// What the servers speak. It parses from and prints as `auto`, `open-inference` or `openai`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// The first server to answer says. One that speaks both is taken for the first.
    #[default]
    Auto,
    /// The Open Inference Protocol.
    OpenInference,
    /// OpenAI's API, as LLM servers speak it.
    OpenAi,
}

impl FromStr for Api {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let mut all = [Self::Auto, Self::OpenInference, Self::OpenAi].into_iter();
        all.find(|api| api.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| ConfigError::new("api", "expected auto, open-inference or openai"))
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::OpenInference => "open-inference",
            Self::OpenAi => "openai",
        })
    }
}

/// How to treat inference servers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Servers {
    pub(crate) may_load: bool,
    pub(crate) can_reload: bool,
    token: Option<Token>,
    headers: Headers,
    pub(crate) dim_size: u32,
    pub(crate) samples: Arc<Samples>,
    pub(crate) metrics: Vec<Endpoint>,
    pub(crate) pids: Vec<u32>,
    api: Api,
    llm: Llm,
}

/// A secret, which does not print.
#[derive(Clone)]
struct Token(String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[token]")
    }
}

impl Default for Servers {
    fn default() -> Self {
        Self {
            may_load: false,
            can_reload: false,
            token: None,
            headers: Headers::default(),
            dim_size: USUAL_DIM_SIZE,
            samples: Arc::default(),
            metrics: Vec::new(),
            pids: Vec::new(),
            api: Api::Auto,
            llm: Llm::default(),
        }
    }
}

impl Servers {
    /// Says what the servers speak, so that they need not be asked.
    pub fn api(mut self, api: Api) -> Self {
        self.api = api;
        self
    }

    /// Says what to ask them, if they are LLM servers.
    pub fn with_llm(mut self, llm: Llm) -> Self {
        self.llm = llm;
        self
    }

    /// The prompts that [`Arrival::prompt`](crate::policies::Arrival::prompt) numbers, for LLM
    /// servers. Call it after [`with_llm`](Self::with_llm).
    pub fn trace_prompts(mut self, prompts: Vec<crate::types::TracePrompt>) -> Self {
        self.llm.set_trace_prompts(prompts);
        self
    }

    /// Lets the policy load and unload the run's models, which disrupts the servers' other clients.
    /// They are put back as they were found when the run ends, unless it is dropped. By default
    /// only Infers are sent, to models that are loaded.
    pub fn load_and_unload(mut self, is_allowed: bool) -> Self {
        self.may_load = is_allowed;
        self
    }

    /// Says that a server with no repository index can load again what is unloaded. By default such
    /// a server gets Infers only, since on KServe's an unload may be for good.
    pub fn can_reload(mut self, can: bool) -> Self {
        self.can_reload = can;
        self
    }

    /// Adds a header to every request. Its value appears in no log, error or report.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        self.headers.add(name, value)?;
        Ok(self)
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

    /// Adds a Prometheus page on which to watch memory, and an LLM server's queue: one for each
    /// worker, in their order.
    pub fn metrics(mut self, url: &str) -> Result<Self, ConfigError> {
        let page = Endpoint::from_url(url.trim(), "metrics")?;
        if page.is_grpc() {
            return Err(ConfigError::new(
                "metrics",
                "a page's URL begins with http:// or https://",
            ));
        }
        self.metrics.push(page);
        Ok(self)
    }

    /// Adds a process on this machine whose memory to watch, with that of its descendants: one for
    /// each worker, in their order.
    pub fn pid(mut self, pid: u32) -> Self {
        self.pids.push(pid);
        self
    }

    pub(crate) fn known_api(&self) -> Option<Api> {
        Some(self.api).filter(|&api| api != Api::Auto)
    }

    pub(crate) fn llm(&self) -> &Llm {
        &self.llm
    }

    pub(crate) fn has_samples(&self) -> bool {
        !self.samples.by_model.is_empty() || !self.samples.of("").is_empty()
    }

    /// An LLM server's page is worth watching with no churn too, so then it asks for nothing.
    pub(crate) fn asks_for_memory(&self) -> bool {
        let is_for_memory = self.may_load || self.api == Api::OpenInference;
        !self.pids.is_empty() || (!self.metrics.is_empty() && is_for_memory)
    }

    /// Those of the worker at this place in the list.
    pub(crate) fn gauges(&self, index: usize, worker: &Endpoint, connector: &Connector) -> Gauges {
        let page = self.metrics.get(index).map(|page| {
            // Secrets are for the server, and another port may be anybody's.
            let headers = page.shares_origin(worker).then(|| self.all_headers());
            Client::new(connector, page, headers.unwrap_or_default())
        });
        let tree = self.pids.get(index).map(|&pid| Mutex::new(ProcessTree::new(pid)).into());
        Gauges { page, tree }
    }

    pub(crate) fn all_headers(&self) -> Headers {
        self.token.iter().fold(self.headers.clone(), |all, Token(token)| all.with_bearer(token))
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
        self.llm.check()
    }
}
