//! Puts a [`Service`] on the wire: frames and clock conversion for each connection, with no I/O.

use std::task::Context;

use bytes::{Buf, BytesMut};
use clockwork_proto::{
    Action, ActionKind, ClockSync, ErrorResult, Frame, FrameError, FrameQueue, Reply, Status,
};

use crate::{ConnectionId, Output, Service, limits};

#[derive(Debug)]
struct Peer {
    id: ConnectionId,
    clock: ClockSync,
    unsent: FrameQueue,
    hung_up: bool,
}

impl Peer {
    #[inline]
    fn has_room(&self) -> bool {
        !self.hung_up && self.unsent.remaining() < limits::UNSENT_BYTES
    }
}

/// A [`Service`] and its connections.
#[derive(Debug)]
pub struct Host<S> {
    service: S,
    peers: Vec<Peer>,
    opened: u64,
}

impl<S: Service> Host<S> {
    /// A host with no connections.
    pub fn new(service: S) -> Self {
        Self { service, peers: Vec::with_capacity(1), opened: 0 }
    }

    /// Begins a connection, unless the limit is reached.
    pub fn open(&mut self, now_ns: u64) -> Option<ConnectionId> {
        (self.peers.len() < limits::CONNECTIONS).then(|| {
            self.opened += 1;
            let connection = ConnectionId(self.opened);
            let (clock, unsent) = Default::default();
            self.peers.push(Peer { id: connection, clock, unsent, hung_up: false });
            self.service.opened(connection, now_ns);
            connection
        })
    }

    /// Ends a connection and drops its queued actions.
    pub fn close(&mut self, connection: ConnectionId) {
        self.peers.retain(|peer| peer.id != connection);
        self.service.closed(connection);
    }

    /// Whether [`receive`](Self::receive) would take anything from this connection now.
    pub fn wants_input(&self, connection: ConnectionId, now_ns: u64) -> bool {
        self.position(connection).is_some_and(|index| self.peers[index].has_room())
            && self.service.is_reading(now_ns)
    }

    /// Takes whole frames out of `received` for as long as it [wants input](Self::wants_input).
    /// After an error the connection must be closed.
    pub fn receive(
        &mut self,
        connection: ConnectionId,
        received: &mut BytesMut,
        now_ns: u64,
    ) -> Result<(), FrameError> {
        let skew_ns = self.service.clock_skew_ns();
        let Some(index) = self.position(connection) else { return Ok(()) };
        while let peer = &mut self.peers[index]
            && peer.has_room()
            && self.service.is_reading(now_ns)
            && let Some(Frame { stamp, mut message }) = Frame::<Action>::decode(received)?
        {
            peer.clock.observe(stamp, now_ns.saturating_add_signed(skew_ns));
            message.shift_times(peer.clock.offset_ns().saturating_sub(skew_ns));
            self.service.receive(connection, message, now_ns);
            self.encode_outputs(now_ns);
        }
        Ok(())
    }

    /// Does everything that is due, and encodes the results.
    pub fn advance(&mut self, now_ns: u64) {
        self.service.advance(now_ns);
        self.encode_outputs(now_ns);
    }

    /// See [`Service::next_deadline_ns`].
    pub fn next_deadline_ns(&self) -> Option<u64> {
        self.service.next_deadline_ns()
    }

    /// See [`Service::poll_device`].
    pub fn poll_device(&mut self, cx: &mut Context<'_>) {
        self.service.poll_device(cx);
    }

    /// What waits to be sent on a connection; `None` once the service has hung up on it.
    pub fn unsent(&mut self, connection: ConnectionId) -> Option<&mut FrameQueue> {
        let peer = self.peers.iter_mut().find(|peer| peer.id == connection && !peer.hung_up)?;
        Some(&mut peer.unsent)
    }

    fn position(&self, connection: ConnectionId) -> Option<usize> {
        self.peers.iter().position(|peer| peer.id == connection)
    }

    fn encode_outputs(&mut self, now_ns: u64) {
        let skew_ns = self.service.clock_skew_ns();
        while let Some((connection, output)) = self.service.next_output() {
            let Some(index) = self.position(connection) else { continue };
            let peer = &mut self.peers[index];
            match output {
                Output::Reply(mut reply) => {
                    reply.set_result_sent(now_ns);
                    reply.shift_times(skew_ns.saturating_sub(peer.clock.offset_ns()));
                    let stamp = peer.clock.stamp(now_ns.saturating_add_signed(skew_ns));
                    if let Err(error) = peer.unsent.push(&reply, stamp) {
                        peer.hung_up |=
                            peer.unsent.push(&too_large(&reply, &error), stamp).is_err();
                    }
                }
                Output::Raw(bytes) => peer.unsent.push_raw(&bytes),
                Output::Close => peer.hung_up = true,
            }
        }
    }
}

/// Stands in for a result that fits no frame. Only a state or an output can be that large.
fn too_large(reply: &Reply, error: &FrameError) -> Reply {
    let kind = if reply.answers(ActionKind::Infer) {
        ActionKind::Infer
    } else {
        ActionKind::GetWorkerState
    };
    Reply::Error(ErrorResult {
        action_id: reply.id(),
        action_type: kind.action_type(),
        status: Status::RUNTIME_ERROR,
        message: format!("the result cannot be sent: {error}"),
        action_received: reply.action_received(),
        result_sent: reply.result_sent(),
    })
}
