//! Carries the engine's typed actions to workers and their results back.

mod tcp;
mod wake;
mod wire;

pub(crate) use tcp::TcpLinks;
#[cfg(feature = "sim")]
pub(crate) use wire::Wire;
