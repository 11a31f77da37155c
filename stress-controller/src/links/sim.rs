//! Links in virtual time, with no sockets and no waiting.

pub(crate) mod server;
pub(crate) mod worker;

use crate::{
    engine::{Engine, Session},
    types::{Answer, LinkCommand, LinkFailure, Order, Time},
};

pub use self::server::SimulatedServer;

/// Each way, as within a rack. It also keeps time moving for a model that takes none.
pub(super) const LATENCY: std::time::Duration = std::time::Duration::from_micros(25);

/// One worker and the way to it. The time is the engine's.
pub(crate) trait VirtualLink: Send {
    /// Ends the connection, and then opens a new one if that is the command.
    fn command(&mut self, index: u32, command: LinkCommand, engine: &mut Engine);

    fn send(&mut self, index: u32, order: Order, engine: &mut Engine) -> Result<(), LinkFailure>;

    /// Gives the session the answers that can take its short way, up to the first that cannot.
    fn take_usual(&mut self, _index: u32, _session: &mut Session) {}

    /// Lets the worker do what is due, and gives the next answer that has arrived.
    fn receive(&mut self, index: u32, engine: &mut Engine) -> Result<Option<Answer>, LinkFailure>;

    /// When [`receive`](Self::receive) next has something to do.
    fn due(&self) -> Time;
}
