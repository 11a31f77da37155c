//! Puts a server's models back as they were found.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use clockwork_proto::ActionKind;
use tokio::time::timeout;

use super::Server;
use crate::{
    links::servers::{http::client::HttpError, open_inference::repository::State},
    types::Job,
};

impl Server {
    /// Returns what could not be put back. Once the server is out of reach or hangs, nothing is.
    pub async fn put_all_back(&self, time_limit: Duration) -> Vec<String> {
        let (repository, mut problems, mut hopeless) = (&self.repository, Vec::new(), None);
        for name in self.in_order_to_put_back().await {
            let was_loaded = repository.was_loaded(&name);
            let outcome = match hopeless.clone() {
                Some(error) => Err(error),
                None => timeout(time_limit, self.put_back(&name, was_loaded))
                    .await
                    .unwrap_or_else(|_| Err(HttpError::Transport("it took too long".into()))),
            };
            if let Err(error) = outcome {
                let state = if was_loaded { "loaded as it was" } else { "unloaded" };
                problems.push(format!("model {name:?} could not be left {state}: {error}"));
                hopeless = matches!(error, HttpError::Transport(_)).then_some(error);
            }
        }
        problems
    }

    /// Unloads come first, to make room. An ensemble goes before its steps, and comes after them.
    async fn in_order_to_put_back(&self) -> Vec<String> {
        let repository = &self.repository;
        // A load that was given up may have brought steps that are not known yet.
        let reading = async {
            for name in repository.touched().iter().filter(|it| repository.config(it).is_none()) {
                repository.read_parts(name).await?;
            }
            Ok::<_, HttpError>(())
        };
        // Putting them back meets the same trouble, and reports it.
        let _ = timeout(self.settings.timeout, reading).await;
        let mut names: Vec<_> =
            repository.touched().iter().flat_map(|name| repository.parts(name)).collect();
        names.sort_by_cached_key(|name| {
            let (was_loaded, size) = (repository.was_loaded(name), repository.parts(name).len());
            (was_loaded, if was_loaded { size } else { usize::MAX - size }, name.clone())
        });
        names.dedup();
        names
    }

    async fn put_back(&self, name: &str, was_loaded: bool) -> Result<(), HttpError> {
        let repository = &self.repository;
        let state = timeout(self.settings.timeout, repository.index()).await;
        state.map_err(|_| HttpError::Transport("the server does not answer".into()))??;
        if was_loaded {
            if repository.difference(name).await?.is_none() {
                return Ok(());
            }
            repository.load(name).await?;
            return repository.difference(name).await?.map(HttpError::Unfit).map_or(Ok(()), Err);
        }
        if repository.settled(name).await?.state == State::Gone {
            return Ok(());
        }
        // The run may have ended between its load and its first Infer.
        let model = self.models.iter().find(|model| model.target().name == name);
        if let Some(model) = model
            .filter(|model| self.has_sent_infers.load(Relaxed) && !model.has_served.load(Relaxed))
        {
            let infer = Job { batch: self.settings.batch, ..Job::new(ActionKind::Infer, 0, 0) };
            let _ = timeout(self.settings.timeout, self.infer(model, &infer, &mut None)).await;
        }
        repository.unload(name).await
    }
}
