//! What a frame costs to encode and to decode, beside copying its bytes.

use std::{hint::black_box, time::Instant};

use benches::{bare::frame, median};
use bytes::{Buf, BytesMut};
use clockwork_proto::*;

const FRAMES: usize = 1000;

fn nanoseconds_each(mut batch: impl FnMut()) -> f64 {
    let run = || {
        let began = Instant::now();
        (0..200).for_each(|_| batch());
        began.elapsed().as_nanos() as f64 / (200 * FRAMES) as f64
    };
    median(9, run, |&ns| ns)
}

fn measure<M: Message>(name: &str, message: &M) {
    let (bytes, stamp) = (frame(message), ClockSync::new().stamp(1));
    let (stream, mut queue, mut buffer) =
        (bytes.repeat(FRAMES), FrameQueue::new(), BytesMut::new());
    let copy = nanoseconds_each(|| {
        (0..FRAMES).for_each(|_| buffer.extend_from_slice(black_box(&bytes)));
        black_box(&mut buffer).clear();
    });
    let encode = nanoseconds_each(|| {
        (0..FRAMES).for_each(|_| queue.push(black_box(message), stamp).unwrap());
        queue.advance(stream.len());
    });
    let decode = nanoseconds_each(|| {
        buffer.extend_from_slice(&stream);
        while black_box(Frame::<M>::decode(&mut buffer)).unwrap().is_some() {}
    });
    println!(
        "{name:12} copy {copy:4.1} ns; encode {encode:4.0} ns ({:3.0}x); decode {decode:4.0} ns ({:3.0}x)",
        encode / copy,
        decode / copy
    );
}

fn main() {
    let (action_id, now) = (1 << 30, 1 << 60);
    let infer = Infer {
        action_id,
        model_id: 7,
        latest: now,
        expected_duration: 2_730_000,
        batch_size: 1,
        ..Default::default()
    };
    measure("Infer", &Action::Infer(infer));
    let result = InferResult {
        action_id,
        exec_timing: Timing::lasting(now, 2_730_000),
        gpu_clock: 1380,
        ..Default::default()
    };
    measure("Infer result", &Reply::Infer(result));
}
