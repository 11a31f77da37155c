//! The tests that join cards: what a worker is asked, who meets whom, and who is to blame.

pub mod blame;
mod message;
pub(crate) mod nodes;
pub mod pairing;
mod plan;

pub use self::{
    message::{MAX_CARDS, MESSAGE_BYTES, Measured, Message, Order, Reply, SOCKETS},
    nodes::{bad_pairs, partners_for},
    plan::{Group, Planner},
};
