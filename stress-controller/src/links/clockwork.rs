//! Clockwork's worker protocol.

mod replies;
pub(crate) mod tcp;
mod wake;
pub(crate) mod wire;
