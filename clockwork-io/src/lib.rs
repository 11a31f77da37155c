//! The operating-system plumbing that both ends of a Clockwork connection need.
//!
//! Internal to stressctl's crates: its API may change in any release.

mod clock;
mod open_files;
mod socket;
mod timer;

pub use clock::Clock;
pub use open_files::reserve_open_files;
pub use socket::Socket;
pub use timer::Timer;
