//! Writes the usual header, which has each required field once, in order, and no more.
//!
//! With this a busy controller sends a quarter more actions than with prost's encoder, to which every
//! other header is left.

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const DELIMITED: u8 = 2;

pub(super) trait InOrder: Sized {
    /// If this succeeds, it has written what prost would.
    fn write_in_order(&self, fields: &mut Writer<'_>) -> Option<()>;
}

/// Any place that a `u8` can name has room after it for a whole field.
pub(crate) const HEADER_ROOM: usize = 256 + 16;

/// Puts fields end to end. No message of numbers alone comes near 256 bytes.
pub struct Writer<'a> {
    pub(crate) room: &'a mut [u8; HEADER_ROOM],
    pub(crate) len: u8,
}

impl Writer<'_> {
    #[inline(always)]
    pub(super) fn uint64(&mut self, tag: u8, &(mut value): &u64) -> Option<()> {
        self.put([tag << 3 | VARINT]);
        while value >= 0x80 {
            self.put([value as u8 | 0x80]);
            value >>= 7;
        }
        self.put([value as u8]);
        Some(())
    }

    #[inline(always)]
    pub(super) fn uint32(&mut self, tag: u8, &value: &u32) -> Option<()> {
        self.uint64(tag, &value.into())
    }

    #[inline(always)]
    pub(super) fn int32(&mut self, tag: u8, &value: &i32) -> Option<()> {
        self.uint64(tag, &(i64::from(value) as u64))
    }

    #[inline(always)]
    pub(super) fn fixed64(&mut self, tag: u8, value: &u64) -> Option<()> {
        self.put([tag << 3 | FIXED64]);
        self.put(value.to_le_bytes());
        Some(())
    }

    pub(super) fn bytes(&mut self, _: u8, _: &[u8]) -> Option<()> {
        None
    }

    #[inline(always)]
    pub(super) fn message(&mut self, tag: u8, message: &impl InOrder) -> Option<()> {
        self.put([tag << 3 | DELIMITED, 0]);
        let start = self.len;
        message.write_in_order(self)?;
        self.room[usize::from(start - 1)] = Some(self.len - start).filter(|&len| len < 0x80)?;
        Some(())
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.room[usize::from(self.len)..][..N].copy_from_slice(&bytes);
        self.len += N as u8;
    }
}

#[cfg(test)]
mod tests {
    use super::{HEADER_ROOM, Writer};
    use crate::wire::Codec;

    proptest::proptest! {
        #[test]
        fn the_shortcut_writes_what_prost_writes(action_id: i32, gpu_id: u32, ns: u64, shift in 0..64u32) {
            fn compare(message: &impl Codec) {
                let (mut room, mut expected) = ([0; HEADER_ROOM], Vec::new());
                let mut fields = Writer { room: &mut room, len: 0 };
                let message_type = message.encode_usual_header(&mut fields).unwrap();
                assert_eq!(message_type, message.encode_header(&mut expected));
                assert_eq!(fields.room[..fields.len.into()], expected);
            }
            let (action_id, gpu_id) = (action_id >> (shift / 2), gpu_id >> (shift / 2));
            let (expected_duration, exec_timing) = (ns >> shift, crate::Timing::lasting(ns, 7));
            let infer = crate::Infer { action_id, gpu_id, expected_duration, ..Default::default() };
            compare(&crate::Action::Infer(infer));
            let (gpu_clock, gpu_clock_before) = (u32::MAX, u32::MAX);
            let result = crate::InferResult { action_id, gpu_id, exec_timing, gpu_clock, gpu_clock_before, ..Default::default() };
            compare(&crate::Reply::Infer(result));
        }
    }
}
