//! Puts a server's models back as they were found.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use clockwork_proto as proto;

use super::{Answer, Server, State, Trouble};

impl Server {
    /// Returns what could not be put back. Once the server is out of reach or hangs, nothing is.
    pub async fn restore(&self, patience: Duration) -> Vec<String> {
        let (mut problems, mut hopeless) = (Vec::new(), None);
        for (was_loaded, name) in self.repository.as_found() {
            let outcome = match hopeless.clone() {
                Some(trouble) => Err(trouble),
                None => tokio::time::timeout(patience, self.put_back(&name, was_loaded))
                    .await
                    .unwrap_or_else(|_| Err(Trouble::Transport("it took too long".into()))),
            };
            if let Err(trouble) = outcome {
                let state = if was_loaded { "loaded" } else { "unloaded" };
                problems.push(format!("model {name:?} could not be left {state}: {trouble}"));
                hopeless = matches!(trouble, Trouble::Transport(_)).then_some(trouble);
            }
        }
        problems
    }

    async fn put_back(&self, name: &str, was_loaded: bool) -> Result<(), Trouble> {
        let state = tokio::time::timeout(self.settings.timeout, self.repository.index()).await;
        state.map_err(|_| Trouble::Transport("the server does not answer".into()))??;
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
                        proto::Infer { batch_size: self.settings.batch, ..Default::default() };
                    let mut answer = Answer::new(0);
                    let served = self.infer(model, &infer, &mut answer);
                    let _ = tokio::time::timeout(self.settings.timeout, served).await;
                }
                self.repository.unload(name).await
            }
            _ => Ok(()),
        }
    }
}
