//! All-reduce on the stand-in's NCCL, within a worker and between two.

use clockwork_proto::{Action, Infer};
use gpu_health::collective::{Measured, Message, Order, Reply};

use crate::harness::{STAND_IN, Worker, command, infer, inferred, load};

const NETWORK: i32 = 0;
const LIMIT_MS: u64 = 300_000;

fn node(gpus: u32, memory_mib: &str) -> Worker {
    let nccl = STAND_IN.join("nccl");
    let mut command = command(&["--max-batch", "1", "--nccl", nccl.to_str().unwrap()]);
    command.env("STAND_IN_MEMORY_MIB", memory_mib).env_remove("NCCL_SOCKET_IFNAME");
    let mut worker = Worker::start(gpus, command);
    worker.register("burn/network", NETWORK);
    worker.succeeds(load(0, NETWORK));
    worker
}

fn order(worker: &mut Worker, order: Order) {
    let Action::Infer(plain) = infer(0, NETWORK, &[]) else { unreachable!() };
    worker.send(Action::Infer(Infer { input: order.encode().into(), ..plain }));
}

fn reply(worker: &mut Worker) -> Reply {
    Reply::decode(&inferred(worker.receive()).output).unwrap()
}

fn prepare(worker: &mut Worker, gpus: u32, makes_id: bool) -> Reply {
    order(worker, Order::Prepare { gpus: (0..gpus).collect(), makes_id, limit_ms: LIMIT_MS });
    reply(worker)
}

/// Each worker takes part with that many cards.
fn all_reduce(members: &mut [(&mut Worker, u32)], limit_ms: u64) -> Vec<Reply> {
    let mut id = Vec::new();
    for (worker, gpus) in members.iter_mut() {
        let Reply::Ready(made) = prepare(worker, *gpus, id.is_empty()) else { panic!() };
        id.extend(made);
    }
    let (mut first_rank, ranks) = (0, members.iter().map(|it| it.1).sum());
    for (worker, gpus) in members.iter_mut() {
        order(worker, Order::Run { id: id.clone(), first_rank, ranks, measure_ms: 0, limit_ms });
        first_rank += *gpus;
    }
    members.iter_mut().map(|(worker, _)| reply(worker)).collect()
}

fn measured(replies: Vec<Reply>) -> Vec<Measured> {
    let unwrap = |reply| if let Reply::Measured(it) = reply { it } else { panic!("{reply:?}") };
    replies.into_iter().map(unwrap).collect()
}

#[test]
fn sums_are_checked_and_a_hang_or_a_crash_costs_no_card() {
    let (mut first, mut second) = (node(3, "4096"), node(2, "4096"));
    assert_eq!(first.facts(0)["nccl"], "2.27.3");

    second.plant(0, "nccl-hang", "");
    let replies = all_reduce(&mut [(&mut first, 1), (&mut second, 1)], 1000);
    assert!(
        replies.iter().all(|it| matches!(it, Reply::Failed(why) if why.contains("hung"))),
        "{replies:?}"
    );
    second.heal(0, "nccl-hang");
    second.plant(0, "nccl-crash", "");
    let replies = all_reduce(&mut [(&mut second, 2)], LIMIT_MS);
    assert!(matches!(&replies[0], Reply::Failed(why) if why.contains("crashed")), "{replies:?}");
    second.heal(0, "nccl-crash");

    // An odd and an even number of ranks build their terms differently.
    let sound = measured(all_reduce(&mut [(&mut first, 3), (&mut second, 2)], LIMIT_MS));
    for it in sound {
        assert!(it.wrong.is_none() && it.gb_s > 0.0 && it.latency_ns > 0, "{it:?}");
        assert_eq!(it.transport.as_deref(), Some("Socket"));
    }
    second.plant(1, "nccl-flip", "");
    let wrong = measured(all_reduce(&mut [(&mut first, 2), (&mut second, 2)], LIMIT_MS));
    assert_eq!([&wrong[0].wrong_on[..], &wrong[1].wrong_on], [&[][..], &[1]], "{wrong:?}");
    assert!(wrong[1].wrong.as_ref().unwrap().contains("bits 0x10"), "{wrong:?}");
    assert!(!second.facts(0).contains_key("lost") && second.children().len() == 2);
}

#[test]
fn the_memory_test_lends_its_spare_pages_and_takes_them_back() {
    let mut worker = node(1, "2048");
    worker.register("burn/memory", 10);
    worker.succeeds(load(0, 10));
    let tested = worker.facts(0)["memory_tested_mib"].clone();
    assert!(matches!(prepare(&mut worker, 1, false), Reply::Ready(_)));
    worker.succeeds(infer(0, 10, &[]));
    assert_eq!(worker.facts(0)["memory_tested_mib"], tested);

    worker.plant(0, "exclusive", "");
    assert!(
        matches!(prepare(&mut worker, 1, false), Reply::Unable(why) if why.contains("exclusive"))
    );
    assert!(worker.fails(infer(0, NETWORK, &[])).message.contains("stressctl check"));
}

#[test]
fn without_nccl_the_tests_are_skipped_and_a_wrong_path_is_refused() {
    let mut worker = Worker::start(1, command(&["--max-batch", "1"]));
    worker.register("burn/network", NETWORK);
    assert_eq!(worker.facts(0)["test_network"], "skipped: --nccl is none");
    for (path, says) in
        [(STAND_IN.clone(), "holds no libnccl"), (STAND_IN.join("libcuda.so.1"), "ncclGetVersion")]
    {
        let output = command(&["--nccl", path.to_str().unwrap()]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(says), "{stderr}");
    }
}
