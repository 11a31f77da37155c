//! A worker in virtual time, and short ways to write actions.

use bytes::{BufMut, Bytes, BytesMut};
use clockwork_proto::*;
use worker_sim::{Builder, Simulator, VirtualWorker};

pub const START: u64 = 1_000_000_000_000_000_000;
pub const LOAD_NS: u64 = 8_310_000;
pub const INFER_NS: u64 = 2_730_000;

pub struct Bench {
    pub worker: VirtualWorker,
    pub now: u64,
    clock: ClockSync,
    pub results: Vec<Reply>,
}

impl Bench {
    /// With ten copies of `resnet50_v2`, from id 0.
    pub fn new(builder: Builder) -> Self {
        let mut worker = VirtualWorker::fleet(&builder.build().unwrap()).next().unwrap();
        worker.connect(START);
        let mut bench = Self { worker, now: START, clock: ClockSync::new(), results: Vec::new() };
        assert_eq!(bench.statuses([register("/models/resnet50_v2/model", 0, 10)]), [0]);
        bench
    }

    pub fn plain() -> Self {
        Self::new(Simulator::builder())
    }

    /// Sends actions at the present time, and collects what is due.
    pub fn send(&mut self, actions: impl IntoIterator<Item = Action>) {
        let (mut queue, mut bytes) = (FrameQueue::new(), BytesMut::new());
        actions
            .into_iter()
            .for_each(|action| queue.push(&action, self.clock.stamp(self.now)).unwrap());
        bytes.put(queue);
        let output = self.worker.turn(&mut bytes, self.now).unwrap();
        bytes.put(output);
        while let Some(frame) = Frame::decode_at_end(&mut bytes).unwrap() {
            self.clock.observe(frame.stamp, self.now);
            self.results.push(frame.message);
        }
    }

    /// Sends actions, and lets time pass until the worker is idle.
    pub fn run(&mut self, actions: impl IntoIterator<Item = Action>) -> Vec<Reply> {
        self.send(actions);
        while let Some(deadline) = self.worker.next_deadline_ns() {
            self.now = self.now.max(deadline);
            self.send([]);
        }
        std::mem::take(&mut self.results)
    }

    /// In the order of the results; 0 is success.
    pub fn statuses(&mut self, actions: impl IntoIterator<Item = Action>) -> Vec<i32> {
        self.run(actions)
            .iter()
            .map(|reply| if let Reply::Error(error) = reply { error.status.0 } else { 0 })
            .collect()
    }

    pub fn infer(&mut self, infer: Infer) -> InferResult {
        match self.run([Action::Infer(infer)]).remove(0) {
            Reply::Infer(result) => result,
            other => panic!("{other:?}"),
        }
    }
}

pub fn register(path: &str, model_id: i32, no_of_copies: i32) -> Action {
    Action::LoadModelFromDisk(LoadModelFromDisk {
        model_id,
        model_path: path.into(),
        no_of_copies,
        max_exec_duration: 10_000_000,
        ..Default::default()
    })
}

pub fn load(model_id: i32) -> Action {
    Action::LoadWeights(LoadWeights { action_id: model_id, model_id, ..Default::default() })
}

pub fn evict(model_id: i32) -> Action {
    Action::EvictWeights(EvictWeights { model_id, ..Default::default() })
}

pub fn infer(model_id: i32) -> Infer {
    Infer { model_id, ..Default::default() }
}

pub fn input(fill: u8) -> Bytes {
    vec![fill; 602_112].into()
}

pub fn state() -> Action {
    Action::GetWorkerState(GetWorkerState { action_id: 77 })
}
