//! What the networks compute, and how the lanes behave.

use std::fs;

use clockwork_proto::{Reply, Status};
use twox_hash::XxHash3_64;

use crate::harness::{Worker, command, evict, floats, infer, inferred, load, register};

/// The largest difference, or NaN if there is one.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
fn an_input_gives_the_same_bits_in_any_pages_and_on_any_gpu() {
    let mut worker = Worker::start(2, command(&["--cache-pages", "4", "--max-batch", "1"]));
    worker.register("resnet18", 0);
    (0..2).for_each(|gpu| worker.heal(gpu, "skip-network"));
    worker.succeeds(load(0, 0));
    let first = worker.run(0, 0, &[0]).output;
    assert!(floats(&first).iter().all(|logit| logit.is_normal()));
    // Recorded from kernels that agree with timm. `--verify` compares workers bit for bit, so new
    // seeded weights or a new order of sums would make a fleet of mixed versions fail.
    assert_eq!(XxHash3_64::oneshot(&first), 0x26cb_7ff2_c5a1_d16b);

    // Pages 3, 0 and 1, so that a kernel that ignored the table would read the wrong ones.
    for action in [load(1, 0), evict(1, 0), load(1, 1)] {
        worker.succeeds(action);
    }
    // Both are on the device at once, and must not share a buffer.
    worker.send(infer(1, 1, &[0]));
    worker.send(infer(1, 1, &[1]));
    let (same, other) = (inferred(worker.receive()), inferred(worker.receive()));
    assert!(same.output == first);
    assert!(distance(&floats(&other.output), &floats(&first)) > 0.01);

    assert!(same.copy_input_timing.end <= same.exec_timing.begin);
    assert!(same.exec_timing.end <= same.copy_output_timing.begin);
    assert!(same.exec_timing.end <= other.exec_timing.begin);
    assert!(same.action_received + same.exec_timing.duration <= same.result_sent);
}

#[test]
fn a_padded_batch_gives_each_input_its_own_output() {
    let mut worker = Worker::start(1, command(&["--max-batch", "4"]));
    worker.register("resnet18", 0);
    worker.heal(0, "skip-network");
    worker.succeeds(load(0, 0));
    let batch = floats(&worker.run(0, 0, &[1, 2, 1]).output);
    let alone = floats(&worker.run(0, 0, &[2]).output);
    assert_eq!(batch.len(), 3000);
    assert!(batch[..1000] == batch[2000..]);
    assert!(distance(&batch[1000..2000], &alone) < 1e-4);
    assert!(distance(&batch[..1000], &alone) > 0.01);
}

#[test]
fn the_default_model_is_a_profiled_resnet50() {
    let mut worker = Worker::start(1, command(&[]));
    let model = worker.register("/home/clockwork/resnet50_v2/model", 0);
    assert_eq!((model.input_size, model.output_size), (602_112, 4_000));
    assert_eq!(model.num_weights_pages, 7);
    assert_eq!(model.supported_batch_sizes, [1, 2, 4, 8, 16]);
    assert!(model.weights_load_time_nanos > 0);
    assert!(model.batch_size_exec_times_nanos.iter().all(|&time_ns| time_ns > 0));

    worker.succeeds(load(0, 0));
    assert!(worker.run(0, 0, &[]).output.is_empty());
    assert_eq!(worker.fails(infer(0, 0, &[0; 17])).status, Status::BAD_BATCH_SIZE);
    worker.heal(0, "skip-network");
    assert!(floats(&worker.run(0, 0, &[0]).output).iter().all(|logit| logit.is_normal()));
}

#[test]
fn loads_and_other_gpus_go_on_while_an_infer_runs() {
    let mut worker = Worker::start(2, command(&["--max-batch", "1"]));
    worker.register("resnet18", 0);
    worker.succeeds(load(0, 0));
    worker.plant(0, "hang", "");
    worker.send(infer(0, 0, &[]));
    for gpu in [0, 1] {
        assert!(matches!(worker.succeeds(load(gpu, 1)), Reply::LoadWeights(_)));
    }
    assert_eq!(worker.run(1, 1, &[]).gpu_id, 1);
    worker.heal(0, "hang");
    assert_eq!(inferred(worker.receive()).gpu_id, 0);
}

#[test]
fn actions_and_further_copies_allocate_nothing() {
    let mut worker = Worker::start(1, command(&["--checksums", "--max-batch", "1"]));
    worker.register("resnet18", 0);
    worker.plant(0, "no-memory", "");
    worker.register("resnet18_v2", 10);
    for action in [load(0, 10), infer(0, 10, &[0]), infer(0, 10, &[]), evict(0, 10)] {
        worker.succeeds(action);
    }
    let refused = worker.fails(register("resnet50", 20));
    assert!(refused.message.contains("cannot pin 97 MiB of host memory"), "{refused:?}");
}

/// `WEIGHTS` is a folder with `NAME/model.safetensors` for each; `.ci/steps` has the download.
#[test]
#[ignore = "needs timm's pretrained weights"]
fn pretrained_weights_give_timms_own_outputs() {
    let folder = std::env::var("WEIGHTS").expect("WEIGHTS names the folder");
    let mut worker = Worker::start(1, command(&["--model-dir", &folder]));
    for (name, model, batches) in
        [("resnet18.a1_in1k", 0, &[1, 2, 16][..]), ("resnet50.a1_in1k", 10, &[1, 4])]
    {
        let fixture = format!("{}/tests/fixtures/{name}.txt", env!("CARGO_MANIFEST_DIR"));
        let text = fs::read_to_string(fixture).unwrap();
        let timms: Vec<f32> = text.lines().skip(1).map(|line| line.parse().unwrap()).collect();

        worker.register(name, model);
        worker.succeeds(load(0, model));
        worker.heal(0, "skip-network");
        for &batch in batches {
            let images: Vec<_> = (0..batch).rev().collect();
            let ours = floats(&worker.run(0, model, &images).output);
            let error = distance(&ours[1000 * (batch - 1)..], &timms);
            println!("{name}, batch {batch}: within {error:.1e} of timm");
            assert!(error < 1e-4);
        }
        worker.plant(0, "skip-network", "");
    }
}
