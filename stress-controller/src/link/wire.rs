//! One Clockwork connection's frames and clock, with no I/O.

use bytes::{Buf, BytesMut};
use clockwork_proto::{Action, ClockSync, Frame, FrameQueue, Reply};

use crate::engine::LinkFailure;

/// A worker that reads nothing but keeps talking never times out as a whole, so this ends it.
/// The first is twice what the most outstanding actions take.
const MAX_UNSENT_HEADER_BYTES: usize = 200 << 20;
const MAX_UNSENT_BYTES: usize = 1 << 40;

#[derive(Default)]
pub(crate) struct Wire {
    clock: ClockSync,
    pub unsent: FrameQueue,
}

impl Wire {
    #[inline]
    pub fn send(&mut self, action: &Action, now_ns: u64) -> Result<(), LinkFailure> {
        if self.unsent.owned_bytes() > MAX_UNSENT_HEADER_BYTES
            || self.unsent.remaining() > MAX_UNSENT_BYTES
        {
            return Err(LinkFailure::Closed("it stopped reading".into()));
        }
        self.unsent
            .push(action, self.clock.stamp(now_ns))
            .map_err(|error| LinkFailure::Closed(format!("an action cannot be sent: {error}")))
    }

    /// The next whole result in `received`.
    #[inline]
    pub fn receive(
        &mut self,
        received: &mut BytesMut,
        now_ns: u64,
    ) -> Result<Option<Reply>, LinkFailure> {
        let frame = Frame::<Reply>::decode(received)
            .map_err(|error| LinkFailure::BadBytes(format!("it sent a bad frame: {error}")))?;
        Ok(frame.map(|Frame { stamp, message }| {
            self.clock.observe(stamp, now_ns);
            message
        }))
    }
}
