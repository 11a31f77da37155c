use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use clockwork_proto::FrameQueue;
use tokio::{
    io::{AsyncReadExt, AsyncWrite},
    net::TcpStream,
};

/// A thousand quiet connections should stay small, and a busy one should need few reads.
const FIRST_READ_BYTES: usize = 8 << 10;
const LARGEST_READ_BYTES: usize = 256 << 10;
const CHUNKS_PER_WRITE: usize = 64;

/// A TCP stream with a receive buffer that grows only as bytes arrive.
#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    read_bytes: usize,
    /// What has been received and not yet decoded.
    pub received: BytesMut,
}

impl Socket {
    /// Turns Nagle's algorithm off, as the protocol asks.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, read_bytes: FIRST_READ_BYTES, received: BytesMut::new() })
    }

    /// Whether a read may find something. If not, the task is woken when that changes.
    pub fn may_be_readable(&self, cx: &mut Context<'_>) -> bool {
        self.stream.poll_read_ready(cx).is_ready()
    }

    /// Reads once into `received`; 0 bytes means that the peer has closed.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.stream.poll_read_ready(cx))?;
        self.received.reserve(self.read_bytes);
        // After a short read Tokio knows that the socket is empty, and saves the read that fails.
        let count = ready!(pin!(self.stream.read_buf(&mut self.received)).poll(cx))?;
        if count >= self.read_bytes {
            self.read_bytes = LARGEST_READ_BYTES.min(self.read_bytes * 2);
        }
        Poll::Ready(Ok(count))
    }

    /// Writes until `frames` is empty or the socket is full.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        frames: &mut FrameQueue,
    ) -> Poll<io::Result<()>> {
        while frames.has_remaining() {
            let stream = Pin::new(&mut self.stream);
            let written = if frames.chunk().len() == frames.remaining() {
                ready!(stream.poll_write(cx, frames.chunk()))?
            } else {
                let mut chunks = [IoSlice::new(&[]); CHUNKS_PER_WRITE];
                let count = frames.chunks_vectored(&mut chunks);
                ready!(stream.poll_write_vectored(cx, &chunks[..count]))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            frames.advance(written);
        }
        Poll::Ready(Ok(()))
    }
}
