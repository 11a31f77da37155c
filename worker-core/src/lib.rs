//! What every stressctl worker shares. Internal to them: its API may change in any release.
//!
//! The layers, from the inside out; only the last does I/O or reads a clock:
//!
//! - a [`Device`] does the work, or says when it would be done;
//! - a [`Worker`] adds the protocol's lanes, deadlines, page cache and checks, and is a [`Service`];
//! - a [`Host`] adds frames and clock conversion for each connection;
//! - [`serve`] adds sockets and timers.

mod cache;
mod device;
mod few;
mod host;
mod inputs;
mod lane;
pub mod limits;
mod model_dir;
mod registry;
mod server;
mod service;
mod worker;

pub use device::{Device, Done, Failure, Finished, Job, Lane, ModelProfile, PAGE_BYTES};
pub use host::Host;
pub use inputs::{Block, Inputs};
pub use model_dir::ModelDir;
pub use server::{bind, serve};
pub use service::{ConnectionId, Output, Service};
pub use worker::Worker;
