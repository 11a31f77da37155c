//! Remembers how a server's models were found, so that each reload brings back just that.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Index, Listed, Repository, State};
use crate::links::servers::{
    http::client::HttpError,
    open_inference::{api::Call, config::PARTIAL},
};

#[derive(Clone, Default)]
pub(super) struct Found {
    listed: Listed,
    /// What it was running with, which need not be what its repository holds.
    config: Option<Arc<Value>>,
}

impl Repository {
    /// Every model counts, since any may turn out to be a step of an ensemble in the run.
    pub(super) async fn remember(&self, index: &Index) -> Result<(), HttpError> {
        for (name, listed) in index.iter().filter(|(_, listed)| listed.state != State::Changing) {
            if self.touched.lock().contains(name) || self.found.lock().contains_key(name) {
                continue;
            }
            let config = match listed.state {
                State::Ready => self.read_config(name).await?,
                _ => None,
            };
            self.found.lock().insert(name.clone(), Found { listed: listed.clone(), config });
        }
        Ok(())
    }

    fn as_found(&self, name: &str) -> Found {
        self.found.lock().get(name).cloned().unwrap_or_default()
    }

    pub fn was_loaded(&self, name: &str) -> bool {
        self.as_found(name).listed.state == State::Ready
    }

    /// The ensembles that were found loaded and have it as a step.
    pub fn found_users(&self, name: &str) -> Vec<String> {
        let mut users: Vec<_> = self.found.lock().keys().cloned().collect();
        users.retain(|user| {
            self.was_loaded(user) && self.parts(user)[1..].iter().any(|it| it == name)
        });
        users
    }

    pub fn touched(&self) -> Vec<String> {
        self.touched.lock().iter().cloned().collect()
    }

    pub(super) async fn load_as_found(&self, name: &str) -> Result<(), HttpError> {
        self.touched.lock().insert(name.into());
        let config = self.as_found(name).config.filter(|config| config[PARTIAL].is_null());
        self.api.ask::<Value>(Call::Load(name, config.as_deref())).await.map(drop)
    }

    /// An ensemble that fails to load leaves its steps loaded, and does not say which they are.
    pub(super) async fn touch_newcomers(&self) -> Result<(), HttpError> {
        let index = self.index().await?;
        let is_new = |name: &&String| index[*name].state != State::Gone && !self.was_loaded(name);
        let newcomers: Vec<_> = index.keys().filter(is_new).cloned().collect();
        self.touched.lock().extend(newcomers);
        Ok(())
    }

    pub(super) fn prepare_to_unload(&self, name: &str) -> Result<(), HttpError> {
        if self.as_found(name).config.is_some_and(|config| !config[PARTIAL].is_null()) {
            return Err(HttpError::Unfit(format!(
                "{name:?} has settings that could not be put back over gRPC, so use HTTP"
            )));
        }
        // Triton unloads the ensembles that need it, too.
        let users = self.found_users(name);
        self.touched.lock().extend(users.into_iter().chain([name.into()]));
        Ok(())
    }

    /// Loads it again if it was found with another configuration, or with other versions.
    pub(super) async fn mend(&self, name: &str) -> Result<(), HttpError> {
        let Found { listed, config: Some(config) } = self.as_found(name) else { return Ok(()) };
        if self.config(name).is_some_and(|now| now != config) {
            self.load_as_found(name).await?;
        }
        // Its repository may have gained a version since it was loaded.
        let numbers: Option<Vec<u64>> = listed.versions.iter().map(|it| it.parse().ok()).collect();
        if let Some(numbers) = numbers.filter(|numbers| !numbers.is_empty())
            && self.settled(name).await?.versions != listed.versions
        {
            self.notes.lock().insert(format!(
                "a reload of {name:?} brought other versions, so its version_policy now names those that it had, {numbers:?}, until it is next loaded from its repository"
            ));
            let mut pinned = Value::clone(&config);
            pinned["version_policy"] = json!({"specific": {"versions": numbers}});
            let found = Found { listed, config: Some(pinned.into()) };
            self.found.lock().insert(name.into(), found);
            self.load_as_found(name).await?;
        }
        Ok(())
    }

    /// How a model that was found loaded differs from that now, if it does.
    pub async fn difference(&self, name: &str) -> Result<Option<String>, HttpError> {
        let (Found { listed, config }, now) = (self.as_found(name), self.settled(name).await?);
        Ok(if now.state != State::Ready {
            Some("it is not ready".into())
        } else if now.versions != listed.versions {
            let versions =
                format!("its versions were {:?}, and are {:?}", listed.versions, now.versions);
            Some(self.api.client.fit_to_show(&versions))
        } else if config.is_some() && self.read_config(name).await? != config {
            Some("its configuration has changed".into())
        } else {
            None
        })
    }
}
