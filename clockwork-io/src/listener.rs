use std::{
    io,
    net::SocketAddr,
    task::{Context, Poll, ready},
};

use tokio::net::TcpListener;

use crate::{Secret, Socket, secret::Acceptor};

/// Gives a worker its connections: with a secret, only those that have shown that they hold it.
#[derive(Debug)]
pub struct Listener(Entrance);

#[derive(Debug)]
enum Entrance {
    Open(TcpListener),
    Guarded(Acceptor),
}

impl Listener {
    /// `listener` must not block.
    pub fn new(listener: std::net::TcpListener, secret: Option<Secret>) -> io::Result<Self> {
        Ok(Self(match secret {
            None => Entrance::Open(TcpListener::from_std(listener)?),
            Some(secret) => Entrance::Guarded(Acceptor::open(listener, secret)?),
        }))
    }

    /// The next connection, and whom it is from.
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        match &mut self.0 {
            Entrance::Open(listener) => {
                let (stream, peer) = ready!(listener.poll_accept(cx))?;
                Poll::Ready(Ok((Socket::new(stream)?, peer)))
            }
            Entrance::Guarded(acceptor) => {
                acceptor.poll_accept(cx).map_ok(|(stream, peer)| (Socket::private(stream), peer))
            }
        }
    }
}
