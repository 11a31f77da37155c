//! An Infer of a test that joins cards is an order for the whole node. It takes its turn in the lane
//! of the GPU that it was sent to, and goes to no GPU's process.

use clockwork_proto::{Status, Timing};
use gpu_health::{
    Test,
    collective::{MESSAGE_BYTES, Message, Order, Reply},
    facts::TestState,
};
use worker_core::{Done, Failure, Lane, ModelProfile};

use super::{Dispatch, Model, Task};
use crate::messages::Request;

/// The test's fact: the largest message.
const WORK_BYTES: u64 = 256 << 20;

impl Dispatch {
    /// Leaves any other model's profile as it is.
    pub(super) fn offer_collective(&self, model: Model, profile: ModelProfile) -> ModelProfile {
        let Some(test) = model.test.filter(|test| test.is_collective()) else { return profile };
        let state = match &self.nccl {
            _ if test == Test::Allreduce && self.gpus.len() == 1 => {
                TestState::Skipped("there is no other GPU".into())
            }
            Ok(_) => TestState::Work(WORK_BYTES),
            Err(why) => TestState::Skipped(why.clone()),
        };
        for gpu in self.gpus.iter().filter(|gpu| gpu.requests.is_ok()) {
            let mut stated = gpu.health.stated.lock();
            stated.nccl = self.nccl.as_ref().ok().map(|(_, version)| version.clone());
            stated.tests.entry(test).or_insert(state.clone());
        }
        ModelProfile {
            input_bytes: MESSAGE_BYTES as u64,
            output_bytes: MESSAGE_BYTES as u64,
            ..profile
        }
    }

    /// The order stays first among the GPU's held Infers until it has ended.
    pub(super) fn begin_collective(&mut self, id: usize) {
        let gpu = &mut self.gpus[id];
        let is_due = gpu.infers.jobs.is_empty() && gpu.order_began_ns.is_none();
        let Some(input) = gpu.held.front().filter(|_| is_due).map(|(_, run)| run.input.clone())
        else {
            return;
        };
        gpu.order_began_ns = Some(self.clock.now_ns());
        if let Err(why) = self.send_order(id, &input) {
            self.end_order(id, Err(Failure::new(Status::RUNTIME_ERROR, why)));
        }
    }

    fn send_order(&self, gpu: usize, input: &[u8]) -> Result<(), String> {
        let (tasks, _) = self.nccl.as_ref()?;
        let (order, mut cards) = (Order::read(input, self.gpus.len())?, Vec::new());
        if let Order::Prepare { gpus, .. } = &order {
            for (&number, card) in gpus.iter().map(|number| (number, &self.gpus[*number as usize]))
            {
                card.requests.as_ref().map_err(|failure| &failure.message)?;
                card.send(Request::GiveUpSpareMemory);
                cards.push((number, card.health.facts().uuid.unwrap_or_default()));
            }
        }
        tasks.send(Task { gpu, order, cards }).map_err(|_| "the worker is stopping".into())
    }

    pub fn finish_collective(&mut self, id: usize, reply: &Reply) {
        // If the card was lost meanwhile, the order has failed with it.
        let Some(begin) = self.gpus[id].order_began_ns else { return };
        let exec = Timing::lasting(begin, self.clock.now_ns().saturating_sub(begin));
        let clock_mhz = self.gpus[id].health.monitor.clock_mhz();
        let done = Done::Inferred {
            copy_input: Timing::lasting(exec.begin, 0),
            exec,
            copy_output: Timing::lasting(exec.end, 0),
            clock_mhz: (clock_mhz, clock_mhz),
            output: reply.encode().into(),
        };
        self.end_order(id, Ok(done));
    }

    fn end_order(&mut self, id: usize, outcome: Result<Done<Model>, Failure>) {
        self.gpus[id].order_began_ns = None;
        self.gpus[id].held.pop_front();
        self.report(Lane::Execution(id as u32), outcome);
        self.send_held(id);
    }
}
