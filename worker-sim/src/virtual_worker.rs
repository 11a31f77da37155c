use bytes::BytesMut;
use clockwork_proto::FrameQueue;
use worker_core::{ConnectionId, Host};

use crate::{Simulator, misbehaviour::Misbehaving};

/// A simulated worker with one connection, no sockets and no clock of its own.
///
/// For `stress-controller`'s virtual time. Not a stable API.
pub struct VirtualWorker {
    host: Host<Misbehaving>,
    connection: Option<ConnectionId>,
}

impl VirtualWorker {
    /// One for each worker that `simulator` describes.
    pub fn fleet(simulator: &Simulator) -> impl Iterator<Item = Self> {
        (0..simulator.workers)
            .map(|worker| Self { host: Host::new(simulator.service(worker)), connection: None })
    }

    /// Replaces the connection with a new one.
    pub fn connect(&mut self, now_ns: u64) {
        self.disconnect();
        self.connection = self.host.open(now_ns);
    }

    /// Ends the connection, if there is one.
    pub fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.host.close(connection);
        }
    }

    /// Reads what it will of `received` and does what is due. Returns what the worker has to send,
    /// or `None` if there is no connection or the worker has hung up.
    pub fn turn(&mut self, received: &mut BytesMut, now_ns: u64) -> Option<&mut FrameQueue> {
        self.host.advance(now_ns);
        let connection = self.connection?;
        self.host.receive(connection, received, now_ns).ok()?;
        self.host.unsent(connection)
    }

    /// When it next needs a turn, if nothing arrives before.
    pub fn next_deadline_ns(&self) -> Option<u64> {
        self.host.next_deadline_ns()
    }
}
