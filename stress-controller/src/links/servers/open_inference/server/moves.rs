//! Loads and unloads the run's models, which may have parts in common on the server: an ensemble
//! and its steps, or two versions of one model. A part goes when the last that needs it does.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use super::Server;
use crate::{
    links::servers::{http::client::HttpError, open_inference::model::Model},
    types::{Extras, GaugeError},
};

impl Server {
    pub(super) async fn load(&self, model: &Model, extras: &mut Extras) -> Result<(), HttpError> {
        let (name, _turn) = (&model.target().name, self.moving.read().await);
        model.has_served.store(false, Relaxed);
        model.is_held.store(true, Relaxed);
        let loading = async {
            self.repository.load(name).await?;
            // A server may answer before it has finished.
            if model.describe(&self.repository).await.is_err() {
                self.repository.settled(name).await?;
                self.repository.read_parts(name).await?;
                model.describe(&self.repository).await?;
            }
            Ok(())
        };
        loading.await.inspect_err(|_| model.is_held.store(false, Relaxed))?;
        let loaded = Instant::now();
        // The Infers will say what is wrong, if there are any.
        let _ = self.prepare(model).await;
        extras.models_overlap = self.overlaps(model);
        if model.quirks().is_decoupled && self.repository.named.is_empty() {
            extras.takes_no_infers = true;
            self.note(format!("{:?} is decoupled, so it is sent no Infers", model.name));
        }
        extras.overhead = loaded.elapsed();
        Ok(())
    }

    pub(super) async fn unload(&self, model: &Model, extras: &mut Extras) -> Result<(), HttpError> {
        let began = Instant::now();
        let _turn = match self.may_be_entangled(model) {
            true => Some(self.moving.write().await),
            false => None,
        };
        extras.counted = self.counted(model).await;
        let before = self.gauges.read(true).await;
        extras.overhead = began.elapsed();
        extras.models_overlap = self.overlaps(model);

        model.is_held.store(false, Relaxed);
        let (name, mut kept) = (&model.target().name, None);
        for part in self.repository.parts(name) {
            let stranger = self.stranger_that_needs(&part);
            match (self.holder_of(&part), stranger) {
                (Some(_), _) => kept = Some(part),
                (None, Some(user)) if part != *name => {
                    self.note(format!(
                        "the step {part:?} stays loaded and cannot be tested for leaks, since {user:?} needs it; add that ensemble with --model"
                    ));
                    kept = Some(part);
                }
                (None, stranger) => {
                    stranger.into_iter().for_each(|user| {
                        self.note(format!("{user:?} is out of service while its step {part:?} is"))
                    });
                    let unloading = self.repository.unload(&part).await;
                    unloading.inspect_err(|_| model.is_held.store(part == *name, Relaxed))?;
                }
            }
        }
        if self.gauges.are_given() {
            let unloaded = Instant::now();
            let after = self.gauges.read(true).await;
            extras.memory = Some(match kept {
                Some(part) => Err(GaugeError::StillLoaded(part)),
                None => before.and_then(|before| Ok([before, after?])),
            });
            extras.overhead += unloaded.elapsed();
        }
        Ok(())
    }

    fn parts_of(&self, model: &Model) -> Vec<String> {
        self.repository.parts(&model.target().name)
    }

    /// One of the run's models that the policy holds, and that needs this part.
    pub(super) fn holder_of(&self, part: &str) -> Option<&Model> {
        let mut held = self.models.iter().filter(|model| model.is_held.load(Relaxed));
        held.find(|model| self.parts_of(model).iter().any(|needed| needed == part))
    }

    /// An ensemble outside the run that needs this part.
    fn stranger_that_needs(&self, part: &str) -> Option<String> {
        let is_ours = |user: &String| self.models.iter().any(|it| self.parts_of(it).contains(user));
        self.repository.found_users(part).into_iter().find(|user| !is_ours(user))
    }

    fn overlaps(&self, model: &Model) -> bool {
        let parts = self.parts_of(model);
        let mut others = self.models.iter().filter(|other| other.name != model.name);
        others.any(|other| self.parts_of(other).iter().any(|part| parts.contains(part)))
    }

    /// Whether a load that is under way, or that begins meanwhile, could need what it unloads.
    fn may_be_entangled(&self, model: &Model) -> bool {
        let has_unknown_steps = |other: &Model| {
            other.is_held.load(Relaxed) && self.repository.config(&other.target().name).is_none()
        };
        self.parts_of(model).len() > 1
            || self.overlaps(model)
            || self.repository.has_configs.load(Relaxed)
                && self.models.iter().any(has_unknown_steps)
    }
}
