use std::task::Context;

use bytes::Bytes;
use clockwork_proto::{Action, Reply};

/// One connection. Ids are not reused, so a result can never reach a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// What a [`Service`] does to a connection.
#[derive(Debug)]
pub enum Output {
    /// Sends a result, whose times are on the worker's clock.
    Reply(Reply),
    /// Sends bytes that are no frame.
    Raw(Bytes),
    /// Hangs up.
    Close,
}

/// Turns actions into results, with no I/O. All times are nanoseconds on the worker's clock.
///
/// [`Worker`](crate::Worker) is the one that follows the protocol; a simulator wraps it to misbehave.
pub trait Service {
    /// A connection began.
    fn opened(&mut self, _connection: ConnectionId, _now_ns: u64) {}

    /// An action arrived.
    fn receive(&mut self, connection: ConnectionId, action: Action, now_ns: u64);

    /// A connection ended.
    fn closed(&mut self, connection: ConnectionId);

    /// Does everything that is due by `now_ns`.
    fn advance(&mut self, now_ns: u64);

    /// When [`advance`](Self::advance) next has something to do.
    fn next_deadline_ns(&self) -> Option<u64>;

    /// The next thing to send.
    fn next_output(&mut self) -> Option<(ConnectionId, Output)>;

    /// Collects the jobs that a real device has finished, and has the task woken for the next.
    fn poll_device(&mut self, _cx: &mut Context<'_>) {}

    /// Whether connections should be read at this time.
    fn is_reading(&self, _now_ns: u64) -> bool {
        true
    }

    /// How far ahead of the true time the clock on the wire is.
    fn clock_skew_ns(&self) -> i64 {
        0
    }
}
