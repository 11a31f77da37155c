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
    net::{TcpStream, ToSocketAddrs},
};

use crate::secret::{PrivateStream, Secret};

const BUFFER_BYTES: usize = 256 << 10;
const LEAST_READ_BYTES: usize = BUFFER_BYTES / 2;
/// A large allocation starts 16 bytes into a page, and on some AMD EPYCs the kernel copies to such
/// an address at a third of its usual speed.
const CACHE_LINE_BYTES: usize = 64;
const CHUNKS_PER_WRITE: usize = 64;

thread_local! {
    /// A thread's sockets take turns at one buffer, which so stays in the cache.
    static SPARE: Cell<BytesMut> = Cell::default();
}

/// A connection that holds a receive buffer only while bytes wait to be decoded.
#[derive(Debug)]
pub struct Socket {
    stream: Stream,
    /// What has been received and not yet decoded.
    pub received: BytesMut,
}

#[derive(Debug)]
enum Stream {
    Plain(TcpStream),
    Private(Box<PrivateStream>),
}

impl Socket {
    /// Turns Nagle's algorithm off, as the protocol asks.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream: Stream::Plain(stream), received: BytesMut::new() })
    }

    pub(crate) fn private(stream: PrivateStream) -> Self {
        Self { stream: Stream::Private(stream.into()), received: BytesMut::new() }
    }

    /// Connects to a worker, which must hold `secret` if there is one. If it holds another, the
    /// error's kind is `InvalidData`.
    pub async fn connect(address: impl ToSocketAddrs, secret: Option<Secret>) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        let Some(secret) = secret else { return Self::new(stream) };
        stream.set_nodelay(true)?;
        Box::pin(secret.connect(stream)).await.map(Self::private)
    }

    /// Whether a read may find something. If not, the task is woken when that changes.
    pub fn may_be_readable(&mut self, cx: &mut Context<'_>) -> bool {
        self.poll_read_ready(cx).is_ready()
    }

    fn poll_read_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.stream {
            Stream::Plain(stream) => stream.poll_read_ready(cx),
            Stream::Private(stream) => stream.poll_read_ready(cx).map(Ok),
        }
    }

    /// Reads once into `received`; 0 bytes means that the peer has closed.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_read_ready(cx))?;
        if self.received.is_empty() {
            self.received = SPARE.take();
            // Back to its start, unless a body from an earlier read is still in use.
            let _ = self.received.try_reclaim(BUFFER_BYTES);
        }
        if self.received.capacity() - self.received.len() < LEAST_READ_BYTES {
            self.received.reserve(BUFFER_BYTES);
        }
        if self.received.is_empty() {
            let padding = self.received.as_ptr().align_offset(CACHE_LINE_BYTES);
            self.received.resize(padding, 0);
            self.received.advance(padding);
        }
        let count = match &mut self.stream {
            // After a short read Tokio knows that the socket is empty, and saves the read that fails.
            Stream::Plain(stream) => pin!(stream.read_buf(&mut self.received)).poll(cx),
            Stream::Private(stream) => stream.poll_read(cx, &mut self.received),
        };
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
        match &mut self.stream {
            Stream::Plain(stream) => poll_write_all(stream, cx, frames),
            Stream::Private(stream) => stream.poll_send(cx, frames),
        }
    }
}

pub(crate) fn poll_write_all(
    stream: &mut (impl AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    frames: &mut FrameQueue,
) -> Poll<io::Result<()>> {
    while frames.has_remaining() {
        let stream = Pin::new(&mut *stream);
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

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, io::Write, net::TcpListener};

    use super::*;

    async fn pair() -> (std::net::TcpStream, Socket) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (listener.accept().unwrap().0, Socket::new(stream).unwrap())
    }

    async fn pass((peer, socket): &mut (std::net::TcpStream, Socket), bytes: &[u8]) {
        peer.write_all(bytes).unwrap();
        let wanted = socket.received.len() + bytes.len();
        while socket.received.len() < wanted {
            poll_fn(|cx| socket.poll_receive(cx)).await.unwrap();
        }
    }

    #[tokio::test]
    async fn sockets_share_one_buffer_but_never_bytes_that_are_in_use() {
        let (mut first, mut second) = (pair().await, pair().await);
        pass(&mut first, b"decoded").await;
        let start = first.1.received.as_ptr();
        assert_eq!(start.align_offset(CACHE_LINE_BYTES), 0);
        first.1.received.advance(7);
        first.1.lend_buffer();

        pass(&mut second, b"body").await;
        assert_eq!(second.1.received.as_ptr(), start);
        let body = second.1.received.split().freeze();
        second.1.lend_buffer();

        pass(&mut first, b"half a ").await;
        first.1.lend_buffer();
        pass(&mut second, b"another").await;
        pass(&mut first, b"frame").await;
        assert_eq!(body, "body");
        assert_eq!(first.1.received, "half a frame");
        assert_eq!(second.1.received, "another");
    }
}
