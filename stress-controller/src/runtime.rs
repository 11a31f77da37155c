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
mod simulation;
mod threads;

#[cfg(feature = "sim")]
pub use self::simulation::Simulation;
pub use self::{
    builder::Builder,
    controller::{Controller, Mailbox, Run, Stopper},
    events::{GpuEvent, GpuEvents},
    handle::{Handle, Submitted},
    threads::Threads,
};
