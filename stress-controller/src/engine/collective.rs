//! Carries a health check's orders for the tests that join cards.
//!
//! One such Infer speaks for a whole node, and may rightly wait for another node. So it belongs to
//! no GPU's lane or figures, and its failure is no incident of that GPU.

use std::time::Duration;

use bytes::Bytes;
use clockwork_proto::ActionKind;
use gpu_health::{Test, evidence::Collectives};

use super::{Engine, pending::Purpose};
use crate::{
    collector::GpuEntry,
    types::{Ending, GpuId, Job, ModelId, Outcome, Task},
};

impl Engine {
    /// Asks every worker for its facts now.
    pub fn refresh_facts(&mut self) {
        (0..self.workers.len() as u32).for_each(|worker| self.send_probe(worker));
    }

    /// The GPU must be ready, and hold the model. One reply comes to `out.collective_replies`.
    pub fn send_collective(&mut self, gpu: GpuId, model: ModelId, order: Bytes, limit: Duration) {
        let (worker, number) = (self.gpus[gpu.index()].worker, self.gpus[gpu.index()].number);
        let model = self.workers[worker as usize].model_ids[model.index()];
        let job = Job { input: Some(order), ..Job::new(ActionKind::Infer, number, model) };
        self.send_own(worker, Purpose::Collective(gpu), limit, Task::Run(job));
    }

    pub(super) fn collective_ended(
        &mut self,
        gpu: GpuId,
        outcome: Outcome,
        message: String,
        ending: Option<Ending>,
    ) {
        let reply = match (ending, outcome) {
            (Some(Ending::Done(seen)), _) => Ok(seen.output.unwrap_or_default()),
            (_, Outcome::TimedOut) => Err("its worker did not answer".into()),
            (_, Outcome::Lost) => Err("its connection ended".into()),
            _ => Err(message),
        };
        self.out.collective_replies.push((gpu, reply));
    }

    /// Replaces what is known of that GPU's node in the test.
    pub fn record_collectives(&mut self, gpu: GpuId, test: Test, seen: Collectives) {
        self.write_of(gpu, GpuEntry::Collectives(test, Box::new(seen)));
    }
}
