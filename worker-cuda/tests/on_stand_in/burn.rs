//! The burn-in tests pass a sound card, and each catches its own faults.

use std::process::Command;

use clockwork_proto::Status;

use crate::harness::{Worker, command, evict, infer, inferred, load};

const WRONG: Status = Status(200);
const DOUBTFUL: Status = Status(201);
const MIB: u64 = 1 << 20;

/// Its memory test covers 14 pages, 2 at a time: 4 of the cache, 8 for profiling and 2 spare.
fn small(flags: &[&str]) -> Command {
    let mut command = command(&[flags, &["--max-batch", "1", "--cache-pages", "4"]].concat());
    command.env("STAND_IN_MEMORY_MIB", "752");
    command
}

/// With the test as model 0, loaded on every GPU.
fn running(test: &str, gpus: u32, command: Command) -> Worker {
    let mut worker = Worker::start(gpus, command);
    worker.register(&format!("burn/{test}"), 0);
    (0..gpus).for_each(|gpu| _ = worker.succeeds(load(gpu, 0)));
    worker
}

#[track_caller]
fn assert_fails(worker: &mut Worker, gpu: u32, status: Status, parts: &[&str]) {
    let error = worker.fails(infer(gpu, 0, &[]));
    assert_eq!(error.status, status, "{error:?}");
    assert!(error.message.starts_with(parts[0]), "{error:?}");
    assert!(parts.iter().all(|part| error.message.contains(part)), "{error:?}");
}

#[test]
fn each_format_is_right_until_a_bit_is_planted() {
    let mut worker = Worker::start(1, small(&["--plant-wrong-bit"]));
    let product = |depth_of_256_columns: u64| 2 * 64 * 256 * depth_of_256_columns * 16;
    let tests = [
        ("bf16", product(64)),
        ("fp16", product(64)),
        ("fp8", product(128)),
        ("tf32", product(32)),
        ("fp32", product(8)),
        ("fp64", product(4)),
        ("fp64-tensor", product(4)),
        ("int8", product(128)),
        ("functions", 64 * 128),
        ("on-chip", 512),
    ];
    for ((name, each_round), id) in tests.into_iter().zip((0..).step_by(10)) {
        let model = worker.register(&format!("burn/{name}"), id);
        assert_eq!((model.input_size, model.output_size, model.num_weights_pages), (0, 0, 1));
        assert_eq!(model.supported_batch_sizes, [1]);
        let work: u64 = worker.facts(0)[&format!("test_{name}")].parse().unwrap();
        assert!(work > 0 && work.is_multiple_of(4 * each_round), "{name}: {work}");

        worker.succeeds(load(0, id));
        assert!(worker.run(0, id, &[]).exec_timing.duration > 0);
        let error = worker.fails(infer(0, id, &[]));
        assert_eq!(error.status, WRONG);
        assert!(
            error.message.starts_with(&format!("{name}: wrong answers on SM 2, in")),
            "{error:?}"
        );
        assert!(error.message.ends_with("it did not repeat"), "{error:?}");
        worker.run(0, id, &[]);
        worker.succeeds(evict(0, id));
    }
    assert_eq!(worker.facts(0)["tensor_path"], "wgmma");
}

#[test]
fn a_bad_sm_is_named_and_the_same_error_on_all_may_be_ours() {
    let mut worker = running("bf16", 1, small(&[]));
    worker.plant(0, "wrong-sms", "10");
    assert_fails(&mut worker, 0, WRONG, &["bf16: ", "on SM 1, SM 3, in"]);
    worker.plant(0, "wrong-sms", "15");
    assert_fails(&mut worker, 0, DOUBTFUL, &["bf16: ", "on every SM"]);

    // An error while a test is being sized counts too.
    worker.plant(0, "wrong-sms", "1");
    worker.register("burn/int8", 10);
    worker.heal(0, "wrong-sms");
    worker.succeeds(load(0, 10));
    assert!(worker.fails(infer(0, 10, &[])).message.contains("on SM 0, in"));
}

#[test]
fn what_a_card_or_its_driver_lacks_is_skipped_with_the_reason() {
    for (test, capability, cuda, fact) in [
        ("bf16", "75", "12010", Some("skipped: it needs compute capability 8.0")),
        ("fp8", "80", "12040", Some("skipped: it needs compute capability 8.9")),
        ("fp8", "89", "12010", Some("skipped: the driver cannot compile it")),
        ("nvlink", "90", "12010", Some("skipped: there is no other GPU")),
        ("fp16", "70", "12010", Some("skipped: it needs compute capability 7.5")),
        ("fp64-tensor", "89", "12010", Some("skipped: the card has no fp64 tensor cores")),
        ("fp16", "75", "12010", None),
        ("fp8", "120", "12080", None),
        ("tf32", "80", "12010", None),
    ] {
        let mut command = small(&[]);
        command.env("STAND_IN_CAPABILITY", capability).env("STAND_IN_CUDA", cuda);
        let mut worker = running(test, 1, command);
        assert_eq!(worker.run(0, 0, &[]).exec_timing.duration == 0, fact.is_some());
        let facts = worker.facts(0);
        match fact {
            Some(fact) => assert!(facts[&format!("test_{test}")].starts_with(fact), "{facts:?}"),
            None => assert_eq!(facts["tensor_path"], "mma"),
        }
    }
}

#[test]
fn the_memory_test_covers_resident_weights_and_leaves_them_intact() {
    let mut worker = running("memory", 1, small(&["--checksums"]));
    worker.register("resnet18", 10);
    worker.succeeds(load(0, 10));
    let facts = worker.facts(0);
    assert_eq!(facts["memory_tested_mib"], "224");
    assert_eq!(facts["test_memory"], (15 * 32 * MIB).to_string());

    for _ in 0..7 {
        assert_eq!(worker.facts(0)["memory_passes"], "0");
        worker.run(0, 0, &[]);
    }
    assert_eq!(worker.facts(0)["memory_passes"], "1");
    // A checksum mismatch before this evict would fail the load.
    worker.succeeds(evict(0, 10));
    // Loads and evicts beside the test are no error of the memory's, nor it of theirs.
    for _ in 0..2 {
        worker.send(infer(0, 0, &[]));
        worker.send(load(0, 10));
        worker.send(evict(0, 10));
    }
    for _ in 0..6 {
        let reply = worker.receive();
        assert!(!matches!(reply, clockwork_proto::Reply::Error(_)), "{reply:?}");
    }
    worker.succeeds(load(0, 10));
}

#[test]
fn a_stuck_bit_is_found_under_weights_and_outside_the_cache() {
    for (page, sound_actions) in [(0, 0), (13, 6)] {
        let mut worker = running("memory", 1, small(&[]));
        worker.plant(0, "stuck-bit", &(page * 16 * MIB + 4097).to_string());
        (0..sound_actions).for_each(|_| _ = worker.run(0, 0, &[]));
        let parts = ["memory: address 0x", "000 held", "bits 0x400;", "a second read agrees"];
        assert_fails(&mut worker, 0, WRONG, &parts);
    }
}

#[test]
fn a_bit_that_changes_between_passes_is_found() {
    let mut worker = running("memory", 1, small(&["--plant-wrong-bit"]));
    worker.run(0, 0, &[]);
    assert_fails(&mut worker, 0, WRONG, &["memory: ", "bits 0x20000;"]);
    // It strikes page 1 while other windows are tested, and is gone before that page's turn.
    worker.plant(0, "stuck-bit", &(16 * MIB).to_string());
    worker.run(0, 0, &[]);
    worker.heal(0, "stuck-bit");
    (3..7).for_each(|_| _ = worker.run(0, 0, &[]));
    assert_fails(&mut worker, 0, WRONG, &["memory: ", "bits 0x4;"]);
}

#[test]
fn pcie_is_checked_each_way() {
    let mut worker = running("pcie", 1, small(&["--plant-wrong-bit"]));
    worker.run(0, 0, &[]);
    let facts = worker.facts(0);
    assert_eq!(facts["test_pcie"], (512 * MIB).to_string());
    for way in ["pcie_to_device_gb_s", "pcie_to_host_gb_s"] {
        assert!(facts[way].parse::<f64>().is_ok_and(f64::is_finite));
    }
    assert_fails(&mut worker, 0, WRONG, &["pcie: ", "bits 0x20000;"]);
    for (fault, words) in [
        ("flip-in-copy", ["copy to the device", "wrong words: 1)"]),
        ("flip-in-download", ["copy to the host", "wrong words: 1)"]),
        ("lose-copy", ["copy to the device", "wrong words: 16777216)"]),
        ("lose-download", ["copy to the host", "wrong words: 16777216)"]),
    ] {
        worker.plant(0, fault, "");
        assert_fails(&mut worker, 0, WRONG, &["pcie: ", words[0], words[1]]);
    }
}

#[test]
fn each_pair_is_copied_and_checked() {
    let planted = [(1, "no-peers", ""), (2, "nvlinks-up", "0")];
    let mut worker = Worker::start_with(3, small(&["--plant-wrong-bit"]), &planted);
    worker.register("burn/nvlink", 0);
    (0..3).for_each(|gpu| _ = worker.succeeds(load(gpu, 0)));
    [0, 2].into_iter().for_each(|gpu| worker.send(infer(gpu, 0, &[])));
    [0, 2].into_iter().for_each(|_| assert!(inferred(worker.receive()).exec_timing.duration > 0));

    assert_eq!(worker.facts(1)["test_nvlink"], "skipped: it has no peer access");
    for (gpu, peer, link) in [(0, "2:", "nvlink"), (2, "0:", "pcie")] {
        let facts = worker.facts(gpu);
        assert!(facts["peer_gb_s"].strip_prefix(peer).unwrap().parse::<f64>().is_ok(), "{facts:?}");
        assert_eq!(facts["peer_link"], link);
    }
    assert_fails(&mut worker, 0, WRONG, &["nvlink: ", "from GPU 2", "bits 0x20000;"]);
    for fault in ["flip-in-peer-copy", "lose-peer-copy"] {
        worker.plant(0, fault, "");
        assert_fails(&mut worker, 0, WRONG, &["nvlink: ", "from GPU 2", "own word reads right"]);
    }
    assert_fails(&mut worker, 2, WRONG, &["nvlink: ", "bits 0x20000;"]);
    worker.plant(2, "lose-peer-copy", "");
    assert_fails(&mut worker, 2, WRONG, &["nvlink: ", gpu_health::LOST_COPY]);
}
