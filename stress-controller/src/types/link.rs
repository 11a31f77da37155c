//! The seam between the engine and a link: orders go down, answers come up, and neither is in any
//! protocol's terms.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use clockwork_proto::{ActionKind, Status};
use gpu_health::WorkerKind;

use super::{
    fleet::Profile,
    gauges::{Counted, GaugeError, Readings},
    grpc_code,
    time::Time,
    tokens::{Answered, Ask},
};

/// What a link's workers can do. The engine asks these, and never which protocol it has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub can_load: bool,
    /// How many models a server holds before it unloads one by itself, if it says.
    pub room: Option<u32>,
    pub kind: WorkerKind,
    /// Words an error's status.
    pub status_name: fn(Status) -> String,
}

impl Capabilities {
    pub const WORKER: Self = Self {
        can_load: true,
        room: None,
        kind: WorkerKind::Clockwork,
        status_name: |status| status.to_string(),
    };
    pub const SERVER: Self = Self {
        can_load: true,
        room: None,
        kind: WorkerKind::InferenceServer,
        // Lower numbers are the link's own, for requests that got no response.
        status_name: |Status(code)| match code {
            grpc_code::FIRST_STATUS.. => grpc_code::name((code - grpc_code::FIRST_STATUS) as u8),
            100.. => format!("HTTP {code}"),
            _ => "no response".into(),
        },
    };

    #[inline]
    pub fn is_server(&self) -> bool {
        self.kind.is_server()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkCommand {
    /// Answered by `link_up` or `drop_link`.
    Connect,
    /// Not answered.
    Disconnect,
}

/// Why a connection ended or never began.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkFailure {
    #[error("{0}")]
    Closed(String),
    /// The worker sent something that is no frame.
    #[error("{0}")]
    BadBytes(String),
    /// The engine heard nothing for too long; the timeouts are the finding.
    #[error("{0}")]
    Silent(String),
    /// The worker cannot run the models as asked, so waiting will not help.
    #[error("{0}")]
    Refused(String),
}

#[derive(Debug)]
pub(crate) struct Order {
    pub id: i32,
    pub task: Task,
}

#[derive(Debug)]
pub(crate) enum Task {
    /// Asks for an [`Inventory`]. Without `wants_residency`, it may list no model as resident.
    Describe {
        wants_residency: bool,
        /// An LLM server's loaded models are first asked the fixed prompts.
        wants_probe: bool,
    },
    Register(Box<Registration>),
    Run(Job),
}

impl Task {
    #[inline]
    pub fn kind(&self) -> ActionKind {
        match self {
            Self::Describe { .. } => ActionKind::GetWorkerState,
            Self::Register(_) => ActionKind::LoadModelFromDisk,
            Self::Run(job) => job.kind,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Registration {
    pub path: String,
    pub first_id: i32,
    pub copies: i32,
    pub largest_batch: u32,
    pub latest: Time,
}

/// A load, an evict or an Infer, with the worker's own numbers for the GPU and the model.
#[derive(Debug)]
pub(crate) struct Job {
    pub kind: ActionKind,
    pub gpu: u32,
    pub model: i32,
    pub batch: u32,
    /// Never empty. Dropping even an empty `Bytes` takes a call.
    pub input: Option<Bytes>,
    /// The input is one LZ4 block.
    pub is_compressed: bool,
    /// Those without one run first, in the order sent.
    pub earliest: Option<Time>,
    pub latest: Time,
    pub profiled_ns: u64,
    pub ask: Option<Box<Ask>>,
}

impl Job {
    /// With no deadline, no input and no profile.
    pub fn new(kind: ActionKind, gpu: u32, model: i32) -> Self {
        let (input, latest) = (None, Time::MAX);
        Self {
            kind,
            gpu,
            model,
            batch: 1,
            input,
            is_compressed: false,
            earliest: None,
            latest,
            profiled_ns: 0,
            ask: None,
        }
    }
}

pub(crate) struct Answer {
    pub id: i32,
    /// The kind of action that it says it answers; `None` for one that we never send.
    pub kind: Option<ActionKind>,
    /// When the worker got the action, in Unix time; 0 if unknown.
    pub received_ns: u64,
    pub ending: Ending,
    pub extras: Option<Box<Extras>>,
}

impl Answer {
    pub fn to(order: &Order, ending: Ending) -> Self {
        Self { id: order.id, kind: Some(order.task.kind()), received_ns: 0, ending, extras: None }
    }
}

/// The usual answer: a load, an evict or an Infer succeeded, and there is no more to tell.
pub(crate) struct Success {
    pub id: i32,
    pub kind: ActionKind,
    pub seen: Observation,
}

pub(crate) enum Ending {
    Done(Observation),
    Described(Box<Inventory>),
    Registered(Box<Profile>),
    Failed(Status, String),
    /// It was turned away for want of room, by a worker that is otherwise well.
    Shed(Status, String),
    /// The link gave up waiting while it was in the queue of a server that was at work.
    StillQueued,
    /// How the response breaks the protocol.
    Malformed(String),
    /// The link gave up waiting. For a load or an unload, the text says which.
    TimedOut(String),
    /// The link dropped the stream on purpose.
    Abandoned,
}

/// What a success shows. A link leaves out whatever its protocol does not tell.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Observation {
    /// Where it says that it ran.
    pub gpu: Option<u32>,
    pub device_ns: Option<u64>,
    /// From the worker's receipt of the action to its sending the result.
    pub in_worker_ns: Option<u64>,
    /// An Infer's input and output copies.
    pub copies_ns: Option<(u64, u64)>,
    pub clock_mhz: Option<u32>,
    pub output: Option<Bytes>,
}

/// What is too large or too rare to be in every [`Observation`].
#[derive(Default)]
pub(crate) struct Extras {
    /// Time that went on the link's own measuring, and is not the worker's.
    pub overhead: Duration,
    pub digest: Option<Digest>,
    /// For an unload: the last of the model's counters, and memory before and after.
    pub counted: Option<Counted>,
    pub memory: Option<Result<[Readings; 2], GaugeError>>,
    /// Some of the run's models have parts in common, which stay while any of them does.
    pub models_overlap: bool,
    /// For a load: the model turns out to be one that the link cannot run.
    pub takes_no_infers: bool,
    pub notes: Vec<String>,
    pub tokens: Option<Arc<Answered>>,
    /// For an Infer in a conversation, however it ended.
    pub turn: Option<u16>,
}

/// An output of typed tensors, for an input that the link chose.
pub(crate) struct Digest {
    /// Which of the model's inputs.
    pub input: u8,
    /// Of what must match exactly.
    pub hash: u64,
    /// What need only match within the tolerance.
    pub floats: Vec<f32>,
    /// Why it is wrong whatever other outputs are like.
    pub flaw: Option<&'static str>,
}

#[derive(Default)]
pub(crate) struct Inventory {
    pub gpus: Vec<ListedGpu>,
    pub models: Vec<ListedModel>,
}

impl Inventory {
    /// A server's: one GPU, and each of the run's models under its place in the list.
    pub fn of_server(gpu: ListedGpu, paths: impl Iterator<Item = String>, batch: u32) -> Self {
        let exec_ns: Vec<_> = (1..=batch.min(1 << 16)).map(|size| (size, 0)).collect();
        let profile = Profile { exec_ns, ..Default::default() };
        let model = |(path, id)| ListedModel { id, path, profile: profile.clone() };
        Self { gpus: vec![gpu], models: paths.zip(0..).map(model).collect() }
    }
}

#[derive(Default)]
pub(crate) struct ListedGpu {
    pub number: u32,
    /// 0 if unknown.
    pub cache_pages: u32,
    pub resident: Vec<i32>,
    pub facts: Vec<(String, String)>,
}

pub(crate) struct ListedModel {
    pub id: i32,
    pub path: String,
    pub profile: Profile,
}

/// How many different inputs a model is sent when the controller makes them up.
pub(crate) const SEEDED_INPUTS: u8 = 8;
