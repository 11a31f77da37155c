//! A scripted worker with the habits of Clockwork's own, and outputs that no simulator gives.

use std::{
    io::Read,
    net::{SocketAddr, TcpListener},
};

use bytes::{Buf, BytesMut};
use clockwork_proto::*;
use stress_controller::{
    Controller,
    findings::{Kind, Verify},
    report::{Summary, Verdict},
};

use crate::support::*;

const PAGE: u64 = 16 << 20;

/// Two GPUs that already have the model `m`. `output` is given the GPU and the input's first float.
fn answer(action: Action, output: fn(u32, f32) -> f32) -> Vec<Reply> {
    let action_id = action.id();
    let weights = |duration| WeightsResult {
        action_id,
        timing: Timing { begin: 9, end: 3, duration },
        ..Default::default()
    };
    match action {
        Action::GetWorkerState(_) => {
            let gpu = |id| GpuInfo { id, weights_cache_total_pages: 15, ..Default::default() };
            let model = ModelInfo {
                source: "m".into(),
                input_size: 4,
                output_size: 4,
                supported_batch_sizes: vec![1],
                batch_size_exec_times_nanos: vec![0],
                weights_size: 5 * PAGE,
                num_weights_pages: PAGE as u32,
                ..Default::default()
            };
            let worker_memory_info = MemoryInfo {
                page_size: PAGE,
                gpus: vec![gpu(0), gpu(1)],
                models: vec![model],
                ..Default::default()
            };
            let leftover = Reply::Infer(InferResult {
                action_id: action_id ^ (1 << 30),
                ..Default::default()
            });
            vec![
                leftover.clone(),
                Reply::GetWorkerState(WorkerStateResult {
                    action_id,
                    worker_memory_info,
                    ..Default::default()
                }),
                leftover,
            ]
        }
        Action::LoadWeights(_) => vec![Reply::LoadWeights(weights(1))],
        Action::EvictWeights(_) => vec![Reply::EvictWeights(weights(u64::MAX - 5))],
        Action::Infer(Infer { gpu_id, input, .. }) => {
            let output = input
                .first_chunk()
                .map(|&first| output(gpu_id, f32::from_le_bytes(first)).to_le_bytes().to_vec());
            let exec_timing = Timing::lasting(1, 1);
            vec![Reply::Infer(InferResult {
                action_id,
                gpu_id,
                exec_timing,
                output: output.unwrap_or_default().into(),
                ..Default::default()
            })]
        }
        other => panic!("the model should have been reused: {other:?}"),
    }
}

fn serve(output: fn(u32, f32) -> f32) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut stream, mut received, mut chunk) =
            (listener.accept().unwrap().0, BytesMut::new(), [0; 4096]);
        while let Ok(count @ 1..) = stream.read(&mut chunk) {
            received.extend_from_slice(&chunk[..count]);
            let mut queue = FrameQueue::new();
            while let Some(frame) = Frame::decode(&mut received).unwrap() {
                answer(frame.message, output)
                    .iter()
                    .for_each(|reply| queue.push(reply, ClockSync::new().stamp(1)).unwrap());
            }
            std::io::copy(&mut queue.reader(), &mut stream).unwrap();
        }
    });
    address
}

/// One load, 24 Infers and one evict on each GPU.
async fn run(tolerance: Option<f64>, output: fn(u32, f32) -> f32) -> Summary {
    let mut verify = Verify::default();
    verify.tolerance = tolerance;
    let builder = Controller::builder()
        .worker(serve(output).into())
        .model("m", 1)
        .timeout(60 * SECOND)
        .verify(verify);
    let handle = builder.build().unwrap().connect().await.unwrap();
    let model = handle.models()[0];
    for gpu in handle.gpus() {
        assert_eq!(
            (handle.profile(gpu, model).pages(), handle.profile(gpu, model).exec_time(1)),
            (Some(5), None)
        );
        let infers = std::iter::repeat_n(stress_controller::Action::infer(model), 24);
        for action in [stress_controller::Action::load(model)]
            .into_iter()
            .chain(infers)
            .chain([stress_controller::Action::evict(model)])
        {
            assert!(handle.submit(gpu, action).unwrap().await.is_ok());
        }
    }
    handle.finish().await
}

fn corrupt(summary: &Summary) -> Vec<Option<u32>> {
    found(summary)
        .into_iter()
        .filter(|&(kind, _)| kind == Kind::CorruptOutput)
        .map(|(_, gpu)| gpu)
        .collect()
}

#[tokio::test]
async fn unknown_and_impossible_figures_are_left_out_and_leftovers_are_only_late() {
    let summary = run(None, |_, input| input).await;
    assert!(summary.verdict == Verdict::Pass && summary.actions.late >= 2, "{summary}");
    assert_eq!(
        (summary.evict.count, summary.evict.exec_ns, summary.infer.profiled_ns),
        (2, None, None)
    );
    assert_eq!(summary.breakdown.infer.unwrap().network_ns, None);
}

#[tokio::test]
async fn a_tolerance_lets_unlike_cards_pass_but_never_nan() {
    let unlike = |gpu, input| input * (1.0 + 1e-5 * gpu as f32);
    let exact = run(None, unlike).await;
    assert_eq!(corrupt(&exact), [Some(0), Some(1)]);
    assert!(exact.findings[0].message.contains("no majority"));
    assert_eq!(corrupt(&run(Some(1e-4), unlike).await), []);
    assert_eq!(corrupt(&run(Some(1e-6), unlike).await), [Some(0), Some(1)]);
    assert_eq!(corrupt(&run(Some(0.5), |_, _| f32::NAN).await), [Some(0), Some(1)]);
}

#[tokio::test]
async fn an_output_that_ignores_the_input_is_wrong_even_when_all_agree() {
    assert_eq!(corrupt(&run(None, |_, _| 1.0).await), [Some(0), Some(1)]);
}
