use std::{
    cell::Cell,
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

const BUFFER_BYTES: usize = 256 << 10;
const LEAST_READ_BYTES: usize = BUFFER_BYTES / 2;
const CHUNKS_PER_WRITE: usize = 64;

thread_local! {
    /// A thread's sockets take turns at one buffer, which so stays in the cache.
    static SPARE: Cell<BytesMut> = Cell::default();
}

/// A TCP stream that holds a receive buffer only while bytes wait to be decoded.
#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    /// What has been received and not yet decoded.
    pub received: BytesMut,
}

impl Socket {
    /// Turns Nagle's algorithm off, as the protocol asks.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, received: BytesMut::new() })
    }

    /// Whether a read may find something. If not, the task is woken when that changes.
    pub fn may_be_readable(&self, cx: &mut Context<'_>) -> bool {
        self.stream.poll_read_ready(cx).is_ready()
    }

    /// Reads once into `received`; 0 bytes means that the peer has closed.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.stream.poll_read_ready(cx))?;
        if self.received.is_empty() {
            self.received = SPARE.take();
            // Back to its start, unless a body from an earlier read is still in use.
            let _ = self.received.try_reclaim(BUFFER_BYTES);
        }
        if self.received.capacity() - self.received.len() < LEAST_READ_BYTES {
            self.received.reserve(BUFFER_BYTES);
        }
        // After a short read Tokio knows that the socket is empty, and saves the read that fails.
        let count = pin!(self.stream.read_buf(&mut self.received)).poll(cx);
        self.lend_buffer();
        count
    }

    /// Call after decoding: if nothing is left over, the next socket reads into the same memory.
    pub fn lend_buffer(&mut self) {
        if self.received.is_empty() && self.received.capacity() > 0 {
            SPARE.set(std::mem::take(&mut self.received));
        }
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
