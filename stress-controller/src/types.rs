//! What every room speaks of. It knows nothing of engines, protocols or reports.

mod action;
mod completion;
mod endpoint;
mod error;
mod fleet;
mod gauges;
pub(crate) mod grpc_code;
mod link;
mod request;
mod time;
mod tokens;

pub use self::{
    action::{Action, MAX_OUTSTANDING, Refused},
    completion::{Completion, Outcome},
    endpoint::Endpoint,
    error::{ConfigError, StartError},
    fleet::{GpuId, ModelId, Profile, Residency},
    request::Request,
    time::Time,
    tokens::{MAX_TOKENS, TracePrompt},
};
pub(crate) use self::{
    gauges::{Cache, Counted, Gauge, GaugeError, Readings},
    link::{
        Answer, Capabilities, Digest, Ending, Extras, Inventory, Job, LinkCommand, LinkFailure,
        ListedGpu, ListedModel, Observation, Order, Registration, SEEDED_INPUTS, Success, Task,
    },
    request::Fate,
    time::nanos,
    tokens::{
        Answered, Content, FIXED_PROMPTS, Gap, Lengths, Notice, Probed, QueueReading, Replies,
        Stream,
    },
};

pub(crate) use clockwork_proto::ActionKind;
pub(crate) use gpu_health::{
    lanes::{ByLane, LANES, lane_name},
    text::{Count, Nanos, Size, counting, or_dash, per_second, printable},
};
