use std::future::poll_fn;

use clockwork_proto::{EvictWeights, LoadModelFromDisk, LoadWeights, Reply, Status};
use tokio::runtime::{Builder, Runtime};

use super::*;
use crate::Simulator;

const INPUT_BYTES: usize = 64 << 10;
const FIRST: ConnectionId = ConnectionId(1);
const SECOND: ConnectionId = ConnectionId(2);

fn runtime() -> Runtime {
    Builder::new_current_thread().max_blocking_threads(3).build().unwrap()
}

/// With model 0 resident by time 100.
fn worker(has_helpers: bool) -> Expanding {
    let mut worker = Expanding::new(Simulator::builder().build().unwrap().service(0), has_helpers);
    let register = LoadModelFromDisk { model_path: "payload_64k".into(), ..Default::default() };
    worker.opened(FIRST, 1);
    worker.receive(FIRST, Action::LoadModelFromDisk(register), 1);
    worker.receive(FIRST, Action::LoadWeights(LoadWeights::default()), 2);
    worker.advance(100);
    assert_eq!(std::iter::from_fn(|| worker.next_output()).count(), 2);
    worker
}

/// A block for each fill; that for 0 is a byte short.
fn infer(action_id: i32, fills: &[u8]) -> Infer {
    let compress =
        |&fill| lz4_flex::block::compress(&vec![fill; INPUT_BYTES - usize::from(fill == 0)]);
    let blocks: Vec<_> = fills.iter().map(compress).collect();
    Infer {
        action_id,
        batch_size: fills.len() as u32,
        input_sizes: blocks.iter().map(|block| block.len() as u32).collect(),
        input: blocks.concat().into(),
        ..Default::default()
    }
}

fn finish(runtime: &Runtime, worker: &mut Expanding) -> Vec<Reply> {
    runtime.block_on(poll_fn(|cx| {
        worker.poll_device(cx);
        if worker.waiting.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }));
    worker.advance(1_000_000);
    let replies = std::iter::from_fn(|| match worker.next_output()? {
        (_, Output::Reply(reply)) => Some(reply),
        (_, other) => panic!("{other:?}"),
    });
    replies.collect()
}

#[test]
fn helpers_change_no_result_and_neither_its_order_nor_its_times() {
    let results = |has_helpers| {
        let runtime = runtime();
        let (_entered, mut worker) = (runtime.enter(), worker(has_helpers));
        worker.receive(FIRST, Action::Infer(Infer { latest: 200, ..infer(1, &[1, 2, 3]) }), 200);
        assert_eq!(worker.waiting.len(), usize::from(has_helpers));
        worker.advance(205);
        worker.receive(FIRST, Action::Infer(infer(2, &[4, 0, 0])), 210);
        worker.opened(SECOND, 220);
        worker.receive(SECOND, Action::Infer(Infer { earliest: 900, ..infer(3, &[5]) }), 220);
        worker.closed(SECOND);
        worker.receive(FIRST, Action::Infer(Infer { latest: 229, ..infer(4, &[6]) }), 230);
        worker.receive(FIRST, Action::Infer(Infer { batch_size: 4, ..infer(5, &[3, 7]) }), 240);
        let evict = EvictWeights { action_id: 6, ..Default::default() };
        worker.receive(FIRST, Action::EvictWeights(evict), 250);
        worker.receive(FIRST, Action::Infer(infer(7, &[8])), 260);
        finish(&runtime, &mut worker)
    };
    // Each on a thread that remembers nothing.
    let [alone, helped] = [false, true]
        .map(|has_helpers| std::thread::spawn(move || results(has_helpers)).join().unwrap());
    assert!(alone == helped);
    let outcome = |reply: &Reply| match reply {
        Reply::Error(error) => (reply.id(), Some(error.status)),
        _ => (reply.id(), None),
    };
    assert_eq!(
        helped.iter().map(outcome).collect::<Vec<_>>(),
        [
            (1, None),
            (2, Some(Status::BAD_LZ4)),
            (4, Some(Status::INPUT_TOO_LATE)),
            (5, None),
            (6, None),
            (7, Some(Status::WEIGHTS_MISSING))
        ]
    );
}

#[test]
fn a_block_that_was_seen_before_needs_no_helper() {
    let runtime = runtime();
    let (_entered, mut worker) = (runtime.enter(), worker(true));
    let outputs = [(200, 1), (2_000_000, 0)].map(|(now_ns, waiting)| {
        worker.receive(FIRST, Action::Infer(infer(1, &[9])), now_ns);
        assert_eq!(worker.waiting.len(), waiting);
        worker.advance(now_ns + 10);
        match finish(&runtime, &mut worker).remove(0) {
            Reply::Infer(result) => result.output,
            other => panic!("{other:?}"),
        }
    });
    assert!(outputs[0].len() == INPUT_BYTES && outputs[0] == outputs[1]);
}

#[test]
fn reading_stops_while_too_much_waits() {
    let runtime = runtime();
    let (_entered, mut worker) = (runtime.enter(), worker(true));
    worker.receive(FIRST, Action::Infer(infer(0, &[10])), 200);
    let mut sent = 1;
    while worker.is_reading(200) {
        worker.receive(FIRST, Action::Infer(Infer::default()), 200);
        sent += 1;
        assert!(sent <= WAITING_BYTES / EVENT_BYTES);
    }
    assert_eq!(finish(&runtime, &mut worker).len(), sent);
    assert!(worker.is_reading(1_000_000));
}
