//! What a worker does with each action.

use bytes::Bytes;
use clockwork_proto::*;
use worker_sim::Simulator;

use crate::bench::*;

#[test]
fn the_lanes_run_side_by_side_and_late_wakeups_do_not_add_up() {
    let mut bench = Bench::plain();
    bench.run([load(0)]);
    let began = bench.now;
    bench.send([load(1), load(2), Action::Infer(infer(0)), Action::Infer(infer(0))]);
    bench.now += 1_000_000_000;
    let ends: Vec<_> = bench
        .run([])
        .into_iter()
        .map(|reply| match reply {
            Reply::Infer(result) => result.exec_timing.end - began,
            Reply::LoadWeights(result) => result.timing.end - began,
            other => panic!("{other:?}"),
        })
        .collect();
    assert_eq!(ends, [INFER_NS, 2 * INFER_NS, LOAD_NS, 2 * LOAD_NS]);
}

#[test]
fn a_lane_takes_the_lowest_earliest_first_and_waits_for_it() {
    let mut bench = Bench::plain();
    let at = |model_id, earliest| {
        Action::LoadWeights(LoadWeights {
            action_id: model_id,
            model_id,
            earliest,
            ..Default::default()
        })
    };
    let later = START + 10 * LOAD_NS;
    let order: Vec<_> = bench
        .run([at(0, later), load(1), at(2, START), at(3, START), load(4)])
        .iter()
        .map(Reply::id)
        .collect();
    assert_eq!((order, bench.now), (vec![1, 4, 2, 3, 0], later + LOAD_NS));
}

#[test]
fn deadlines_and_timestamps_are_in_the_controllers_clock() {
    for skew in ["skew:time=1h", "skew:time=-1h"] {
        let mut bench = Bench::new(Simulator::builder().fault(skew.parse().unwrap()));
        bench.run([load(0)]);
        let earliest = bench.now + 5_000;
        let result = bench.infer(Infer { earliest, latest: earliest + 1, ..infer(0) });
        assert_eq!(
            (result.action_received, result.exec_timing.begin, result.result_sent),
            (earliest - 5_000, earliest, earliest + INFER_NS)
        );
    }
}

#[test]
fn every_action_succeeds_with_its_defaults() {
    let mut bench = Bench::plain();
    let register =
        LoadModelFromDisk { model_id: 10, model_path: "resnet50_v2".into(), ..Default::default() };
    for action in [
        Action::LoadModelFromDisk(register),
        Action::LoadWeights(LoadWeights::default()),
        Action::Infer(Infer::default()),
        Action::EvictWeights(EvictWeights::default()),
        load(10),
        Action::Infer(Infer { batch_size: 16, ..infer(10) }),
    ] {
        assert_eq!(bench.statuses([action.clone()]), [0], "{action:?}");
    }
}

#[test]
fn each_refusal_has_its_status() {
    let mut bench = Bench::new(Simulator::builder().cache_pages(14));
    let (run, body) = (Action::Infer, Bytes::from_static(b"0123"));
    bench.run([load(0), load(1)]);
    for (action, status) in [
        (Action::LoadModelFromDisk(LoadModelFromDisk { latest: 5, ..Default::default() }), 11),
        (register("zero", -3, 4), 40),
        (register("nothing", 20, 1), 41),
        (register("zero", i32::MAX, 2), 12),
        (register("zero", 20, 1 << 20), 2),
        (Action::LoadWeights(LoadWeights { gpu_id: 1, ..Default::default() }), 13),
        (Action::LoadWeights(LoadWeights { model_id: 99, latest: 5, ..Default::default() }), 51),
        (load(99), 52),
        (load(2), 53),
        (load(1), 0),
        (Action::EvictWeights(EvictWeights { latest: 5, ..Default::default() }), 61),
        (evict(99), 62),
        (evict(2), 63),
        (run(Infer { latest: 5, ..infer(99) }), 71),
        (run(Infer { batch_size: 0, ..infer(99) }), 72),
        (run(Infer { batch_size: 0, ..infer(0) }), 73),
        // Batch 16 takes longer than the registration allowed.
        (run(Infer { batch_size: 9, ..infer(0) }), 73),
        (run(Infer { input: body.clone(), ..infer(2) }), 75),
        (run(Infer { input: body.clone(), input_sizes: vec![2, 2], ..infer(0) }), 77),
        (run(Infer { input: body.clone(), input_sizes: vec![5], ..infer(0) }), 77),
        (run(Infer { input: body, input_sizes: vec![4], ..infer(0) }), 78),
        (run(Infer { input_sizes: vec![0, 0, 9], ..infer(0) }), 0),
        (run(infer(2)), 82),
    ] {
        assert_eq!(bench.statuses([action.clone()]), [status], "{action:?}");
    }
    assert_eq!(
        bench.statuses([run(infer(0)), run(Infer { latest: bench.now + 1, ..infer(0) })]),
        [0, 81]
    );
}

#[test]
fn weights_that_change_under_an_action_fail_it() {
    let mut bench = Bench::plain();
    bench.run([load(0), load(1)]);
    assert_eq!(bench.statuses([Action::Infer(infer(0)), evict(0)]), [0, 84]);
    assert_eq!(bench.statuses([Action::Infer(infer(1)), load(1)]), [84, 0]);
    assert_eq!(
        bench.statuses([load(2), Action::ClearCache(ClearCache::default()), evict(1)]),
        [0, 54, 63]
    );
}

#[test]
fn outputs_depend_only_on_the_path_and_the_input() {
    let mut bench = Bench::plain();
    bench.run([register("resnet50_v2", 10, 1), load(0), load(1), load(10)]);
    let mut output = |model, fill| bench.infer(Infer { input: input(fill), ..infer(model) }).output;
    let (one, two) = (output(0, 1), output(0, 2));
    assert!(one.len() == 4000 && one == output(1, 1) && one != two && one != output(10, 1));
    // As release e5a89c3 computes it, or a fleet of both would fail `--verify`.
    assert_eq!(output(10, 1)[..8], [0xc9, 0x2c, 0xc3, 0x3f, 0xe8, 0x56, 0x8c, 0x3f]);
    assert!(one.as_chunks::<4>().0.iter().all(|&bytes| f32::from_le_bytes(bytes).is_finite()));

    let blocks = [1, 2, 1].map(|fill| lz4_flex::block::compress(&input(fill)));
    let input_sizes = blocks.iter().map(|block| block.len() as u32).collect();
    let batch = bench.infer(Infer {
        batch_size: 3,
        input_sizes,
        input: blocks.concat().into(),
        ..infer(0)
    });
    assert_eq!(
        (batch.output, batch.exec_timing.duration, batch.gpu_clock),
        ([&one[..], &two, &one].concat().into(), 5_880_000, 1380)
    );
    assert!(bench.infer(infer(0)).output.is_empty());
}

#[test]
fn a_block_that_was_seen_before_is_judged_afresh_for_another_model() {
    let mut bench = Bench::plain();
    bench.run([register("resnet18_v2", 10, 1), register("zero", 11, 1)]);
    bench.run([load(0), load(10), load(11)]);
    let block = bytes::Bytes::from(lz4_flex::block::compress(&input(1)));
    let compressed = |model| Infer {
        batch_size: 2,
        input_sizes: vec![block.len() as u32],
        input: block.clone(),
        ..infer(model)
    };
    for model in [0, 10, 0] {
        // The input that has no block is zeros.
        let input = [input(1), input(0)].concat().into();
        let plain = bench.infer(Infer { batch_size: 2, input, ..infer(model) }).output;
        assert!(bench.infer(compressed(model)).output == plain);
    }
    assert_eq!(bench.statuses([11, 11].map(compressed).map(Action::Infer)), [78, 78]);
}

#[test]
fn the_state_lists_what_clockworks_controllers_need() {
    let mut bench = Bench::new(Simulator::builder().gpus(2));
    let Some(Reply::GetWorkerState(result)) =
        bench.run([load(3)]).pop().and(bench.run([state()]).pop())
    else {
        panic!("no state")
    };
    let MemoryInfo { page_size, gpus, models, .. } = result.worker_memory_info;
    assert_eq!(
        (page_size, &gpus[0].models[..], &gpus[1].models[..], gpus[1].weights_cache_total_pages),
        (16 << 20, &[3][..], &[][..], 1376)
    );
    let model = &models[9];
    assert_eq!(
        (model.source.as_str(), model.num_weights_pages, &model.supported_batch_sizes[..]),
        ("/models/resnet50_v2/model", 7, &[1, 2, 4, 8][..])
    );
}

#[test]
fn a_closed_connections_actions_are_dropped_and_its_results_go_nowhere() {
    let mut bench = Bench::plain();
    bench.send([load(0), load(1)]);
    bench.worker.connect(bench.now);
    assert_eq!(bench.statuses([evict(0), evict(1)]), [0, 63]);
}

#[test]
fn model_files_are_read_only_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (inside, outside) = (root.path().join("models"), root.path().join("secret"));
    std::fs::create_dir(&inside).unwrap();
    for file in [inside.join("mine.measurements"), root.path().join("secret.measurements")] {
        std::fs::write(file, "\u{feff}weights = 5;\r\nb1 = 6;").unwrap();
    }
    std::fs::write(inside.join("broken.measurements"), "b1 = x").unwrap();
    std::os::unix::fs::symlink(
        root.path().join("secret.measurements"),
        inside.join("link.measurements"),
    )
    .unwrap();

    let mut bench = Bench::new(Simulator::builder().model_dir(&inside));
    let absolute = inside.join("mine");
    let paths = [
        "mine",
        absolute.to_str().unwrap(),
        "broken",
        "../secret",
        outside.to_str().unwrap(),
        "link",
    ];
    assert_eq!(
        bench.statuses(paths.iter().zip(10..).map(|(path, id)| register(path, id, 1))),
        [0, 0, 10, 41, 41, 41]
    );
    bench.run([load(10)]);
    assert_eq!(bench.infer(infer(10)).exec_timing.duration, 6);
}
