//! A shortcut for the usual header, which has each required field once, in order, and no more.
//!
//! prost's loop over any fields in any order is a fifth of a busy program's time. This reads and
//! writes only what it expects, and leaves every other header, and so every error, to prost.

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const DELIMITED: u8 = 2;

pub(super) trait InOrder: Sized {
    /// If this gives a message, prost gives the same one.
    fn read_in_order(header: &[u8]) -> Option<Self>;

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

/// Takes the fields off the front of a header. Each method is named for prost's encoding.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn uint64(&mut self, tag: u8) -> Option<u64> {
        self.key(tag, VARINT)?;
        self.varint()
    }

    #[inline]
    pub fn uint32(&mut self, tag: u8) -> Option<u32> {
        self.uint64(tag)?.try_into().ok()
    }

    #[inline]
    pub fn int32(&mut self, tag: u8) -> Option<i32> {
        self.uint64(tag)?.try_into().ok()
    }

    #[inline]
    pub fn fixed64(&mut self, tag: u8) -> Option<u64> {
        self.key(tag, FIXED64)?;
        let (value, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*value))
    }

    pub fn bytes(&mut self, tag: u8) -> Option<Vec<u8>> {
        self.delimited(tag).map(Vec::from)
    }

    #[inline]
    pub fn message<M: InOrder>(&mut self, tag: u8) -> Option<M> {
        M::read_in_order(self.delimited(tag)?)
    }

    #[inline]
    fn delimited(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.key(tag, DELIMITED)?;
        let length = usize::try_from(self.varint()?).ok()?;
        self.0.split_off(..length)
    }

    #[inline]
    fn key(&mut self, tag: u8, wire_type: u8) -> Option<()> {
        // Higher tags take two bytes.
        (tag < 16 && *self.0.split_off_first()? == tag << 3 | wire_type).then_some(())
    }

    /// Only up to nine bytes, which cannot overflow.
    #[inline]
    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for index in 0..9 {
            let byte = *self.0.split_off_first()?;
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::{HEADER_ROOM, InOrder, Writer};
    use crate::wire::{self, Codec, Convert};

    /// The header takes the shortcut, and no damage to it makes the two readers differ.
    fn agrees_with_prost<M: InOrder + Message + Default>(message: M) {
        let header = message.encode_to_vec();
        assert_eq!(M::read_in_order(&header).unwrap().encode_to_vec(), header);
        let compare = |header: &[u8]| {
            if let Some(read) = M::read_in_order(header) {
                assert_eq!(read.encode_to_vec(), M::decode(header).unwrap().encode_to_vec());
            }
        };
        for at in 0..=header.len() {
            let (before, after) = header.split_at(at);
            compare(before);
            compare(&[&header, after].concat());
            for byte in 0..=u8::MAX {
                compare(&[before, &[byte], after].concat());
                compare(&[before, &[byte], after.get(1..).unwrap_or_default()].concat());
            }
        }
    }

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

    #[test]
    fn the_shortcut_reads_what_prost_reads() {
        let infer = crate::Infer {
            action_id: i32::MAX,
            gpu_id: u32::MAX,
            latest: u64::MAX,
            expected_duration: u64::MAX >> 1,
            batch_size: 128,
            ..Default::default()
        };
        agrees_with_prost::<wire::Infer>(infer.to_wire());
        let exec_timing = crate::Timing::lasting(1 << 60, 2_730_000);
        let result = crate::InferResult { exec_timing, gpu_clock: 1380, ..Default::default() };
        agrees_with_prost::<wire::InferResult>(result.to_wire());
        let error = crate::ErrorResult { message: "cache full".into(), ..Default::default() };
        agrees_with_prost::<wire::ErrorResult>(error.to_wire());
    }
}
