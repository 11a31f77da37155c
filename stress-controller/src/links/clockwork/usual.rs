//! Reads the usual result straight into a [`Success`]: a load's, an evict's or an Infer's, with its
//! fields in order and no body. Any other frame, and so every error, is left to `clockwork-proto`.

use clockwork_proto::{ActionKind, PREAMBLE_BYTES, Stamp};

use crate::types::{Observation, Success};

/// Three times as fixed-width fields, in a message of their own.
const TIMING_BYTES: usize = 2 + 3 * 9;
const FIXED64: u8 = 1;
const DELIMITED: u8 = 2;

/// The frame at the front, with its stamp and its length.
#[inline(always)]
pub(super) fn read(bytes: &[u8]) -> Option<(Success, Stamp, usize)> {
    let (preamble, rest) = bytes.split_first_chunk::<PREAMBLE_BYTES>()?;
    let word = |index: usize| u64::from_le_bytes(preamble.as_chunks().0[index]);
    let kind = match (word(2), word(1)) {
        (102, 0) => ActionKind::LoadWeights,
        (103, 0) => ActionKind::Infer,
        (104, 0) => ActionKind::EvictWeights,
        _ => return None,
    };
    let mut header = rest.get(..usize::try_from(word(0)).ok()?)?;
    let length = PREAMBLE_BYTES + header.len();
    let fields = &mut header;

    let id = i32::try_from(varint(fields, 1)?).ok()?;
    let mut seen = Observation::default();
    let (device_ns, next_tag) = if kind == ActionKind::Infer {
        let (input_ns, exec_ns) = (duration(fields, 2)?, duration(fields, 3)?);
        seen.copies_ns = Some((input_ns, duration(fields, 4)?));
        seen.gpu = Some(varint(fields, 5)?);
        varint(fields, 6)?;
        seen.clock_mhz = Some(varint(fields, 7)?).filter(|&mhz| mhz != 0);
        (exec_ns, 8)
    } else {
        (duration(fields, 2)?, 3)
    };
    let (received, sent) = header.split_first_chunk()?;
    let received_ns = fixed64(received, next_tag)?;
    let sent_ns = fixed64(sent.as_array()?, next_tag + 1)?;
    seen.device_ns = Some(device_ns).filter(|&ns| ns != 0);
    seen.in_worker_ns = sent_ns.checked_sub(received_ns).filter(|_| received_ns != 0);
    let stamp = Stamp { sent_ns: word(4), least_delay_ns: word(5) as i64 };
    Some((Success { id, kind, seen }, stamp, length))
}

/// Takes the frame at the front, unchecked, for the id that it is likely to have.
#[inline(always)]
pub(super) fn skim(bytes: &mut &[u8]) -> Option<i32> {
    let (preamble, mut rest) = bytes.split_first_chunk::<PREAMBLE_BYTES>()?;
    let word = |index: usize| u64::from_le_bytes(preamble.as_chunks().0[index]);
    *bytes = rest.get(word(0).wrapping_add(word(1)) as usize..)?;
    varint(&mut rest, 1).map(|id| id as i32)
}

/// There must be eight bytes to read, and in these headers there always are.
#[inline(always)]
fn varint(fields: &mut &[u8], tag: u8) -> Option<u32> {
    let bytes = u64::from_le_bytes(*fields.first_chunk()?);
    if bytes as u8 != tag << 3 {
        return None;
    }
    let mut value = 0;
    for byte in 0..5 {
        value |= (bytes >> (8 + byte)) & (0x7f << (7 * byte));
        if bytes & (0x80_00 << (8 * byte)) == 0 {
            *fields = &fields[byte + 2..];
            return value.try_into().ok();
        }
    }
    None
}

#[inline(always)]
fn fixed64([key, value @ ..]: &[u8; 9], tag: u8) -> Option<u64> {
    (*key == tag << 3 | FIXED64).then(|| u64::from_le_bytes(*value))
}

#[inline(always)]
fn duration(fields: &mut &[u8], tag: u8) -> Option<u64> {
    let ([key, length, times @ ..], rest) = fields.split_first_chunk::<TIMING_BYTES>()?;
    let ([begin, end, duration], _) = times.as_chunks() else { return None };
    *fields = rest;
    fixed64(begin, 1).and(fixed64(end, 2))?;
    fixed64(duration, 3).filter(|_| [*key, *length] == [tag << 3 | DELIMITED, times.len() as u8])
}

#[cfg(test)]
mod tests {
    use bytes::{Buf, BytesMut};
    use clockwork_proto::{Frame, FrameQueue, InferResult, Reply, Timing, WeightsResult};

    use super::*;
    use crate::{links::clockwork::replies::answer_from, types::Ending};

    /// Whether it reads the frame, having checked that the general decoder then says the same.
    fn is_read(bytes: &[u8]) -> bool {
        let Some((Success { id, kind, seen }, stamp, length)) = read(bytes) else { return false };
        let mut rest = BytesMut::from(bytes);
        let frame = Frame::<Reply>::decode(&mut rest).unwrap().unwrap();
        let answer = answer_from(frame.message, &mut 0);
        let Ending::Done(general) = answer.ending else { panic!("it is no success") };
        assert_eq!((id, Some(kind), stamp), (answer.id, answer.kind, frame.stamp));
        let output = general.output.filter(|output| !output.is_empty());
        assert_eq!((seen, length), (Observation { output, ..general }, bytes.len() - rest.len()));
        true
    }

    #[test]
    fn no_damage_makes_it_differ_from_the_general_decoder() {
        for (action_id, gpu_id, action_received) in
            [(0, 0, 0), (300, 1 << 20, 7), (i32::MAX, u32::MAX, 12)]
        {
            let (timing, result_sent) = (Timing::lasting(1 << 60, 2_730_000), 10);
            let weights = WeightsResult { action_id, timing, action_received, result_sent };
            let infer = InferResult {
                action_id,
                copy_input_timing: Timing::lasting(1, 2),
                exec_timing: timing,
                copy_output_timing: Timing::lasting(3, 4),
                gpu_id,
                gpu_clock: 1380,
                action_received,
                result_sent,
                ..Default::default()
            };
            for reply in [
                Reply::LoadWeights(weights.clone()),
                Reply::EvictWeights(weights),
                Reply::Infer(infer),
            ] {
                let mut queue = FrameQueue::new();
                queue.push(&reply, Stamp { sent_ns: 5, least_delay_ns: -6 }).unwrap();
                let frame = queue.chunk();
                assert!(is_read(frame));
                for at in 0..frame.len() {
                    let (before, after) = frame.split_at(at);
                    assert!(!is_read(before));
                    for byte in 0..=u8::MAX {
                        is_read(&[before, &[byte], after].concat());
                        is_read(&[before, &[byte], &after[1..], frame].concat());
                    }
                }
            }
        }
    }
}
