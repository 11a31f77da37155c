//! Whatever a controller sends, and when, each action gets exactly one result of its own type.

#![no_main]

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use bytes::{BufMut, BytesMut};
use clockwork_proto::*;
use worker_sim::{Simulator, VirtualWorker};

const START_NS: u64 = 1 << 60;
const PATHS: [&str; 5] =
    ["zero", "a/cifar_wideresnet16_10/model", "resnet152_v2", "sleep_500y", ""];

/// Mostly small or near the present, so that actions meet each other.
#[derive(Arbitrary, Debug, Clone, Copy)]
enum Number {
    Small(u8),
    Soon(u32),
    Any(u64),
}

impl Number {
    fn get(self) -> u64 {
        match self {
            Self::Small(value) => u64::from(value % 4),
            Self::Soon(ns) => START_NS + u64::from(ns),
            Self::Any(value) => value,
        }
    }
}

#[derive(Arbitrary, Debug)]
struct Step {
    kind: u8,
    fields: [Number; 5],
    input_sizes: Vec<u8>,
    input: Vec<u8>,
    stamp: Option<(u64, i64)>,
    pause_ns: u32,
}

fn action(step: Step, action_id: i32) -> Action {
    let [model, gpu, earliest, latest, count] = step.fields.map(Number::get);
    let (model_id, gpu_id) = (model as i32, gpu as u32);
    match step.kind % 6 {
        0 => Action::LoadModelFromDisk(LoadModelFromDisk {
            action_id,
            model_id,
            model_path: PATHS[gpu as usize % PATHS.len()].into(),
            earliest,
            latest,
            no_of_copies: (count as i32).min(300),
            max_batch_size: 32,
            max_exec_duration: latest,
        }),
        1 => Action::LoadWeights(LoadWeights {
            action_id,
            model_id,
            gpu_id,
            earliest,
            latest,
            expected_duration: count,
        }),
        2 => Action::Infer(Infer {
            action_id,
            model_id,
            gpu_id,
            earliest,
            latest,
            expected_duration: 0,
            batch_size: count as u32,
            input_sizes: step.input_sizes.into_iter().map(u32::from).collect(),
            input: step.input.into(),
        }),
        3 => Action::EvictWeights(EvictWeights { action_id, model_id, gpu_id, earliest, latest }),
        4 => Action::ClearCache(ClearCache { action_id }),
        _ => Action::GetWorkerState(GetWorkerState { action_id }),
    }
}

fn exchange(
    worker: &mut VirtualWorker,
    mut stream: BytesMut,
    now_ns: u64,
    owed: &mut BTreeMap<i32, ActionKind>,
) {
    let results = worker.turn(&mut stream, now_ns).expect("sound frames keep it connected");
    stream.put(results);
    while let Some(Frame { message, .. }) = Frame::<Reply>::decode_at_end(&mut stream).unwrap() {
        assert!(message.answers(owed.remove(&message.id()).expect("one result for each action")));
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let simulator = Simulator::builder().gpus(2).cache_pages(20).build().unwrap();
    let (mut worker, mut now_ns, mut owed) =
        (VirtualWorker::fleet(&simulator).next().unwrap(), START_NS, BTreeMap::new());
    worker.connect(now_ns);
    for (step, id) in steps.into_iter().zip(0..) {
        now_ns += u64::from(step.pause_ns >> 8);
        let (sent_ns, least_delay_ns) = step.stamp.unwrap_or((now_ns, 0));
        let (action, mut queue, mut stream) =
            (action(step, id), FrameQueue::new(), BytesMut::new());
        owed.insert(id, action.kind());
        queue.push(&action, Stamp { sent_ns, least_delay_ns }).unwrap();
        stream.put(queue);
        exchange(&mut worker, stream, now_ns, &mut owed);
    }
    while let Some(deadline_ns) = worker.next_deadline_ns() {
        now_ns = now_ns.max(deadline_ns);
        exchange(&mut worker, BytesMut::new(), now_ns, &mut owed);
    }
    assert!(owed.is_empty());
});
