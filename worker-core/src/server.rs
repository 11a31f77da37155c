//! Serves a worker over TCP. One task handles everything that is due in a turn, then writes once.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    net::{SocketAddr, ToSocketAddrs},
    task::{Context, Poll},
};

use clockwork_io::{Clock, Listener, Secret, Socket, Timer};

use crate::{ConnectionId, Host, Service, limits};

/// How long to leave the listener alone after `accept` fails, as it does while files run short.
const ACCEPT_PAUSE_NS: u64 = 100_000_000;

/// Opens a listening socket for [`serve`]. No runtime is needed yet.
pub fn bind(address: impl ToSocketAddrs) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves until the future is dropped. Nothing that a peer does ends it.
///
/// `clock` is the worker's clock, which a device that stamps its own timings must share.
/// With a `secret`, only controllers that hold it are served.
pub async fn serve(
    listener: std::net::TcpListener,
    secret: Option<Secret>,
    service: impl Service,
    clock: Clock,
) -> io::Result<Infallible> {
    let mut server = Server {
        listener: Listener::new(listener, secret)?,
        accept_after_ns: 0,
        connections: Vec::with_capacity(1),
        host: Host::new(service),
        timer: Timer::new()?,
        clock,
    };
    // A turn reads each socket once and then yields, so it needs no budget to be fair.
    tokio::task::coop::unconstrained(poll_fn(|cx| match server.turn(cx) {
        Ok(()) => Poll::Pending,
        Err(error) => Poll::Ready(Err(error)),
    }))
    .await
}

struct Connection {
    id: ConnectionId,
    peer: SocketAddr,
    socket: Socket,
    /// The host stopped taking input, so whole frames may be left in the socket's buffer.
    paused: bool,
    ended: bool,
}

struct Server<S> {
    listener: Listener,
    accept_after_ns: u64,
    connections: Vec<Connection>,
    host: Host<S>,
    timer: Timer,
    clock: Clock,
}

impl<S: Service> Server<S> {
    fn turn(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        self.accept(cx);
        for connection in &mut self.connections {
            if let Err(error) = connection.read(cx, &mut self.host, self.clock) {
                // A reset is one of the ordinary ways in which a controller goes away.
                if error.kind() != io::ErrorKind::ConnectionReset {
                    tracing::warn!("closing the connection from {}: {error}", connection.peer);
                }
                connection.ended = true;
            }
        }
        self.host.poll_device(cx);
        let now_ns = self.clock.now_ns();
        self.host.advance(now_ns);

        let mut more_to_read = false;
        self.connections.retain_mut(|connection| {
            let sent = self
                .host
                .unsent(connection.id)
                .map(|frames| connection.socket.poll_send(cx, frames));
            if connection.ended || matches!(sent, None | Some(Poll::Ready(Err(_)))) {
                self.host.close(connection.id);
                return false;
            }
            more_to_read |= self.host.wants_input(connection.id, now_ns)
                && (connection.paused || connection.socket.may_be_readable(cx));
            true
        });

        let resume_accepting = (self.accept_after_ns != 0).then_some(self.accept_after_ns);
        if more_to_read {
            cx.waker().wake_by_ref();
        } else if let Some(deadline_ns) =
            self.host.next_deadline_ns().into_iter().chain(resume_accepting).min()
        {
            self.timer.wake_by(cx, deadline_ns, self.clock.now_ns())?;
        }
        Ok(())
    }

    fn accept(&mut self, cx: &mut Context<'_>) {
        if self.accept_after_ns != 0 && self.clock.now_ns() < self.accept_after_ns {
            return;
        }
        self.accept_after_ns = 0;
        while let Poll::Ready(accepted) = self.listener.poll_accept(cx) {
            match accepted {
                Ok((socket, peer)) => match self.host.open(self.clock.now_ns()) {
                    Some(id) => self.connections.push(Connection {
                        id,
                        peer,
                        socket,
                        paused: false,
                        ended: false,
                    }),
                    None => tracing::warn!(
                        "refusing {peer}: {} connections are open",
                        limits::CONNECTIONS
                    ),
                },
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    self.accept_after_ns = self.clock.now_ns() + ACCEPT_PAUSE_NS;
                    return;
                }
            }
        }
    }
}

impl Connection {
    fn read(
        &mut self,
        cx: &mut Context<'_>,
        host: &mut Host<impl Service>,
        clock: Clock,
    ) -> io::Result<()> {
        // What was left over goes first, so that the buffer never holds more than one read's worth.
        if !self.paused {
            match self.socket.poll_receive(cx)? {
                Poll::Pending => return Ok(()),
                Poll::Ready(count) => self.ended = count == 0,
            }
        }
        let now_ns = clock.now_ns();
        host.receive(self.id, &mut self.socket.received, now_ns).map_err(io::Error::other)?;
        self.socket.lend_buffer();
        self.paused = !host.wants_input(self.id, now_ns);
        Ok(())
    }
}
