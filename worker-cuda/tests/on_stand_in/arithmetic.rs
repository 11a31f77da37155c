//! The tests that run on every SM catch what the stand-in's defects do, and say what they saw.

use std::collections::HashSet;

use gpu_health::{Test, WRONG_ON_EVERY_SM};
use stress_controller::policies::Level;

use crate::{
    defects::{self, CELL, Card, FLUSH, ROUNDING, STUCK_OPERAND, STUCK_RESULT},
    harness::{Worker, command, infer, load},
};

fn running(test: &str, gpus: u32, flags: &[&str], planted: &[(u32, &str, &str)]) -> Worker {
    let mut command = command(&[flags, &["--max-batch", "1", "--cache-pages", "4"]].concat());
    command.env("STAND_IN_CLOCK_MHZ", "1");
    let mut worker = Worker::start_with(gpus, command, planted);
    worker.register(&format!("burn/{test}"), 0);
    (0..gpus).for_each(|gpu| _ = worker.succeeds(load(gpu, 0)));
    worker
}

/// `cargo bench -p worker-cuda` tries them all.
#[test]
fn a_quick_check_catches_each_units_lowest_bits_and_its_rounding_on_the_right_sm() {
    let (mut card, mut seen) = (Card::new(), HashSet::new());
    let mut slice = defects::all();
    slice.retain(|defect| {
        let unit = defect.spelling.split(' ').next().unwrap().to_owned();
        [STUCK_OPERAND, STUCK_RESULT, ROUNDING, FLUSH, CELL].contains(&defect.kind)
            && seen.insert((unit, defect.kind))
    });
    assert!(slice.len() > 60);
    for of_test in slice.chunk_by(|a, b| a.test == b.test) {
        let actions = defects::actions(Level::Quick, of_test[0].test);
        for (defect, sm) in of_test.iter().zip((0..4).cycle()) {
            assert!(card.catch(defect, sm, actions).is_some(), "{defect:?}");
        }
        assert_eq!(card.first_failure(of_test[0].test, 3), None);
    }
}

#[test]
fn a_wrong_result_gives_a_seed_that_repeats_it() {
    let defect = "2 fp32 left 1 0";
    let mut worker = running("fp32", 1, &[], &[]);
    worker.plant(0, "defect", defect);
    let [first, second] = [(); 2].map(|()| worker.fails(infer(0, 0, &[])).message);
    assert!(first.starts_with("fp32: wrong answers on SM 1, in "), "{first}");
    assert!(first.contains(" came to ") && first.ends_with("again, it repeated"), "{first}");
    assert_ne!(first, second, "each action has new problems");

    let seed = first.split("seed ").nth(1).unwrap().split(' ').next().unwrap();
    let mut worker = running("fp32", 1, &["--problem-seed", seed], &[]);
    worker.plant(0, "defect", defect);
    for _ in 0..2 {
        assert_eq!(worker.fails(infer(0, 0, &[])).message, first);
    }
}

#[test]
fn a_card_that_is_wrong_on_every_sm_is_caught_by_the_cpu() {
    for (test, defect) in [
        ("bf16", "bf16 right 1 0"),
        ("fp16", "fp16 left 1 1"),
        ("fp8", "fp8 left 1 1"),
        ("tf32", "tf32 right 2000 0"),
        ("fp32", "fp32 rounding"),
        ("fp64-tensor", "fp64-tensor left 1000 0"),
        ("functions", "exp result 100 0"),
    ] {
        let mut worker = running(test, 1, &[], &[]);
        worker.plant(0, "defect", &format!("15 {defect}"));
        let error = worker.fails(infer(0, 0, &[]));
        assert!(
            error.status == WRONG_ON_EVERY_SM && error.message.contains("every SM"),
            "{error:?}"
        );
    }
}

#[test]
fn one_that_stays_within_the_bound_has_other_answers_than_like_cards() {
    let mut worker = running("bf16", 3, &[], &[(1, "defect", "15 bf16 rounding")]);
    worker.run(1, 0, &[]);
    let [first, odd, last] = [0, 1, 2].map(|gpu| worker.facts(gpu)["common_answers"].clone());
    let question = |answers: &str| answers.rsplit_once(':').unwrap().0.to_owned();
    assert!(first == last && first != odd && question(&first) == question(&odd), "{first} {odd}");
}

#[test]
fn the_sms_that_took_part_are_counted() {
    for test in [Test::Functions, Test::OnChip] {
        let mut worker = running(test.name(), 2, &[], &[(1, "unused-sm", "")]);
        let count = |gpu: u32| {
            worker.run(gpu, 0, &[]);
            worker.facts(gpu as usize)["sms_tested"].clone()
        };
        assert_eq!([0, 1].map(count), ["4", "3"]);
    }
}
