//! A device that only reads NVML, for `--passive`.

use std::sync::Arc;

use clockwork_proto::{Fact, Status};
use worker_core::{Device, Done, Failure, Finished, Job, Lane};

use crate::{
    burn::{SKIPPED, Test},
    health::{self, Health},
};

const WHY: &str = "the worker is --passive, and starts no GPU work";

pub struct PassiveDevice(Vec<Arc<Health>>);

impl PassiveDevice {
    pub fn start() -> Result<Self, String> {
        let cards = health::all_cards()?;
        if cards.is_empty() {
            return Err("no GPU: the NVIDIA driver sees none".into());
        }
        cards.iter().for_each(Health::watch_xids);
        health::watch(cards.iter());
        Ok(Self(cards))
    }
}

impl Device for PassiveDevice {
    type Model = ();

    fn cache_pages(&self) -> Vec<u32> {
        vec![0; self.0.len()]
    }

    fn facts(&mut self, gpu: u32, _now_ns: u64) -> Vec<Fact> {
        self.0[gpu as usize].facts()
    }

    /// With no cache, only registrations get this far.
    fn start(&mut self, _lane: Lane, at_ns: u64, job: Job<'_, ()>) -> Option<Finished<()>> {
        let outcome = if let Job::Register { path, .. } = job
            && let Some(test) = Test::of_model(path)
        {
            self.0.iter().for_each(|card| card.set(&test.fact(), &format!("{SKIPPED}{WHY}")));
            Ok(Done::Registered((), Test::profile().into()))
        } else {
            Err(Failure::new(Status::BAD_MODEL_PATH, format!("{WHY}: it takes only burn/ models")))
        };
        Some(Finished { at_ns, outcome })
    }
}
