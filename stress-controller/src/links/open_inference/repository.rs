//! Lists, loads and unloads a server's models, and remembers how they were found.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::links::http::client::{Client, HttpError};

/// Triton does not decode escapes, so what a path may hold as it is stays as it is.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'+')
    .remove(b'=')
    .remove(b'@')
    .remove(b':')
    .remove(b',')
    .remove(b'(')
    .remove(b')');
const INDEX: &str = "/v2/repository/index";
const NO_SUCH_MODEL: &str = "stressctl-no-such-model";
const FIRST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(50);

/// A model's state is the greatest of its versions'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Gone,
    Ready,
    Changing,
}

pub(super) type Index = BTreeMap<String, State>;

#[derive(Deserialize)]
pub(super) struct About {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub version: String,
    extensions: Option<Vec<String>>,
}

impl About {
    pub fn has(&self, extension: &str) -> bool {
        self.extensions.iter().flatten().any(|known| known == extension)
    }
}

/// What a server is, has and can do.
pub(super) struct Survey {
    pub about: About,
    pub index: Index,
    /// Why it does not load and unload, if it was asked to and does not.
    pub refusal: Option<String>,
}

pub(super) struct Repository {
    pub client: Client,
    /// The models that the run is known to need, for a server that lists none.
    named: Vec<String>,
    /// The first settled state of each model.
    found: Mutex<Index>,
    touched: Mutex<BTreeSet<String>>,
}

pub(super) fn model_path(name: &str, rest: &str) -> String {
    format!("/v2/models/{}{rest}", utf8_percent_encode(name, ESCAPED))
}

impl Repository {
    pub fn new(client: Client, named: Vec<String>) -> Self {
        Self { client, named, found: Mutex::default(), touched: Mutex::default() }
    }

    pub async fn survey(&self, may_load: bool) -> Result<Survey, HttpError> {
        let about = self.client.get_json("/v2").await?;
        let mut index = self.index().await?;
        for (name, &state) in index.iter().filter(|&(_, &state)| state != State::Changing) {
            if !self.touched.lock().contains(name) {
                self.found.lock().entry(name.clone()).or_insert(state);
            }
        }
        let mut refusal = None;
        if may_load {
            refusal = self.refusal(&index).await?;
            index = self.index().await?;
        }
        Ok(Survey { about, index, refusal })
    }

    /// Extensions do not tell: MLServer names none and can, and Triton names one even if it cannot.
    async fn refusal(&self, index: &Index) -> Result<Option<String>, HttpError> {
        let is_forbidden = |error: &HttpError| {
            error.is_denied() || error.to_string().to_lowercase().contains("not allowed")
        };
        let error = match self.command(NO_SUCH_MODEL, "unload").await {
            Ok(()) => return Ok(None),
            Err(HttpError::Status(_, text))
                if text.contains(NO_SUCH_MODEL) && !text.contains("/unload") =>
            {
                return Ok(None);
            }
            Err(error @ HttpError::Status(..)) => error,
            Err(error) => return Err(error),
        };
        // It may be the model or the route that is unknown, and only a real model can tell which.
        let is_fit = |name: &&String| self.named.is_empty() || self.named.contains(name);
        let settled = index.iter().filter(|&(_, &state)| state != State::Changing);
        let first = settled.map(|(name, _)| name).find(is_fit);
        let Some(name) = first.filter(|_| !is_forbidden(&error)) else {
            return Ok(Some(error.to_string()));
        };
        match self.load(name).await {
            Err(again) if again.is_unsupported() || is_forbidden(&again) || again == error => {
                Ok(Some(again.to_string()))
            }
            _ => Ok(None),
        }
    }

    pub async fn index(&self) -> Result<Index, HttpError> {
        #[derive(Deserialize)]
        struct Entry {
            name: String,
            state: Option<String>,
        }
        let json = match self.client.post(INDEX).await {
            Err(error) if error.is_unsupported() || error.is_denied() => {
                return self.index_by_asking().await;
            }
            json => json?,
        };
        let mut index = Index::new();
        for Entry { name, state } in self.client.parse::<Vec<_>>(INDEX, &json)? {
            let state = match state.as_deref() {
                Some("READY") => State::Ready,
                Some("LOADING" | "UNLOADING") => State::Changing,
                _ => State::Gone,
            };
            let known = index.entry(name).or_insert(state);
            *known = state.max(*known);
        }
        Ok(index)
    }

    /// The index is an extension. KServe has a list of names instead, and some servers have neither.
    async fn index_by_asking(&self) -> Result<Index, HttpError> {
        #[derive(Deserialize)]
        struct List {
            models: Vec<String>,
        }
        let mut names = self.named.clone();
        if names.is_empty() {
            names =
                self.client.get_json("/v2/models").await.map_or(names, |List { models }| models);
        }
        let mut index = Index::new();
        for name in names {
            let state = match self.client.get(&model_path(&name, "/ready")).await {
                Ok(_) => State::Ready,
                Err(error @ HttpError::Status(..)) if !error.is_denied() => State::Gone,
                Err(error) => return Err(error),
            };
            index.insert(name, state);
        }
        Ok(index)
    }

    async fn command(&self, name: &str, verb: &str) -> Result<(), HttpError> {
        let name = utf8_percent_encode(name, ESCAPED);
        self.client.post(&format!("/v2/repository/models/{name}/{verb}")).await.map(drop)
    }

    async fn state(&self, name: &str) -> Result<State, HttpError> {
        Ok(self.index().await?.get(name).copied().unwrap_or(State::Gone))
    }

    /// The caller limits the wait.
    async fn wait_until(&self, name: &str, is_done: fn(State) -> bool) -> Result<State, HttpError> {
        let mut pause = FIRST_POLL;
        loop {
            let state = self.state(name).await?;
            if is_done(state) {
                return Ok(state);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(2 * pause);
        }
    }

    pub async fn settled(&self, name: &str) -> Result<State, HttpError> {
        self.wait_until(name, |state| state != State::Changing).await
    }

    pub async fn load(&self, name: &str) -> Result<(), HttpError> {
        self.touched.lock().insert(name.into());
        self.command(name, "load").await
    }

    /// Triton answers at once and unloads afterwards. MLServer refuses a model that is gone already.
    pub async fn unload(&self, name: &str) -> Result<(), HttpError> {
        self.touched.lock().insert(name.into());
        match self.command(name, "unload").await {
            Err(error) if error.is_unsupported() && self.state(name).await? == State::Gone => {
                Ok(())
            }
            Err(error) => Err(error),
            Ok(()) => self.wait_until(name, |state| state == State::Gone).await.map(drop),
        }
    }

    /// Each model that was touched and whether it was found loaded, with those to unload first.
    pub fn as_found(&self) -> Vec<(bool, String)> {
        let found = self.found.lock();
        let mut models: Vec<_> = (self.touched.lock().iter())
            .map(|name| (found.get(name) == Some(&State::Ready), name.clone()))
            .collect();
        models.sort();
        models
    }
}
