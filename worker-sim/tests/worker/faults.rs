//! What a fault does to the results.

use std::collections::BTreeSet;

use bytes::Bytes;
use clockwork_proto::*;
use worker_sim::{Builder, Fault, Simulator};

use crate::bench::*;

/// Two GPUs, with model 0 resident on both.
fn planted(faults: impl IntoIterator<Item = Fault>) -> Bench {
    let mut bench =
        Bench::new(faults.into_iter().fold(Simulator::builder().gpus(2), Builder::fault));
    bench.run(
        [0, 1].map(|gpu_id| Action::LoadWeights(LoadWeights { gpu_id, ..Default::default() })),
    );
    bench
}

fn output(bench: &mut Bench, gpu_id: u32, fill: u8) -> Bytes {
    bench.infer(Infer { gpu_id, input: input(fill), ..infer(0) }).output
}

fn memory(bench: &mut Bench) -> MemoryInfo {
    match bench.run([state()]).remove(0) {
        Reply::GetWorkerState(result) => result.worker_memory_info,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_load_overtakes_its_evict_only_when_equals_are_shuffled() {
    let outcomes = |builder: Builder| -> BTreeSet<_> {
        let outcome = |seed| {
            let mut bench = Bench::new(builder.clone().cache_pages(7).seed(seed));
            bench.statuses([load(0), evict(0), load(1)])
        };
        (0..20).map(outcome).collect()
    };
    let (in_order, cache_full) = (vec![0, 0, 0], vec![0, Status::CACHE_FULL.0, 0]);
    let shuffling = |gpu| Simulator::builder().gpus(2).fault(Fault::shuffle_equals().gpu(gpu));
    assert_eq!(outcomes(shuffling(0)), [in_order.clone(), cache_full].into());
    assert_eq!(outcomes(shuffling(1)), [in_order].into());
}

#[test]
fn a_shuffle_follows_its_seed_and_keeps_the_order_of_earliest() {
    let order = |seed| -> Vec<_> {
        let mut bench = Bench::new(Simulator::builder().fault(Fault::shuffle_equals()).seed(seed));
        bench.run([load(0)]);
        let infers = (0..40).map(|action_id| {
            Action::Infer(Infer { action_id, earliest: action_id as u64 % 4, ..infer(0) })
        });
        bench.run(infers).iter().map(Reply::id).collect()
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
    for ids in (0..10).map(order) {
        assert!(ids.len() == 40 && ids.is_sorted_by_key(|id| id % 4), "{ids:?}");
    }
}

#[test]
fn a_damaged_output_comes_only_where_and_as_often_as_asked() {
    let right = output(&mut planted([]), 0, 1);
    for (fault, damaged) in [
        (Fault::nan_output(), f32::NAN.to_le_bytes().repeat(1000).into()),
        (Fault::empty_output(), Bytes::new()),
        (Fault::short_output(), right.slice(..3996)),
    ] {
        let mut bench = planted([fault.gpu(1).count(1)]);
        // With no input no output is due, so this must not use up the count.
        assert!(bench.infer(Infer { gpu_id: 1, ..infer(0) }).output.is_empty());
        let outputs = [0, 1, 1].map(|gpu| output(&mut bench, gpu, 1));
        assert_eq!(outputs, [right.clone(), damaged, right.clone()]);
    }
}

#[test]
fn faults_that_cut_an_output_go_with_those_that_change_it() {
    let changes = [Fault::wrong_output().rate(1.0), Fault::flip_bit().rate(1.0)];
    let mut bench =
        planted([Fault::empty_output(), Fault::short_output()].into_iter().chain(changes));
    assert_eq!([1, 2].map(|fill| output(&mut bench, 0, fill).len()), [0, 0]);
}

#[test]
fn a_card_can_lack_its_clock_or_its_health_facts() {
    let mut bench = planted([Fault::no_clock().gpu(0), Fault::no_facts().gpu(1)]);
    let results = [0, 1].map(|gpu_id| bench.infer(Infer { gpu_id, ..infer(0) }));
    assert_eq!(
        results.map(|result| [result.gpu_clock_before, result.gpu_clock]),
        [[0; 2], [1380; 2]]
    );
    let gpus = memory(&mut bench).gpus;
    let keys = |gpu: usize| gpus[gpu].facts.iter().map(|fact| &fact.key).collect::<Vec<_>>();
    for health in ["throttle_reasons", "ecc_uncorrected", "xids"] {
        assert!(keys(0).iter().any(|key| *key == health), "{health}");
    }
    assert_eq!(keys(1), ["name", "serial"]);
}

#[test]
fn a_workers_profile_is_that_of_its_slowest_gpu() {
    let on = |gpu, by| Fault::slow_profile(by).gpu(gpu);
    for (faults, factors, profile_factor) in
        [(vec![on(1, 1.0)], [1, 2], 2), (vec![on(0, 2.0), on(1, 1.0)], [3, 2], 3)]
    {
        let mut bench = planted(faults);
        let times =
            [0, 1].map(|gpu_id| bench.infer(Infer { gpu_id, ..infer(0) }).exec_timing.duration);
        assert_eq!(times, factors.map(|factor| factor * INFER_NS));
        let model = memory(&mut bench).models.remove(0);
        assert_eq!(
            (model.batch_size_exec_times_nanos[0], model.weights_load_time_nanos),
            (profile_factor * INFER_NS, profile_factor * LOAD_NS)
        );
    }
}
