use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes};

use crate::{FrameError, Message, PREAMBLE_BYTES, Stamp, frame::check_lengths};

/// A shorter body is cheaper to copy than to give a slot in a vectored write.
const SHARE_BODIES_FROM_BYTES: usize = 1024;

/// Encoded frames that wait for a socket. Read them out as a [`Buf`].
///
/// Headers lie end to end, so that one write sends many frames. Bodies of 1 KiB or more are
/// shared and not copied, and [`Buf::chunks_vectored`] lists them for a vectored write.
#[derive(Debug, Default)]
pub struct FrameQueue {
    /// Everything but the shared bodies, of which the first `sent` bytes have gone.
    inline: Vec<u8>,
    sent: usize,
    /// Each shared body, with the offset in `inline` at which it belongs.
    bodies: VecDeque<(usize, Bytes)>,
    body_bytes: usize,
}

impl FrameQueue {
    /// An empty queue.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends one frame. One that is over the size limits leaves the queue as it was.
    #[inline]
    pub fn push(&mut self, message: &impl Message, stamp: Stamp) -> Result<(), FrameError> {
        let start = self.inline.len();
        self.inline.extend_from_slice(&[0; PREAMBLE_BYTES]);
        let message_type = message.encode_header(&mut self.inline);
        let header_len = (self.inline.len() - start - PREAMBLE_BYTES) as u64;
        let body_len = message.body().map_or(0, Bytes::len) as u64;
        check_lengths(header_len, body_len).inspect_err(|_| self.inline.truncate(start))?;

        let words =
            [header_len, body_len, message_type, 0, stamp.sent_ns, stamp.least_delay_ns as u64];
        self.inline[start..start + PREAMBLE_BYTES]
            .copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        if let Some(body) = message.body() {
            self.push_raw(body);
        }
        Ok(())
    }

    /// Appends bytes as they are, such as a damaged frame for testing a peer.
    #[inline]
    pub fn push_raw(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARE_BODIES_FROM_BYTES {
            self.inline.extend_from_slice(bytes);
        } else {
            self.body_bytes += bytes.len();
            self.bodies.push_back((self.inline.len(), bytes.clone()));
        }
    }

    /// The waiting bytes that the queue itself holds, which leaves out shared bodies.
    pub fn owned_bytes(&self) -> usize {
        self.inline.len() - self.sent
    }

    /// Frees what has been sent once it is most of the buffer, so each byte moves once on average.
    fn compact(&mut self) {
        if self.sent > self.inline.len() / 2 {
            self.inline.drain(..self.sent);
            for (offset, _) in &mut self.bodies {
                *offset -= self.sent;
            }
            self.sent = 0;
        }
    }
}

impl Buf for FrameQueue {
    #[inline]
    fn remaining(&self) -> usize {
        self.owned_bytes() + self.body_bytes
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        match self.bodies.front() {
            Some((offset, body)) if *offset == self.sent => body,
            Some((offset, _)) => &self.inline[self.sent..*offset],
            None => &self.inline[self.sent..],
        }
    }

    fn chunks_vectored<'a>(&'a self, slots: &mut [IoSlice<'a>]) -> usize {
        let mut from = self.sent;
        let last = self.bodies.back().map_or(from, |(offset, _)| *offset);
        let chunks = self
            .bodies
            .iter()
            .flat_map(|(offset, body)| {
                [&self.inline[std::mem::replace(&mut from, *offset)..*offset], body]
            })
            .chain([&self.inline[last..]])
            .filter(|chunk| !chunk.is_empty());
        slots.iter_mut().zip(chunks).map(|(slot, chunk)| *slot = IoSlice::new(chunk)).count()
    }

    fn advance(&mut self, mut count: usize) {
        assert!(count <= self.remaining(), "advanced past the end of a FrameQueue");
        while count > 0 {
            let step = count.min(self.chunk().len());
            count -= step;
            match self.bodies.front_mut() {
                Some((offset, body)) if *offset == self.sent => {
                    body.advance(step);
                    self.body_bytes -= step;
                    if body.is_empty() {
                        self.bodies.pop_front();
                    }
                }
                _ => self.sent += step,
            }
        }
        self.compact();
    }
}
