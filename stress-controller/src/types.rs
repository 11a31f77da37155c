//! What every room speaks of. It knows nothing of engines, protocols or reports.

mod action;
mod completion;
mod endpoint;
mod error;
mod fleet;
#[cfg_attr(not(feature = "http"), allow(dead_code))]
mod gauges;
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub(crate) mod grpc_code;
mod lanes;
#[cfg_attr(not(feature = "http"), allow(dead_code))]
mod link;
mod request;
mod text;
mod time;
#[cfg_attr(not(feature = "http"), allow(dead_code))]
mod tokens;

pub use self::{
    action::{Action, MAX_OUTSTANDING, Refused},
    completion::{Completion, Outcome},
    endpoint::Endpoint,
    error::{ConfigError, StartError},
    fleet::{GpuId, ModelId, Profile, Residency},
    request::Request,
    text::{Count, Nanos, printable},
    time::Time,
    tokens::MAX_TOKENS,
};
#[cfg_attr(not(feature = "http"), allow(unused_imports))]
pub(crate) use self::{
    gauges::{Cache, Counted, Gauge, GaugeError, Readings},
    lanes::{ByLane, LANES, lane_name},
    link::{
        Answer, Capabilities, Digest, Ending, Extras, Inventory, Job, LinkCommand, LinkFailure,
        ListedGpu, ListedModel, Observation, Order, Registration, SEEDED_INPUTS, Success, Task,
    },
    request::Fate,
    text::{Size, counting, or_dash, per_second},
    time::nanos,
    tokens::{Answered, Crowding, FIXED_PROMPTS, Gap, Heard, Lengths, Quiz, Replies, Stream},
};

pub(crate) use clockwork_proto::ActionKind;
