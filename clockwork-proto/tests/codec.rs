//! The codec against vectors worked out by hand from `docs/protocol.md`, and against itself.

use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use clockwork_proto::*;
use proptest::prelude::*;

const STAMP: Stamp = Stamp { sent_ns: 0x0102, least_delay_ns: -2 };

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

fn frame(message_type: u64, header: &[u8], body: &[u8]) -> BytesMut {
    let words = [header.len() as u64, body.len() as u64, message_type, 0, 0x0102, u64::MAX - 1];
    [words.map(u64::to_le_bytes).as_flattened(), header, body].concat()[..].into()
}

fn encoded(message: &impl Message) -> BytesMut {
    let (mut queue, mut bytes) = (FrameQueue::new(), BytesMut::new());
    queue.push(message, STAMP).unwrap();
    bytes.put(queue);
    bytes
}

#[track_caller]
fn check<M: Message + PartialEq + std::fmt::Debug>(
    message: M,
    message_type: u64,
    header: &str,
    body: &[u8],
) {
    let mut expected = frame(message_type, &hex(header), body);
    assert_eq!(encoded(&message), expected);
    assert_eq!(Frame::decode(&mut expected), Ok(Some(Frame { stamp: STAMP, message })));
    assert!(expected.is_empty());
}

#[test]
fn every_action_matches_its_vector() {
    let (action_id, model_id, gpu_id, earliest, latest) = (300, 2, 0, 4, u64::MAX);
    let times = "21 0400000000000000 29 ffffffffffffffff";
    let model_path = "m/x".into();
    let register = LoadModelFromDisk {
        action_id,
        model_id,
        model_path,
        earliest,
        latest,
        no_of_copies: 6,
        max_batch_size: 7,
        max_exec_duration: 8,
    };
    check(
        Action::LoadModelFromDisk(register),
        1,
        &format!("08ac02 1002 1a036d2f78 {times} 3006 3807 4008"),
        b"",
    );
    let load = LoadWeights { action_id, model_id, gpu_id, earliest, latest, expected_duration: 0 };
    check(Action::LoadWeights(load), 2, &format!("08ac02 1002 1800 {times} 3000"), b"");
    let (input_sizes, input) = (vec![1, 2], Bytes::from_static(b"abc"));
    let infer = Infer {
        action_id,
        model_id,
        gpu_id,
        earliest,
        latest,
        expected_duration: 6,
        batch_size: 2,
        input_sizes,
        input,
    };
    check(
        Action::Infer(infer),
        3,
        &format!("08ac02 1002 1800 {times} 3006 3802 4001 4002"),
        b"abc",
    );
    check(
        Action::EvictWeights(EvictWeights { action_id, model_id, gpu_id, earliest, latest }),
        4,
        &format!("08ac02 1002 1800 {times}"),
        b"",
    );
    check(Action::ClearCache(ClearCache { action_id: -1 }), 5, "08 ffffffffffffffffff01", b"");
    check(Action::GetWorkerState(GetWorkerState { action_id: 0 }), 6, "0800", b"");
}

#[test]
fn every_result_matches_its_vector() {
    let (action_id, action_received, result_sent, timing) =
        (1, 5, 6, Timing { begin: 1, end: 2, duration: 3 });
    let (times, five, six) = (
        "1b 090100000000000000 110200000000000000 190300000000000000",
        "0500000000000000",
        "0600000000000000",
    );
    let error = ErrorResult {
        action_id,
        action_type: 2,
        status: Status(82),
        message: "no".into(),
        action_received,
        result_sent,
    };
    check(Reply::Error(error), 100, &format!("0801 1002 1852 22026e6f 29{five} 31{six}"), b"");
    let registered = LoadModelResult {
        action_id,
        timing,
        input_size: 3,
        output_size: 4,
        supported_batch_sizes: vec![1, 2],
        weights_size_in_cache: 6,
        num_weights_pages: 7,
        weights_load_time_nanos: 8,
        batch_size_exec_times_nanos: vec![9, 10],
        copies_created: 11,
        action_received,
        result_sent,
    };
    let header = format!(
        "0801 12{times} 1803 2004 2801 2802 3006 3807 4008 4809 480a 500b 59{five} 61{six}"
    );
    check(Reply::LoadModelFromDisk(registered), 101, &header, b"");
    let (weights, header) = (
        WeightsResult { action_id, timing, action_received, result_sent },
        format!("0801 12{times} 19{five} 21{six}"),
    );
    check(Reply::LoadWeights(weights.clone()), 102, &header, b"");
    check(Reply::EvictWeights(weights), 104, &header, b"");
    let inferred = InferResult {
        action_id,
        copy_input_timing: timing,
        exec_timing: timing,
        copy_output_timing: timing,
        gpu_id: 1,
        gpu_clock_before: 2,
        gpu_clock: 1380,
        action_received,
        result_sent,
        output: Bytes::from_static(b"out"),
    };
    check(
        Reply::Infer(inferred),
        103,
        &format!("0801 12{times} 1a{times} 22{times} 2801 3002 38e40a 41{five} 49{six}"),
        b"out",
    );
    check(
        Reply::ClearCache(ClearCacheResult { action_id, action_received, result_sent }),
        105,
        "0801 1005 1806",
        b"",
    );

    let facts = vec![Fact { key: "k".into(), value: "v".into() }];
    let gpu = GpuInfo {
        id: 1,
        weights_cache_size: 2,
        weights_cache_total_pages: 3,
        models: vec![4],
        io_pool_size: 5,
        workspace_pool_size: 6,
        facts,
    };
    let model = ModelInfo {
        id: 1,
        source: "s".into(),
        supported_batch_sizes: vec![5],
        batch_size_exec_times_nanos: vec![9],
        ..Default::default()
    };
    let worker_memory_info = MemoryInfo {
        page_size: 1,
        host_weights_cache_size: 2,
        host_io_pool_size: 3,
        gpus: vec![gpu],
        models: vec![model],
    };
    let header = "0801 1231 0801 1002 1803 2214 0801 1002 1803 2004 2805 3006 7a06 0a016b 120176 \
                  2a13 0801 120173 1800 2000 2805 3000 3800 4000 4809 1805 2006";
    check(
        Reply::GetWorkerState(WorkerStateResult {
            action_id,
            worker_memory_info,
            action_received,
            result_sent,
        }),
        106,
        header,
        b"",
    );
}

#[test]
fn packed_lists_and_unknown_fields_are_accepted() {
    let header =
        hex("0801 1002 1800 210000000000000000 290000000000000000 3000 3802 42020708 f80101");
    let Action::Infer(infer) = Frame::decode(&mut frame(3, &header, b"")).unwrap().unwrap().message
    else {
        panic!("not an Infer")
    };
    assert_eq!(infer.input_sizes, [7, 8]);
}

#[test]
fn bad_frames_are_typed_errors() {
    let error = |mut bytes: BytesMut| Frame::<Action>::decode_at_end(&mut bytes).unwrap_err();
    let with_word = |index: usize, value: u64| {
        let mut bytes = frame(3, b"", b"");
        bytes[8 * index..][..8].copy_from_slice(&value.to_le_bytes());
        bytes
    };
    assert_eq!(error(frame(7, b"", b"")), FrameError::UnknownType(7));
    assert_eq!(error(frame(102, b"", b"")), FrameError::UnknownType(102));
    assert_eq!(error(frame(6, b"", b"")), FrameError::MissingField("GetWorkerState.action_id"));
    assert_eq!(error(frame(6, &hex("0801"), b"x")), FrameError::UnexpectedBody(6));
    assert!(matches!(error(frame(6, &hex("08"), b"")), FrameError::Malformed(_)));
    assert_eq!(error(with_word(0, (10 << 20) + 1)), FrameError::HeaderTooLarge((10 << 20) + 1));
    assert_eq!(error(with_word(1, u64::MAX)), FrameError::BodyTooLarge(u64::MAX));
    assert_eq!(error(with_word(1, 9)), FrameError::Truncated(48));
    let nested = Frame::<Reply>::decode(&mut frame(102, &hex("0801 1200"), b""));
    assert_eq!(nested, Err(FrameError::MissingField("Timing.begin")));

    let mut promised = with_word(1, MAX_BODY_BYTES as u64);
    assert_eq!((Frame::<Action>::decode(&mut promised), promised.capacity()), (Ok(None), 48));
}

#[test]
fn a_large_body_is_shared_and_an_oversized_frame_leaves_the_queue_whole() {
    let (mut queue, input) = (FrameQueue::new(), Bytes::from(vec![7; 602_112]));
    queue
        .push(&Action::Infer(Infer { input: input.clone(), ..Default::default() }), STAMP)
        .unwrap();
    let before = queue.remaining();
    let huge = LoadModelFromDisk { model_path: "x".repeat(MAX_HEADER_BYTES), ..Default::default() };
    assert!(matches!(
        queue.push(&Action::LoadModelFromDisk(huge), STAMP),
        Err(FrameError::HeaderTooLarge(_))
    ));
    let mut chunks = [IoSlice::new(&[]); 4];
    assert_eq!(
        (queue.chunks_vectored(&mut chunks), chunks[1].as_ptr(), queue.remaining()),
        (2, input.as_ptr(), before)
    );
}

fn any_action() -> impl Strategy<Value = Action> {
    let lists = (
        prop::collection::vec(any::<u32>(), 0..3),
        prop_oneof![Just(0usize), 0..3000usize],
        "\\PC{0,9}",
    );
    (0..4, any::<(i32, i32, u32, u64, u64)>(), lists).prop_map(
        |(kind, fields, (input_sizes, len, model_path))| {
            let (action_id, model_id, gpu_id, earliest, latest) = fields;
            match kind {
                0 => Action::LoadModelFromDisk(LoadModelFromDisk {
                    action_id,
                    model_id,
                    model_path,
                    earliest,
                    latest,
                    ..Default::default()
                }),
                1 => Action::LoadWeights(LoadWeights {
                    action_id,
                    model_id,
                    gpu_id,
                    earliest,
                    latest,
                    expected_duration: latest,
                }),
                _ => {
                    let input = (0..len).map(|at| at as u8 ^ gpu_id as u8).collect();
                    Action::Infer(Infer {
                        action_id,
                        model_id,
                        gpu_id,
                        earliest,
                        latest,
                        input_sizes,
                        input,
                        ..Default::default()
                    })
                }
            }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_stream_survives_any_partial_writes(steps in prop::collection::vec((any_action(), 0..2500usize), 1..20)) {
        let (mut queue, mut stream, mut decoded) = (FrameQueue::new(), BytesMut::new(), Vec::new());
        for (action, written) in &steps {
            queue.push(action, STAMP).unwrap();
            let mut chunks = [IoSlice::new(&[]); 3];
            let count = queue.chunks_vectored(&mut chunks);
            let bytes: Vec<u8> = chunks[..count].iter().flat_map(|chunk| chunk.iter().copied()).take(*written).collect();
            queue.advance(bytes.len());
            stream.extend(bytes);
            decoded.extend(Frame::<Action>::decode(&mut stream).unwrap().map(|frame| frame.message));
        }
        stream.put(queue);
        while let Some(frame) = Frame::decode_at_end(&mut stream).unwrap() {
            decoded.push(frame.message);
        }
        prop_assert_eq!(decoded, steps.into_iter().map(|(action, _)| action).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_frame_is_an_error_or_a_message_that_encodes_again(action in any_action(), at: prop::sample::Index, byte: u8) {
        let mut bytes = encoded(&action);
        let at = at.index(bytes.len().min(100));
        bytes[at] = byte;
        if let Ok(Some(Frame { message, .. })) = Frame::<Action>::decode(&mut bytes) {
            prop_assert_eq!(Frame::<Action>::decode(&mut encoded(&message)).unwrap().unwrap().message, message);
        }
    }
}
