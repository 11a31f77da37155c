//! Any bytes are an error, or frames that encode and decode again to the same messages.

#![no_main]

use bytes::{BufMut, BytesMut};
use clockwork_proto::{Action, Frame, FrameQueue, Message, Reply};

fn check<M: Message + PartialEq + std::fmt::Debug>(mut stream: BytesMut) {
    while let Ok(Some(frame)) = Frame::<M>::decode_at_end(&mut stream) {
        let (mut queue, mut again) = (FrameQueue::new(), BytesMut::new());
        queue.push(&frame.message, frame.stamp).unwrap();
        again.put(queue);
        assert_eq!(Frame::decode_at_end(&mut again), Ok(Some(frame)));
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&message_type, header)) = data.split_first() else { return };
    // Once as they are, and once behind a sound preamble, which gets them to the header's decoder.
    let words = [header.len() as u64, 0, message_type.into(), 0, 0, 0].map(u64::to_le_bytes);
    for stream in [data, &[words.as_flattened(), header].concat()] {
        check::<Action>(stream.into());
        check::<Reply>(stream.into());
    }
});
