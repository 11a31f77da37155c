//! The worker's first process, which has the port. Each GPU has a process of its own, so that a
//! fatal error or a hang takes down only that card.
//!
//! It knows nothing of CUDA or NVML. It is given a [`Monitor`] for each card, and exchanges
//! [messages](crate::messages) with each card's process.

mod collectives;
mod device;
mod dispatch;
mod health;
mod link_turns;
mod passive;
mod process;
mod registration;
mod start;

pub use self::{
    collectives::has_ranks, device::Supervised, health::Monitor, passive::PassiveDevice,
    start::start_all,
};
