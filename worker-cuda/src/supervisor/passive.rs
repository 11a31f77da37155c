//! A device that only reads facts, for `--passive`.

use std::sync::Arc;

use clockwork_proto::{Fact, Status};
use gpu_health::Test;
use worker_core::{Device, Done, Failure, Finished, Job, Lane};

use super::health::{self, Health, Monitor};
use crate::messages::Profile;

const WHY: &str = "the worker is --passive, and starts no GPU work";

pub struct PassiveDevice(Vec<Arc<Health>>);

impl PassiveDevice {
    pub fn start(monitors: Vec<Arc<dyn Monitor>>) -> Self {
        let cards = Vec::from_iter(monitors.into_iter().map(Health::new));
        health::watch(cards.iter().map(|card| (card, None)));
        Self(cards)
    }
}

impl Device for PassiveDevice {
    type Model = ();

    fn cache_pages(&self) -> Vec<u32> {
        vec![0; self.0.len()]
    }

    fn facts(&mut self, gpu: u32, _now_ns: u64) -> Vec<Fact> {
        self.0[gpu as usize].to_wire()
    }

    /// With no cache, only registrations get this far.
    fn start(&mut self, _lane: Lane, at_ns: u64, job: Job<'_, ()>) -> Option<Finished<()>> {
        let outcome = if let Job::Register { path, .. } = job
            && let Some(test) = Test::of_model(path)
        {
            self.0.iter().for_each(|card| card.skip(test, WHY));
            Ok(Done::Registered((), Profile::of_test().into()))
        } else {
            Err(Failure::new(Status::BAD_MODEL_PATH, format!("{WHY}: it takes only burn/ models")))
        };
        Some(Finished { at_ns, outcome })
    }
}
