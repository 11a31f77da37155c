//! What a worker sends. Timestamps are in the controller's clock, and 0 means unknown.

use bytes::Bytes;

use crate::{ActionKind, Status, clock::shift};

/// The result of an action. The protocol has these seven and cannot gain more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// Message type 100.
    Error(ErrorResult),
    /// Message type 101.
    LoadModelFromDisk(LoadModelResult),
    /// Message type 102.
    LoadWeights(WeightsResult),
    /// Message type 103.
    Infer(InferResult),
    /// Message type 104.
    EvictWeights(WeightsResult),
    /// Message type 105.
    ClearCache(ClearCacheResult),
    /// Message type 106.
    GetWorkerState(WorkerStateResult),
}

/// Evaluates `$body` on whichever result `$reply` holds, for the fields that all of them have.
macro_rules! with_result {
    ($reply:expr, $result:ident => $body:expr) => {
        match $reply {
            Reply::Error($result) => $body,
            Reply::LoadModelFromDisk($result) => $body,
            Reply::LoadWeights($result) | Reply::EvictWeights($result) => $body,
            Reply::Infer($result) => $body,
            Reply::ClearCache($result) => $body,
            Reply::GetWorkerState($result) => $body,
        }
    };
}

impl Reply {
    /// The id of the action that this answers.
    pub fn id(&self) -> i32 {
        with_result!(self, result => result.action_id)
    }

    /// When the worker received the action.
    pub fn action_received(&self) -> u64 {
        with_result!(self, result => result.action_received)
    }

    /// When the worker sent this result.
    pub fn result_sent(&self) -> u64 {
        with_result!(self, result => result.result_sent)
    }

    /// Records when the worker sent this result.
    pub fn set_result_sent(&mut self, at_ns: u64) {
        with_result!(self, result => result.result_sent = at_ns)
    }

    /// Whether this is a success or an error for that kind of action.
    pub fn answers(&self, kind: ActionKind) -> bool {
        match self {
            Self::Error(error) => error.action_type == kind.action_type(),
            Self::LoadModelFromDisk(_) => kind == ActionKind::LoadModelFromDisk,
            Self::LoadWeights(_) => kind == ActionKind::LoadWeights,
            Self::Infer(_) => kind == ActionKind::Infer,
            Self::EvictWeights(_) => kind == ActionKind::EvictWeights,
            Self::ClearCache(_) => kind == ActionKind::ClearCache,
            Self::GetWorkerState(_) => kind == ActionKind::GetWorkerState,
        }
    }

    /// Moves every known timestamp into another clock. Durations stay as they are.
    pub fn shift_times(&mut self, by_ns: i64) {
        with_result!(&mut *self, result => {
            shift(&mut result.action_received, by_ns);
            shift(&mut result.result_sent, by_ns);
        });
        match self {
            Self::LoadModelFromDisk(result) => result.timing.shift(by_ns),
            Self::LoadWeights(result) | Self::EvictWeights(result) => result.timing.shift(by_ns),
            Self::Infer(result) => {
                result.copy_input_timing.shift(by_ns);
                result.exec_timing.shift(by_ns);
                result.copy_output_timing.shift(by_ns);
            }
            Self::Error(_) | Self::ClearCache(_) | Self::GetWorkerState(_) => {}
        }
    }
}

/// When a step ran, and for how long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// When it began.
    pub begin: u64,
    /// When it ended.
    pub end: u64,
    /// Device time, which need not be `end - begin`.
    pub duration: u64,
}

impl Timing {
    /// A step that kept the device busy for `duration` from `begin`.
    pub fn lasting(begin: u64, duration: u64) -> Self {
        Self { begin, end: begin.saturating_add(duration), duration }
    }

    fn shift(&mut self, by_ns: i64) {
        shift(&mut self.begin, by_ns);
        shift(&mut self.end, by_ns);
    }
}

/// Any action's failure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ErrorResult {
    /// The action that failed.
    pub action_id: i32,
    /// Its [`ActionKind::action_type`].
    pub action_type: i32,
    /// Why it failed.
    pub status: Status,
    /// The worker's own words. Bytes that are not UTF-8 are replaced on decoding.
    pub message: String,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
}

/// A model was registered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoadModelResult {
    /// The action that this answers.
    pub action_id: i32,
    /// How long registering took.
    pub timing: Timing,
    /// The size of one input.
    pub input_size: u64,
    /// The size of one output.
    pub output_size: u64,
    /// Ascending from 1.
    pub supported_batch_sizes: Vec<u32>,
    /// Pages times the page size.
    pub weights_size_in_cache: u64,
    /// The cache pages that one copy takes.
    pub num_weights_pages: u32,
    /// The profiled load time.
    pub weights_load_time_nanos: u64,
    /// The profiled execution time of each supported batch size.
    pub batch_size_exec_times_nanos: Vec<u64>,
    /// How many ids were registered.
    pub copies_created: i32,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
}

/// Weights were loaded or evicted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WeightsResult {
    /// The action that this answers.
    pub action_id: i32,
    /// The copy or the eviction.
    pub timing: Timing,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
}

/// A model ran.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InferResult {
    /// The action that this answers.
    pub action_id: i32,
    /// The copy of the inputs to the device.
    pub copy_input_timing: Timing,
    /// The execution.
    pub exec_timing: Timing,
    /// The copy of the outputs from the device.
    pub copy_output_timing: Timing,
    /// The GPU that ran it.
    pub gpu_id: u32,
    /// The GPU's clock before the execution, in MHz.
    pub gpu_clock_before: u32,
    /// The GPU's clock after the execution, in MHz.
    pub gpu_clock: u32,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
    /// The frame's body: the outputs, if the action had inputs.
    pub output: Bytes,
}

/// Every cache was emptied.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClearCacheResult {
    /// The action that this answers.
    pub action_id: i32,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
}

/// A worker's state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkerStateResult {
    /// The action that this answers.
    pub action_id: i32,
    /// The state itself.
    pub worker_memory_info: MemoryInfo,
    /// When the worker received the action.
    pub action_received: u64,
    /// When the worker sent this result.
    pub result_sent: u64,
}

/// A worker's GPUs and registered models.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryInfo {
    /// The size of a cache page.
    pub page_size: u64,
    /// Host memory for weights.
    pub host_weights_cache_size: u64,
    /// Host memory for inputs and outputs.
    pub host_io_pool_size: u64,
    /// The GPUs.
    pub gpus: Vec<GpuInfo>,
    /// One entry for each registered id.
    pub models: Vec<ModelInfo>,
}

/// One GPU's cache.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuInfo {
    /// What actions give as `gpu_id`.
    pub id: i32,
    /// The size of the cache.
    pub weights_cache_size: u64,
    /// The pages in the cache.
    pub weights_cache_total_pages: i32,
    /// The ids of the resident models, cast from `i32`.
    pub models: Vec<u32>,
    /// Device memory for inputs and outputs.
    pub io_pool_size: u64,
    /// Device memory for intermediate results.
    pub workspace_pool_size: u64,
    /// What the card is and how it is doing: an extension (field 15) that Clockwork skips.
    pub facts: Vec<Fact>,
}

/// One thing that a worker says about a card, such as its `serial` or `temperature_c`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fact {
    /// What it is about.
    pub key: String,
    /// What the worker says.
    pub value: String,
}

/// One registered model id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelInfo {
    /// What actions give as `model_id`.
    pub id: i32,
    /// The path as it was sent.
    pub source: String,
    /// The size of one input.
    pub input_size: u64,
    /// The size of one output.
    pub output_size: u64,
    /// Ascending from 1.
    pub supported_batch_sizes: Vec<u32>,
    /// The size of the weights.
    pub weights_size: u64,
    /// The cache pages that it takes. Clockwork's emulator sends the page size here instead.
    pub num_weights_pages: u32,
    /// The profiled load time.
    pub weights_load_time_nanos: u64,
    /// The profiled execution time of each supported batch size.
    pub batch_size_exec_times_nanos: Vec<u64>,
}
