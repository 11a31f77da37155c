//! Puts a server's models back as they were found.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use clockwork_proto::ActionKind;

use super::Server;
use crate::{
    links::{http::client::HttpError, open_inference::repository::State},
    types::Job,
};

impl Server {
    /// Returns what could not be put back. Once the server is out of reach or hangs, nothing is.
    pub async fn put_all_back(&self, patience: Duration) -> Vec<String> {
        let (mut problems, mut hopeless) = (Vec::new(), None);
        for (was_loaded, name) in self.repository.as_found() {
            let outcome = match hopeless.clone() {
                Some(error) => Err(error),
                None => tokio::time::timeout(patience, self.put_back(&name, was_loaded))
                    .await
                    .unwrap_or_else(|_| Err(HttpError::Transport("it took too long".into()))),
            };
            if let Err(error) = outcome {
                let state = if was_loaded { "loaded" } else { "unloaded" };
                problems.push(format!("model {name:?} could not be left {state}: {error}"));
                hopeless = matches!(error, HttpError::Transport(_)).then_some(error);
            }
        }
        problems
    }

    async fn put_back(&self, name: &str, was_loaded: bool) -> Result<(), HttpError> {
        let state = tokio::time::timeout(self.settings.timeout, self.repository.index()).await;
        state.map_err(|_| HttpError::Transport("the server does not answer".into()))??;
        match (self.repository.settled(name).await?, was_loaded) {
            (State::Gone, true) => {
                self.repository.load(name).await?;
                self.repository.settled(name).await.map(drop)
            }
            (State::Ready, false) => {
                // The run may have ended between its load and its first Infer.
                let model = self.models.iter().find(|model| model.name == name);
                if let Some(model) = model.filter(|model| {
                    self.has_sent_infers.load(Relaxed) && !model.has_served.load(Relaxed)
                }) {
                    let infer =
                        Job { batch: self.settings.batch, ..Job::new(ActionKind::Infer, 0, 0) };
                    let mut extras = None;
                    let served = self.infer(model, &infer, &mut extras);
                    let _ = tokio::time::timeout(self.settings.timeout, served).await;
                }
                self.repository.unload(name).await
            }
            _ => Ok(()),
        }
    }
}
