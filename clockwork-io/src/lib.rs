//! The operating-system plumbing that both ends of a Clockwork connection need.
//!
//! Internal to stressctl's crates: its API may change in any release.

mod clock;
mod listener;
mod open_files;
mod prefetch;
#[cfg_attr(not(feature = "secret"), path = "no_secret.rs")]
mod secret;
mod socket;
pub mod text;
mod timer;

pub use clock::Clock;
pub use listener::Listener;
pub use open_files::reserve_open_files;
pub use prefetch::prefetch;
pub use secret::Secret;
pub use socket::Socket;
pub use timer::Timer;
