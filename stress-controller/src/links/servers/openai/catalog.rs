//! Which server it is, and what it has. All of them list their models on one route, but each tells
//! in its own way which are loaded.

mod moves;

use std::{
    collections::BTreeMap,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

pub(super) use self::moves::Mover;
use crate::{
    links::servers::http::client::{Body, Client, HttpError, RETRY_AFTER_MS},
    settings::Settings,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flavour {
    LlamaCpp,
    LlamaRouter,
    Ollama,
    Vllm,
    Sglang,
    Other,
}

impl Flavour {
    pub fn is_llama_cpp(self) -> bool {
        matches!(self, Self::LlamaCpp | Self::LlamaRouter)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::LlamaCpp | Self::LlamaRouter => "llama.cpp",
            Self::Ollama => "Ollama",
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::Other => "OpenAI-compatible",
        }
    }
}

pub(super) struct Identity {
    pub flavour: Flavour,
    pub version: Option<String>,
    /// What to say to put its base model to sleep and to wake it, if that is safe.
    pub sleep: Option<Value>,
    /// vLLM does not say whether its sleep frees anything.
    pub is_sleep_in_doubt: bool,
    /// How many models it holds before it unloads one by itself.
    pub room: Option<u32>,
    /// How many adapters vLLM keeps in memory, unloaded ones included.
    pub cached_adapters: Option<u32>,
}

impl Identity {
    const UNKNOWN: Self = Self {
        flavour: Flavour::Other,
        version: None,
        sleep: None,
        is_sleep_in_doubt: false,
        room: None,
        cached_adapters: None,
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Gone,
    Loading,
    Loaded,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Listed {
    pub state: State,
    /// The server's own entry for it.
    pub card: Value,
}

impl Listed {
    pub fn is_loaded(&self) -> bool {
        self.state == State::Loaded
    }

    pub fn is_adapter(&self) -> bool {
        self.card["parent"].is_string()
    }
}

pub(super) type Listing = BTreeMap<String, Listed>;

pub(super) struct Catalog {
    pub client: Client,
    identity: OnceLock<Identity>,
    /// SGLang cannot be asked.
    was_put_to_sleep: AtomicBool,
    time_limit: Duration,
}

impl Catalog {
    pub fn new(client: Client, settings: &Settings) -> Self {
        let time_limit = settings.timeout.max(settings.connect_timeout);
        Self { client, identity: OnceLock::new(), was_put_to_sleep: false.into(), time_limit }
    }

    /// Known once a survey has succeeded.
    pub fn identity(&self) -> &Identity {
        static UNKNOWN: Identity = Identity::UNKNOWN;
        self.identity.get().unwrap_or(&UNKNOWN)
    }

    /// Every model that it has, loaded or not.
    pub async fn survey(&self) -> Result<Listing, HttpError> {
        let mut listing = self.cards("/v1/models", "data", "id").await?;
        if self.identity.get().is_none() {
            let identity = self.identify(&listing).await?;
            self.identity.get_or_init(|| identity);
        }
        listing.values_mut().for_each(|listed| listed.state = State::Gone);
        listing.extend(self.states().await?);
        Ok(listing)
    }

    /// At least the models that are not gone.
    pub async fn states(&self) -> Result<Listing, HttpError> {
        let Identity { flavour, sleep, .. } = self.identity();
        let mut listing = match flavour {
            Flavour::Ollama => self.cards("/api/ps", "models", "name").await?,
            Flavour::LlamaRouter => self.cards("/models", "data", "id").await?,
            _ => self.cards("/v1/models", "data", "id").await?,
        };
        let is_asleep = match (flavour, sleep) {
            (Flavour::Vllm, Some(_)) => self.get("/is_sleeping").await?["is_sleeping"] == true,
            _ => self.was_put_to_sleep.load(Relaxed),
        };
        listing.values_mut().filter(|_| is_asleep).for_each(|listed| listed.state = State::Gone);
        Ok(listing)
    }

    async fn cards(&self, path: &str, list: &str, name: &str) -> Result<Listing, HttpError> {
        let misfit = || HttpError::Malformed(format!("its answer to {path} is no list of models"));
        let cards = match self.get(path).await?.get_mut(list).map(Value::take) {
            Some(Value::Array(cards)) => cards,
            Some(Value::Null) => Vec::new(),
            _ => return Err(misfit()),
        };
        let listed = |card: Value| {
            let state = match card["status"]["value"].as_str() {
                None | Some("loaded" | "sleeping") => State::Loaded,
                Some("unloaded" | "failed") => State::Gone,
                Some(_) => State::Loading,
            };
            Some((card[name].as_str()?.to_owned(), Listed { state, card }))
        };
        cards.into_iter().map(listed).collect::<Option<_>>().ok_or_else(misfit)
    }

    async fn identify(&self, listing: &Listing) -> Result<Identity, HttpError> {
        let card = listing.values().next().map_or(&Value::Null, |listed| &listed.card);
        let (flavour, about) = match card["owned_by"].as_str() {
            _ if card["status"]["value"].is_string() => (Flavour::LlamaRouter, "/props"),
            Some("llamacpp") => (Flavour::LlamaCpp, "/props"),
            Some("vllm") => (Flavour::Vllm, "/version"),
            Some("sglang") => (Flavour::Sglang, "/get_server_info"),
            _ if self.get_if_there("/api/ps").await?["models"].is_array() => {
                (Flavour::Ollama, "/api/version")
            }
            _ => return Ok(Identity::UNKNOWN),
        };
        let mut about = self.get_if_there(about).await?;
        if about.is_null() && flavour == Flavour::Sglang {
            about = self.get_if_there("/server_info").await?;
        }
        let version = about["version"].as_str().or(about["build_info"].as_str());
        let version = version.map(|it| self.client.fit_to_show(it));
        let mut identity = Identity { flavour, version, ..Identity::UNKNOWN };
        let count = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(|&it| it > 0);
        match flavour {
            Flavour::LlamaRouter => identity.room = count(&about["max_instances"]),
            // Both routes come with its development mode, whether or not it has sleep mode.
            Flavour::Vllm
                if self.get_if_there("/is_sleeping").await?["is_sleeping"].is_boolean() =>
            {
                let info = self.get_if_there("/server_info?config_format=json").await?;
                let config = &info["vllm_config"];
                let has_sleep_mode = config["model_config"]["enable_sleep_mode"].as_bool();
                identity.sleep = (has_sleep_mode != Some(false)).then(|| json!({}));
                identity.is_sleep_in_doubt = has_sleep_mode.is_none();
                identity.cached_adapters = count(&config["lora_config"]["max_cpu_loras"]);
            }
            // Before 1.0 it dies if it is told to sleep while busy, and any client can make it busy.
            Flavour::Sglang if about["enable_memory_saver"] == true && major(&about) >= Some(1) => {
                // Weights that it releases without a backup come back as garbage.
                let has_backup = about["enable_weights_cpu_backup"] == true;
                identity.sleep =
                    Some(if has_backup { json!({}) } else { json!({"tags": ["kv_cache"]}) });
            }
            _ => {}
        }
        Ok(identity)
    }

    /// Null if the server, or a gateway before it, does not offer that route.
    async fn get_if_there(&self, path: &str) -> Result<Value, HttpError> {
        match self.get(path).await {
            Err(error) if matches!(error, HttpError::Transport(_)) || error.is_shedding() => {
                Err(error)
            }
            answer => Ok(answer.unwrap_or_default()),
        }
    }

    async fn get(&self, path: &str) -> Result<Value, HttpError> {
        let mut pauses = RETRY_AFTER_MS.into_iter().map(Duration::from_millis);
        let bytes = loop {
            let answer = timeout(self.time_limit, self.client.get(path)).await;
            let answer =
                answer.map_err(|_| HttpError::Transport(format!("{path} got no answer")))?;
            match (answer, pauses.next()) {
                (Err(error), Some(pause)) if error.is_shedding() => sleep(pause).await,
                (answer, _) => break answer?,
            }
        };
        serde_json::from_slice(&bytes).map_err(|error| {
            HttpError::Malformed(format!("its answer to {path} is not JSON: {error}"))
        })
    }

    /// The caller limits the wait.
    async fn post(&self, path: &str, body: &Value) -> Result<(), HttpError> {
        self.client.send(self.client.uri(path)?, Some(Body::json(body.to_string()))).await.map(drop)
    }
}

fn major(about: &Value) -> Option<u32> {
    about["version"].as_str()?.split('.').next()?.parse().ok()
}
