//! The worker protocol of Clockwork (OSDI 2020), byte for byte, with no I/O.
//!
//! A controller sends [`Action`]s and a worker answers each with one [`Reply`]. [`FrameQueue`]
//! encodes either, [`Frame::decode`] reads them back, and [`ClockSync`] relates the two clocks.
//! Times are nanoseconds and sizes are bytes.
//!
//! ```
//! use bytes::{BufMut, BytesMut};
//! use clockwork_proto::{Action, ClockSync, Frame, FrameQueue, GetWorkerState};
//!
//! let action = Action::GetWorkerState(GetWorkerState { action_id: 7 });
//! let mut outgoing = FrameQueue::new();
//! outgoing.push(&action, ClockSync::new().stamp(1_000))?;
//!
//! let mut received = BytesMut::new();
//! received.put(&mut outgoing);
//! let frame = Frame::<Action>::decode(&mut received)?.expect("a whole frame");
//! assert_eq!(frame.message, action);
//! # Ok::<(), clockwork_proto::FrameError>(())
//! ```

mod action;
mod clock;
mod error;
mod frame;
mod queue;
mod reply;
mod status;
mod wire;

pub use action::{
    Action, ActionKind, ClearCache, EvictWeights, GetWorkerState, Infer, LoadModelFromDisk,
    LoadWeights,
};
pub use clock::{ClockSync, Stamp};
pub use error::FrameError;
pub use frame::{Frame, MAX_BODY_BYTES, MAX_HEADER_BYTES, Message, PREAMBLE_BYTES};
pub use queue::FrameQueue;
pub use reply::{
    ClearCacheResult, ErrorResult, Fact, GpuInfo, InferResult, LoadModelResult, MemoryInfo,
    ModelInfo, Reply, Timing, WeightsResult, WorkerStateResult,
};
pub use status::Status;

/// The port on which workers usually listen.
pub const DEFAULT_PORT: u16 = 12345;
