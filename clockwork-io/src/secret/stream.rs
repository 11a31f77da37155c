//! A connection whose handshake is done.

use std::{
    io,
    os::fd::AsFd,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::BytesMut;
use clockwork_proto::FrameQueue;
use tokio::{
    io::{AsyncBufRead, AsyncReadExt, AsyncWrite, BufReader},
    net::TcpStream,
};
use tokio_rustls::TlsStream;

use crate::socket::poll_write_all;

/// rustls reads 4 KiB at a time, which would make 150 system calls of one image.
const READ_BYTES: usize = 32 << 10;

pub(super) fn buffered(tcp: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(READ_BYTES, tcp)
}

#[derive(Debug)]
pub(crate) struct PrivateStream {
    tls: TlsStream<BufReader<TcpStream>>,
    /// Met while looking ahead, and kept for the next read.
    failure: Option<io::Error>,
}

impl PrivateStream {
    pub(super) fn new(tls: TlsStream<BufReader<TcpStream>>) -> Self {
        Self { tls, failure: None }
    }

    /// Has the caller's runtime watch the socket, in place of the one that accepted it.
    pub(super) fn move_here(&mut self) -> io::Result<()> {
        let tcp = self.tls.get_mut().0.get_mut();
        *tcp = TcpStream::from_std(tcp.as_fd().try_clone_to_owned()?.into())?;
        Ok(())
    }

    /// The socket cannot tell, since bytes may wait in either buffer.
    pub fn poll_read_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.failure.is_none() {
            self.failure = ready!(Pin::new(&mut self.tls).poll_fill_buf(cx)).err();
        }
        Poll::Ready(())
    }

    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        into: &mut BytesMut,
    ) -> Poll<io::Result<usize>> {
        let read = match self.failure.take() {
            Some(failure) => Err(failure),
            None => ready!(pin!(self.tls.read_buf(into)).poll(cx)),
        };
        // Neither end says goodbye in TLS, since a frame that is cut short shows that itself.
        let is_end = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
        Poll::Ready(read.or_else(|error| if is_end(&error) { Ok(0) } else { Err(error) }))
    }

    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        frames: &mut FrameQueue,
    ) -> Poll<io::Result<()>> {
        ready!(poll_write_all(&mut self.tls, cx, frames))?;
        Pin::new(&mut self.tls).poll_flush(cx)
    }
}
