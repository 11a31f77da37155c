//! Clockwork's worker protocol.

mod replies;
pub(crate) mod tcp;
mod usual;
mod wake;
pub(crate) mod wire;
