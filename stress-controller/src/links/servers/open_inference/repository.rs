//! Lists, loads and unloads a server's models.

mod found;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use self::found::Found;
use super::{
    api::{Api, Call, Target},
    config,
};
use crate::links::servers::http::client::HttpError;

const NO_SUCH_MODEL: &str = "stressctl-no-such-model";
const FIRST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(50);
/// Of one ensemble, so that a server cannot make up steps without end.
const MAX_PARTS: usize = 1024;

/// A model's state is the greatest of its versions'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    #[default]
    Gone,
    Ready,
    Changing,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Listed {
    pub state: State,
    /// Those that are ready, where the server says.
    versions: BTreeSet<String>,
}

pub(super) type Index = BTreeMap<String, Listed>;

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
    /// Why it is not to load and unload, if the run would.
    pub refusal: Option<String>,
}

pub(super) struct Repository {
    pub api: Api,
    /// The models that the user named.
    pub named: Vec<String>,
    /// The user says that it can load again what is unloaded.
    can_reload: bool,
    pub has_configs: AtomicBool,
    has_index: AtomicBool,
    /// The last that was seen of each.
    configs: Mutex<BTreeMap<String, Arc<Value>>>,
    /// The first settled state of each model.
    found: Mutex<BTreeMap<String, Found>>,
    touched: Mutex<BTreeSet<String>>,
    /// For the user, and not yet handed on.
    pub notes: Mutex<BTreeSet<String>>,
}

/// `NAME:VERSION`, unless a model has that very name.
pub(super) fn resolve(spelled: &str, index: &Index) -> Option<Target> {
    let versioned = (spelled.rsplit_once(':'))
        .filter(|(name, version)| index.contains_key(*name) && !version.is_empty())
        .map(|(name, version)| Target { name: name.into(), version: version.into() });
    index.contains_key(spelled).then(|| Target::whole(spelled)).or(versioned)
}

impl Repository {
    pub fn new(api: Api, named: Vec<String>, can_reload: bool) -> Self {
        let (has_configs, has_index, configs, found, touched, notes) = Default::default();
        Self { api, named, can_reload, has_configs, has_index, configs, found, touched, notes }
    }

    pub async fn survey(&self, may_load: bool) -> Result<Survey, HttpError> {
        let about: About = self.api.ask(Call::About).await?;
        self.has_configs.store(about.has("model_configuration"), Relaxed);
        let mut index = self.index().await?;
        if may_load || self.named.is_empty() {
            self.remember(&index).await?;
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
        if !self.has_index.load(Relaxed) && !self.can_reload {
            return Ok(Some("it has no index of what it could load, so an unload may be for good, as on KServe's Python server; if it can load a model again, say so with --can-reload".into()));
        }
        let refused =
            |error| Some(format!("it said {error} (Triton needs --model-control-mode=explicit)"));
        let is_forbidden = |error: &HttpError| {
            error.is_denied() || error.to_string().to_lowercase().contains("not allowed")
        };
        // Not tried again, since Triton's refusal has the status of shed load.
        let error = match self.api.ask_once(Call::Unload(NO_SUCH_MODEL)).await {
            Ok(_) => return Ok(None),
            Err(error) => error,
        };
        match error.said() {
            Some(text) if text.contains(NO_SUCH_MODEL) && !text.contains("/unload") => {
                return Ok(None);
            }
            Some(_) if !error.is_shedding() || is_forbidden(&error) => {}
            _ => return Err(error),
        }
        // It may be the model or the route that is unknown, and only a real model can tell which.
        let targets = self.named.iter().filter_map(|spelled| resolve(spelled, index));
        let listed = index.keys().filter(|_| self.named.is_empty()).cloned();
        let first = (targets.map(|target| target.name).chain(listed))
            .find(|name| index[name].state != State::Changing);
        let Some(name) = first.filter(|_| !is_forbidden(&error)) else {
            return Ok(refused(error));
        };
        match self.load(&name).await {
            Err(again) if again.is_unsupported() || is_forbidden(&again) || again == error => {
                Ok(refused(again))
            }
            _ => Ok(None),
        }
    }

    pub async fn index(&self) -> Result<Index, HttpError> {
        #[derive(Deserialize)]
        struct Entry {
            name: String,
            version: Option<String>,
            state: Option<String>,
        }
        let entries: Vec<Entry> = match self.api.ask(Call::Index).await {
            // The request cannot be bad, so that too means that the route is unknown.
            Err(error) if error.is_unsupported() || error.is_denied() || error.is_bad_request() => {
                return self.index_by_asking().await;
            }
            entries => entries?,
        };
        self.has_index.store(true, Relaxed);
        let mut index = Index::new();
        for Entry { name, version, state } in entries {
            let state = match state.as_deref() {
                Some("READY") => State::Ready,
                Some("LOADING" | "UNLOADING") => State::Changing,
                _ => State::Gone,
            };
            let known = index.entry(name).or_default();
            known.state = state.max(known.state);
            known.versions.extend(version.filter(|it| state == State::Ready && !it.is_empty()));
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
            names = self.api.ask(Call::Names).await.map_or(names, |List { models }| models);
        }
        let mut index = Index::new();
        for mut name in names {
            let mut is_ready = self.is_ready(&name).await?;
            if let Some((stem, _)) = name.rsplit_once(':').filter(|_| !is_ready)
                && (self.found.lock().contains_key(stem) || self.is_ready(stem).await?)
            {
                (is_ready, name) = (self.is_ready(stem).await?, stem.into());
            }
            index.entry(name).or_default().state =
                if is_ready { State::Ready } else { State::Gone };
        }
        Ok(index)
    }

    async fn is_ready(&self, name: &str) -> Result<bool, HttpError> {
        match self.api.ask::<Value>(Call::Ready(&Target::whole(name))).await {
            Ok(_) => Ok(true),
            Err(error) if error.said().is_some() && !error.is_denied() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The caller limits the wait.
    async fn wait_for(&self, name: &str, is_done: fn(State) -> bool) -> Result<Listed, HttpError> {
        let mut pause = FIRST_POLL;
        loop {
            let listed = self.index().await?.remove(name).unwrap_or_default();
            if is_done(listed.state) {
                return Ok(listed);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(2 * pause);
        }
    }

    pub async fn settled(&self, name: &str) -> Result<Listed, HttpError> {
        self.wait_for(name, |state| state != State::Changing).await
    }

    pub fn config(&self, name: &str) -> Option<Arc<Value>> {
        self.configs.lock().get(name).cloned()
    }

    /// `None` if the server has none for the model, or does not show it to us.
    async fn read_config(&self, name: &str) -> Result<Option<Arc<Value>>, HttpError> {
        if !self.has_configs.load(Relaxed) {
            return Ok(None);
        }
        let config: Arc<Value> =
            match self.api.ask::<Value>(Call::Config(&Target::whole(name))).await {
                Ok(config) if config.is_object() => config.into(),
                Err(error) if error.said().is_none() || error.is_shedding() => return Err(error),
                _ => return Ok(None),
            };
        self.configs.lock().insert(name.into(), config.clone());
        Ok(Some(config))
    }

    /// The model and, if it is an ensemble, its steps and theirs, as far as they are known.
    pub fn parts(&self, name: &str) -> Vec<String> {
        let (mut parts, mut next) = (vec![name.to_owned()], 0);
        while let Some(config) = parts.get(next).map(|part| self.config(part)) {
            for step in config.iter().flat_map(|config| config::steps(config)) {
                if parts.len() < MAX_PARTS && !parts.iter().any(|part| part == step) {
                    parts.push(step.into());
                }
            }
            next += 1;
        }
        parts
    }

    pub fn quirks(&self, name: &str) -> config::Quirks {
        let configs: Vec<_> = self.parts(name).iter().filter_map(|it| self.config(it)).collect();
        config::Quirks::of(configs.iter().map(|config| &**config))
    }

    /// Reads the configurations of a loaded model and of its [`parts`](Self::parts).
    pub async fn read_parts(&self, name: &str) -> Result<Vec<String>, HttpError> {
        let mut read = Vec::new();
        while let Some(part) = self.parts(name).into_iter().find(|part| !read.contains(part))
            && read.len() < MAX_PARTS
        {
            self.read_config(&part).await?;
            read.push(part);
        }
        Ok(read)
    }

    /// With the configurations and versions with which it and its steps were found.
    pub async fn load(&self, name: &str) -> Result<(), HttpError> {
        if let Err(error) = self.load_as_found(name).await {
            if error.said().is_some_and(|text| text.contains("ensemble")) {
                self.touch_newcomers().await?;
            }
            return Err(error);
        }
        let parts = self.read_parts(name).await?;
        self.touched.lock().extend(parts.iter().cloned());
        // Triton loads an ensemble's steps as its repository has them.
        for part in &parts {
            self.mend(part).await?;
        }
        Ok(())
    }

    /// Triton answers at once and unloads afterwards. MLServer refuses a model that is gone already.
    pub async fn unload(&self, name: &str) -> Result<(), HttpError> {
        self.prepare_to_unload(name)?;
        match self.api.ask::<Value>(Call::Unload(name)).await {
            Err(error)
                if error.is_unsupported() && self.settled(name).await?.state == State::Gone =>
            {
                Ok(())
            }
            Err(error) => Err(error),
            Ok(_) => self.wait_for(name, |state| state == State::Gone).await.map(drop),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_picks_a_version_unless_a_model_has_that_very_name() {
        let index: Index = ["a", "a:1"].map(|name| (name.into(), Listed::default())).into();
        let second = Target { name: "a".into(), version: "2".into() };
        assert_eq!(resolve("a:1", &index), Some(Target::whole("a:1")));
        assert_eq!(resolve("a:2", &index), Some(second));
        assert_eq!((resolve("a:", &index), resolve("b:1", &index)), (None, None));
    }
}
