//! Cuts a byte stream into frames: six little-endian words, a protobuf header, a body.

use bytes::{Buf, Bytes, BytesMut};

use crate::{Action, FrameError, Reply, Stamp, wire::Codec};

/// The size of the six words that begin a frame.
pub const PREAMBLE_BYTES: usize = 48;
/// The longest header: 10 MiB, as in Clockwork.
pub const MAX_HEADER_BYTES: usize = 10 << 20;
/// The longest body: 256 MiB, or 445 ImageNet inputs.
pub const MAX_BODY_BYTES: usize = 256 << 20;

/// What travels in one direction: [`Action`] or [`Reply`]. No other type can implement it.
pub trait Message: Codec {}

impl Message for Action {}
impl Message for Reply {}

/// A decoded frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame<M> {
    /// The clock words, for [`ClockSync::observe`](crate::ClockSync::observe).
    pub stamp: Stamp,
    /// The header and body.
    pub message: M,
}

impl<M: Message> Frame<M> {
    /// Takes one frame off the front of `buffer`, or returns `None` until all of it is there.
    ///
    /// A bad preamble is refused as soon as it is whole. Nothing is reserved for bytes that have
    /// not arrived, and the body is not copied.
    #[inline]
    pub fn decode(buffer: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        let Some(preamble) = buffer.first_chunk::<PREAMBLE_BYTES>() else {
            return Ok(None);
        };
        let (words, _) = preamble.as_chunks::<8>();
        let word = |index: usize| u64::from_le_bytes(words[index]);
        let (header_len, body_len, message_type) = (word(0), word(1), word(2));
        let stamp = Stamp { sent_ns: word(4), least_delay_ns: word(5) as i64 };

        if !M::TYPES.contains(&message_type) {
            return Err(FrameError::UnknownType(message_type));
        }
        if body_len != 0 && message_type != M::TYPE_WITH_BODY {
            return Err(FrameError::UnexpectedBody(message_type));
        }
        check_lengths(header_len, body_len)?;

        let body_start = PREAMBLE_BYTES + header_len as usize;
        if buffer.len() < body_start + body_len as usize {
            return Ok(None);
        }
        let mut message = M::decode_header(message_type, &buffer[PREAMBLE_BYTES..body_start])?;
        buffer.advance(body_start);
        if body_len != 0 {
            let body: Bytes = buffer.split_to(body_len as usize).freeze();
            message.set_body(body);
        }
        Ok(Some(Self { stamp, message }))
    }

    /// Like [`decode`](Self::decode), once the stream has ended: part of a frame is an error.
    pub fn decode_at_end(buffer: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        match Self::decode(buffer)? {
            None if !buffer.is_empty() => Err(FrameError::Truncated(buffer.len())),
            frame => Ok(frame),
        }
    }
}

#[inline]
pub(crate) fn check_lengths(header_len: u64, body_len: u64) -> Result<(), FrameError> {
    if header_len > MAX_HEADER_BYTES as u64 {
        Err(FrameError::HeaderTooLarge(header_len))
    } else if body_len > MAX_BODY_BYTES as u64 {
        Err(FrameError::BodyTooLarge(body_len))
    } else {
        Ok(())
    }
}
