//! The simulated worker, as a controller sees it.

mod actions;
mod bench;
mod faults;
#[cfg(feature = "cli")]
mod program;
mod sockets;
