//! Each server's way to load and unload. Most answer before they have finished, so each move is
//! followed until the list of models shows it. The caller limits the wait.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Catalog, Flavour, Listed, State};
use crate::links::servers::http::client::HttpError;

const NO_SUCH_ADAPTER: &str = "stressctl-no-such-model";
const FIRST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(50);
/// A server may refuse a move while it tidies up after the last one, or after a dropped stream.
const SETTLES_WITHIN: Duration = Duration::from_secs(2);
/// Ollama gives a model that is kept for good an expiry some 292 years off.
const FOR_GOOD_FROM: &str = "2200";

/// How one model comes and goes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mover {
    Router,
    Ollama { embeds: bool },
    Adapter { path: String },
    Sleep,
}

impl Catalog {
    /// vLLM has the routes only if it was started with them.
    pub async fn moves_adapters(&self) -> Result<bool, HttpError> {
        if self.identity().flavour == Flavour::Sglang {
            return Ok(true);
        }
        match self.post("/v1/unload_lora_adapter", &json!({"lora_name": NO_SUCH_ADAPTER})).await {
            Ok(()) => Ok(true),
            Err(error) if error.is_shedding() => Err(error),
            Err(error) => {
                error.said().map(|text| text.contains(NO_SUCH_ADAPTER)).ok_or(error.clone())
            }
        }
    }

    pub async fn load(&self, name: &str, mover: &Mover) -> Result<(), HttpError> {
        let is_sglang = self.identity().flavour == Flavour::Sglang;
        let (path, body) = match mover {
            Mover::Router => ("/models/load", json!({"model": name})),
            // It answers once the model is loaded.
            &Mover::Ollama { embeds } => {
                return self
                    .post(ollama_path(embeds), &json!({"model": name, "keep_alive": -1}))
                    .await;
            }
            Mover::Adapter { path } => (
                if is_sglang { "/load_lora_adapter" } else { "/v1/load_lora_adapter" },
                json!({"lora_name": name, "lora_path": path}),
            ),
            Mover::Sleep => (
                if is_sglang { "/resume_memory_occupation" } else { "/wake_up" },
                self.sleep_body(),
            ),
        };
        self.command(name, mover, path, &body, |state| state != State::Gone).await?;
        self.was_put_to_sleep.fetch_and(*mover != Mover::Sleep, Relaxed);
        let mut has_begun = false;
        self.follow(name, |Listed { state, card }| {
            has_begun |= *state == State::Loading;
            let status = &card["status"];
            let has_failed = has_begun || status["failed"] == true || status["value"] == "failed";
            let exit = status["exit_code"].as_i64().map(|code| format!(", with exit code {code}"));
            let failure =
                || format!("the load was accepted, and then failed{}", exit.unwrap_or_default());
            match state {
                State::Loaded => Some(Ok(())),
                State::Gone if has_failed => {
                    Some(Err(HttpError::Status(StatusCode::OK, failure())))
                }
                _ => None,
            }
        })
        .await
    }

    pub async fn unload(&self, name: &str, mover: &Mover) -> Result<(), HttpError> {
        let is_sglang = self.identity().flavour == Flavour::Sglang;
        let (path, body) = match mover {
            Mover::Router => ("/models/unload", json!({"model": name})),
            Mover::Ollama { .. } => ("/api/generate", json!({"model": name, "keep_alive": 0})),
            Mover::Adapter { .. } => (
                if is_sglang { "/unload_lora_adapter" } else { "/v1/unload_lora_adapter" },
                json!({"lora_name": name}),
            ),
            Mover::Sleep => {
                (if is_sglang { "/release_memory_occupation" } else { "/sleep" }, self.sleep_body())
            }
        };
        // Before it is asked, since a sleep that is given up on may still come about.
        self.was_put_to_sleep.fetch_or(is_sglang && *mover == Mover::Sleep, Relaxed);
        let commanded = self.command(name, mover, path, &body, |state| state == State::Gone).await;
        commanded.inspect_err(|_| self.was_put_to_sleep.store(false, Relaxed))?;
        self.follow(name, |listed| (listed.state == State::Gone).then_some(Ok(()))).await
    }

    /// Leaves a model loaded or not, as `found` has it.
    pub async fn put_back(
        &self,
        name: &str,
        mover: &Mover,
        found: &Listed,
    ) -> Result<(), HttpError> {
        let state = self.state_of(name).await?.state;
        // Ollama keeps a model for as long as it was last told to, so it must start afresh.
        let is_ollama = matches!(mover, Mover::Ollama { .. });
        if state != State::Gone && (!found.is_loaded() || is_ollama) {
            self.unload(name, mover).await?;
        }
        match *mover {
            _ if !found.is_loaded() => Ok(()),
            Mover::Ollama { embeds } => {
                let mut body = json!({"model": name});
                if found.card["expires_at"].as_str() >= Some(FOR_GOOD_FROM) {
                    body["keep_alive"] = (-1).into();
                }
                if let Some(length) = found.card["context_length"].as_u64() {
                    body["options"] = json!({"num_ctx": length});
                }
                match self.post(ollama_path(embeds), &body).await {
                    // One that a load pushed out may be of the other kind.
                    Err(error) if error.is_bad_request() => {
                        self.post(ollama_path(!embeds), &body).await
                    }
                    loaded => loaded,
                }
            }
            _ if state == State::Loaded => Ok(()),
            _ => self.load(name, mover).await,
        }
    }

    fn sleep_body(&self) -> Value {
        self.identity().sleep.clone().unwrap_or_default()
    }

    async fn state_of(&self, name: &str) -> Result<Listed, HttpError> {
        Ok(self.states().await?.remove(name).unwrap_or_default())
    }

    /// A refusal is no matter if the model `is_there` already.
    async fn command(
        &self,
        name: &str,
        mover: &Mover,
        path: &str,
        body: &Value,
        is_there: fn(State) -> bool,
    ) -> Result<(), HttpError> {
        let until = Instant::now() + SETTLES_WITHIN;
        loop {
            let error = match self.post(path, body).await {
                Err(error)
                    if error.is_bad_request() || error.is_unsupported() || error.is_shedding() =>
                {
                    error
                }
                outcome => return outcome,
            };
            if *mover != Mover::Sleep && is_there(self.state_of(name).await?.state) {
                return Ok(());
            }
            let may_settle = matches!(mover, Mover::Router | Mover::Sleep) || error.is_shedding();
            if !may_settle || Instant::now() > until {
                return Err(error);
            }
            sleep(LONGEST_POLL).await;
        }
    }

    async fn follow(
        &self,
        name: &str,
        mut outcome: impl FnMut(&Listed) -> Option<Result<(), HttpError>>,
    ) -> Result<(), HttpError> {
        let mut pause = FIRST_POLL;
        loop {
            if let Some(outcome) = outcome(&self.state_of(name).await?) {
                return outcome;
            }
            sleep(pause).await;
            pause = LONGEST_POLL.min(2 * pause);
        }
    }
}

fn ollama_path(embeds: bool) -> &'static str {
    if embeds { "/api/embed" } else { "/api/generate" }
}
