//! One card's trouble stays with that card, and its process does not outlive the worker.

use clockwork_proto::{Reply, Status};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::harness::{Worker, command, eventually, evict, infer, load, status};

const FIRST_UUID: &str = "GPU-abababab-abab-abab-abab-ababababab00";

fn loaded_worker(flags: &[&str]) -> Worker {
    let mut worker = Worker::start(2, command(&[flags, &["--max-batch", "1"]].concat()));
    worker.register("resnet18", 0);
    worker.succeeds(load(0, 0));
    worker
}

/// GPU 0 is lost for this reason, and GPU 1 is none the worse.
#[track_caller]
fn assert_only_first_is_lost(worker: &mut Worker, why: &str) {
    let error = worker.fails(load(0, 1));
    assert_eq!(error.status, Status::RUNTIME_ERROR);
    assert!(error.message.contains(why) && error.message.contains(FIRST_UUID), "{error:?}");
    let (lost, sound) = (worker.facts(0), worker.facts(1));
    assert!(lost["lost"].contains(why), "{lost:?}");
    assert_eq!([&lost["uuid"], &lost["pci_address"]], [FIRST_UUID, "0000:01:00.0"]);
    assert_eq!((sound.get("lost"), &*sound["pci_address"]), (None, "0000:02:00.0"));
    eventually(|| worker.children().len() == 1);
}

#[test]
fn a_process_that_dies_fails_each_of_its_actions_once() {
    let mut worker = loaded_worker(&[]);
    worker.plant(0, "die", "");
    (0..3).for_each(|_| worker.send(infer(0, 0, &[])));
    for _ in 0..3 {
        let reply = worker.receive();
        assert!(matches!(reply, Reply::Error(error) if error.status == Status::RUNTIME_ERROR));
    }
    assert_only_first_is_lost(&mut worker, "SIGKILL");
    worker.succeeds(evict(0, 0));

    worker.register("burn/nvlink", 10);
    worker.succeeds(load(1, 10));
    assert_eq!(worker.run(1, 10, &[]).exec_timing.duration, 0);
    assert_eq!(worker.facts(1)["test_nvlink"], "skipped: no peer is working");
}

#[test]
fn a_card_that_hangs_is_given_up() {
    let mut worker = loaded_worker(&["--hang-limit", "5"]);
    worker.plant(0, "hang", "");
    assert_eq!(worker.fails(infer(0, 0, &[])).status, Status::RUNTIME_ERROR);
    assert_only_first_is_lost(&mut worker, "it hung");
}

#[test]
fn a_card_that_falls_off_the_bus_keeps_its_name() {
    let mut worker = loaded_worker(&[]);
    worker.await_fact(0, "serial", "STAND-IN-0");
    worker.plant(0, "off-the-bus", "");
    eventually(|| worker.children().len() == 1);
    assert_only_first_is_lost(&mut worker, "fallen off the bus");
    assert_eq!(worker.facts(0)["serial"], "STAND-IN-0");
    worker.succeeds(load(1, 0));
    worker.run(1, 0, &[]);
}

#[test]
fn a_card_that_cannot_start_is_listed_as_lost() {
    let mut worker =
        Worker::start_with(2, command(&["--max-batch", "1"]), &[(0, "no-context", "")]);
    worker.register("burn/fp64", 0);
    worker.succeeds(load(1, 0));
    worker.run(1, 0, &[]);
    let error = worker.fails(load(0, 0));
    assert!(error.message.contains("cannot start") && error.message.contains(FIRST_UUID));
    assert!(worker.facts(0)["lost"].contains("cuDevicePrimaryCtxRetain"));
}

#[test]
fn even_a_stopped_process_dies_with_the_worker() {
    let worker = Worker::start(2, command(&["--max-batch", "1"]));
    let children = worker.children();
    assert_eq!(children.len(), 2);
    kill(Pid::from_raw(children[0] as i32), Signal::SIGSTOP).unwrap();
    drop(worker);
    for child in children {
        eventually(|| Some(status(child)).is_some_and(|it| it.is_empty() || it.contains("zombie")));
    }
}

#[test]
fn a_process_runs_on_its_cards_cpus() {
    let allowed = nix::sched::sched_getaffinity(Pid::this()).unwrap();
    let Some(cpu) = (0..64).rfind(|&cpu| allowed.is_set(cpu).unwrap()) else { return };
    let mask = (1u64 << cpu).to_string();
    let worker = Worker::start_with(1, command(&["--max-batch", "1"]), &[(0, "cpus", &mask)]);
    assert!(status(worker.children()[0]).contains(&format!("Cpus_allowed_list:\t{cpu}\n")));
}
