use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes};

use crate::{
    FrameError, Message, PREAMBLE_BYTES, Stamp,
    frame::check_lengths,
    wire::{HEADER_ROOM, Writer},
};

/// A shorter body is cheaper to copy than to give a slot in a vectored write.
const SHARE_BODIES_FROM_BYTES: usize = 1024;

/// Encoded frames that wait for a socket. Read them out as a [`Buf`].
///
/// Headers lie end to end, so that one write sends many frames. Bodies of 1 KiB or more are
/// shared and not copied, and [`Buf::chunks_vectored`] lists them for a vectored write.
#[derive(Debug, Default)]
pub struct FrameQueue {
    /// Everything but the shared bodies, from `sent` to `end`. Beyond that is room to write in.
    inline: Vec<u8>,
    sent: usize,
    end: usize,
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
    #[inline(always)]
    pub fn push(&mut self, message: &impl Message, stamp: Stamp) -> Result<(), FrameError> {
        let header = self.write_usual_header(message);
        let header = header.unwrap_or_else(|| self.write_any_header(message));
        let body = message.body().filter(|body| !body.is_empty());
        self.seal(header, body.map_or(0, Bytes::len), stamp)?;
        body.into_iter().for_each(|body| self.push_raw(body));
        Ok(())
    }

    /// Returns its type and its length.
    #[inline(always)]
    fn write_usual_header(&mut self, message: &impl Message) -> Option<(u64, usize)> {
        if self.inline.len() < self.end + PREAMBLE_BYTES + HEADER_ROOM {
            self.make_room();
        }
        let room = self.inline[self.end + PREAMBLE_BYTES..].first_chunk_mut()?;
        let mut fields = Writer { room, len: 0 };
        Some((message.encode_usual_header(&mut fields)?, fields.len.into()))
    }

    /// Puts the preamble before a header that has been written, and counts both in.
    #[inline(always)]
    fn seal(
        &mut self,
        (message_type, header_len): (u64, usize),
        body_len: usize,
        Stamp { sent_ns, least_delay_ns }: Stamp,
    ) -> Result<(), FrameError> {
        let [header, body] = [header_len as u64, body_len as u64];
        check_lengths(header, body)?;
        let words = [header, body, message_type, 0, sent_ns, least_delay_ns as u64];
        let preamble = self.inline[self.end..][..PREAMBLE_BYTES].as_chunks_mut().0;
        preamble.iter_mut().zip(words).for_each(|(place, word)| *place = word.to_le_bytes());
        self.end += PREAMBLE_BYTES + header_len;
        Ok(())
    }

    #[cold]
    fn make_room(&mut self) {
        self.inline.resize(self.end + PREAMBLE_BYTES + HEADER_ROOM, 0);
    }

    /// Returns its type and its length.
    #[cold]
    fn write_any_header(&mut self, message: &impl Message) -> (u64, usize) {
        let start = self.end + PREAMBLE_BYTES;
        self.inline.truncate(start);
        (message.encode_header(&mut self.inline), self.inline.len() - start)
    }

    /// Appends bytes as they are, such as a damaged frame for testing a peer.
    #[inline]
    pub fn push_raw(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARE_BODIES_FROM_BYTES {
            self.inline.truncate(self.end);
            self.inline.extend_from_slice(bytes);
            self.end = self.inline.len();
        } else {
            self.body_bytes += bytes.len();
            self.bodies.push_back((self.end, bytes.clone()));
        }
    }

    /// The waiting bytes that the queue itself holds, which leaves out shared bodies.
    #[inline]
    pub fn owned_bytes(&self) -> usize {
        self.end - self.sent
    }

    /// Frees what has been sent once it is most of the buffer, so each byte moves once on average.
    fn compact(&mut self) {
        if self.sent > self.end / 2 {
            self.inline.copy_within(self.sent..self.end, 0);
            self.end -= self.sent;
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
            None => &self.inline[self.sent..self.end],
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
            .chain([&self.inline[last..self.end]])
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
