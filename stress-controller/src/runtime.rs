//! Runs an engine, in real or virtual time: the only room with a clock, tasks and threads of its own.

mod builder;
mod controller;
mod debug;
mod driver;
mod events;
mod handle;
mod launch;
mod observer;
#[cfg(feature = "sim")]
pub(crate) mod simulation;
mod threads;

pub use self::{
    builder::Builder,
    controller::{Controller, Mailbox, Run, Stopper},
    events::{GpuEvent, GpuEvents},
    handle::{Handle, Submitted},
    threads::Threads,
};
