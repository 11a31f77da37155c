//! What a controller sends. `earliest` and `latest` are in the controller's clock.

use bytes::Bytes;

/// A request to a worker. The protocol has these six and cannot gain more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Message type 1.
    LoadModelFromDisk(LoadModelFromDisk),
    /// Message type 2.
    LoadWeights(LoadWeights),
    /// Message type 3.
    Infer(Infer),
    /// Message type 4.
    EvictWeights(EvictWeights),
    /// Message type 5.
    ClearCache(ClearCache),
    /// Message type 6.
    GetWorkerState(GetWorkerState),
}

/// Which of the six actions; see the message of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum ActionKind {
    LoadModelFromDisk,
    LoadWeights,
    Infer,
    EvictWeights,
    ClearCache,
    GetWorkerState,
}

impl ActionKind {
    /// The number that stands for this kind in an error result: its message type less one.
    pub fn action_type(self) -> i32 {
        self as i32
    }

    /// The kind's name in the protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::LoadModelFromDisk => "LoadModelFromDisk",
            Self::LoadWeights => "LoadWeights",
            Self::Infer => "Infer",
            Self::EvictWeights => "EvictWeights",
            Self::ClearCache => "ClearCache",
            Self::GetWorkerState => "GetWorkerState",
        }
    }
}

impl Action {
    /// The id that its result will carry.
    pub fn id(&self) -> i32 {
        match self {
            Self::LoadModelFromDisk(a) => a.action_id,
            Self::LoadWeights(a) => a.action_id,
            Self::Infer(a) => a.action_id,
            Self::EvictWeights(a) => a.action_id,
            Self::ClearCache(a) => a.action_id,
            Self::GetWorkerState(a) => a.action_id,
        }
    }

    /// Which action this is.
    pub fn kind(&self) -> ActionKind {
        match self {
            Self::LoadModelFromDisk(_) => ActionKind::LoadModelFromDisk,
            Self::LoadWeights(_) => ActionKind::LoadWeights,
            Self::Infer(_) => ActionKind::Infer,
            Self::EvictWeights(_) => ActionKind::EvictWeights,
            Self::ClearCache(_) => ActionKind::ClearCache,
            Self::GetWorkerState(_) => ActionKind::GetWorkerState,
        }
    }

    /// Moves `earliest` and `latest` into another clock. The open ends, 0 and `u64::MAX`, stay open.
    pub fn shift_times(&mut self, by_ns: i64) {
        let (earliest, latest) = match self {
            Self::LoadModelFromDisk(a) => (&mut a.earliest, &mut a.latest),
            Self::LoadWeights(a) => (&mut a.earliest, &mut a.latest),
            Self::Infer(a) => (&mut a.earliest, &mut a.latest),
            Self::EvictWeights(a) => (&mut a.earliest, &mut a.latest),
            Self::ClearCache(_) | Self::GetWorkerState(_) => return,
        };
        crate::clock::shift(earliest, by_ns);
        crate::clock::shift(latest, by_ns);
    }
}

/// Registers the ids `model_id .. model_id + no_of_copies` on every GPU, in host memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadModelFromDisk {
    /// Matches the result to this action.
    pub action_id: i32,
    /// The id of the first copy.
    pub model_id: i32,
    /// The path as the worker knows it.
    pub model_path: String,
    /// Do not start before this time.
    pub earliest: u64,
    /// Fail rather than start after this time.
    pub latest: u64,
    /// How many ids to register.
    pub no_of_copies: i32,
    /// Keep no larger batch size.
    pub max_batch_size: u32,
    /// Keep no batch size, other than 1, that takes longer.
    pub max_exec_duration: u64,
}

impl Default for LoadModelFromDisk {
    /// One copy, with no deadline, and the limits that Clockwork's stress controller sends: batches
    /// of up to 32 that take up to a second.
    fn default() -> Self {
        Self {
            action_id: 0,
            model_id: 0,
            model_path: String::new(),
            earliest: 0,
            latest: u64::MAX,
            no_of_copies: 1,
            max_batch_size: 32,
            max_exec_duration: 1_000_000_000,
        }
    }
}

/// Copies a model's weights into a GPU's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadWeights {
    /// Matches the result to this action.
    pub action_id: i32,
    /// A registered model.
    pub model_id: i32,
    /// A GPU that the worker's state lists.
    pub gpu_id: u32,
    /// Do not start before this time.
    pub earliest: u64,
    /// Fail rather than start after this time.
    pub latest: u64,
    /// Workers ignore it.
    pub expected_duration: u64,
}

impl Default for LoadWeights {
    /// With no deadline.
    fn default() -> Self {
        Self {
            action_id: 0,
            model_id: 0,
            gpu_id: 0,
            earliest: 0,
            latest: u64::MAX,
            expected_duration: 0,
        }
    }
}

/// Runs a resident model on a batch of inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Infer {
    /// Matches the result to this action.
    pub action_id: i32,
    /// A model that is resident on the GPU.
    pub model_id: i32,
    /// A GPU that the worker's state lists.
    pub gpu_id: u32,
    /// Do not start before this time.
    pub earliest: u64,
    /// Fail rather than start after this time.
    pub latest: u64,
    /// Workers ignore it.
    pub expected_duration: u64,
    /// How many inputs.
    pub batch_size: u32,
    /// If not empty, `input` is raw LZ4 blocks of these lengths.
    pub input_sizes: Vec<u32>,
    /// The frame's body. Empty means that the worker makes up an input and returns no output.
    pub input: Bytes,
}

impl Default for Infer {
    /// A batch of one made-up input, with no deadline.
    fn default() -> Self {
        Self {
            action_id: 0,
            model_id: 0,
            gpu_id: 0,
            earliest: 0,
            latest: u64::MAX,
            expected_duration: 0,
            batch_size: 1,
            input_sizes: Vec::new(),
            input: Bytes::new(),
        }
    }
}

/// Frees a model's pages at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvictWeights {
    /// Matches the result to this action.
    pub action_id: i32,
    /// A model that is resident on the GPU.
    pub model_id: i32,
    /// A GPU that the worker's state lists.
    pub gpu_id: u32,
    /// Do not start before this time.
    pub earliest: u64,
    /// Fail rather than start after this time.
    pub latest: u64,
}

impl Default for EvictWeights {
    /// With no deadline.
    fn default() -> Self {
        Self { action_id: 0, model_id: 0, gpu_id: 0, earliest: 0, latest: u64::MAX }
    }
}

/// Evicts everything on every GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClearCache {
    /// Matches the result to this action.
    pub action_id: i32,
}

/// Asks for the worker's GPUs, models and residency.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GetWorkerState {
    /// Matches the result to this action.
    pub action_id: i32,
}
