//! A slice of the detection benchmark.

use benches::detection::{FAULTS, Needs, SICK_GPUS, STARTS, Score, healthy_run};

#[test]
fn each_fault_at_its_weakest_is_named_or_said_to_be_untested() {
    for (row @ &(spec, strengths, _, needs), turn) in FAULTS.iter().zip(4..) {
        let (mut score, sick) = (Score::default(), SICK_GPUS[turn % SICK_GPUS.len()]);
        score.plant(row, strengths[0], STARTS[turn % STARTS.len()], sick, 0);
        let is_unseen = spec.starts_with("leak") && needs == Needs::Nothing;
        let expected = if is_unseen { (0, sick) } else { (sick, 0) };
        assert_eq!(
            (score.named_after.len() as u32, score.not_tested),
            expected,
            "{spec}: {score:?}"
        );
        assert_eq!(score.false_alarms, [""; 0]);
    }
}

#[test]
fn healthy_fleets_have_no_finding() {
    for seed in 0..20 {
        let summary = healthy_run(seed);
        assert!(summary.findings.is_empty(), "seed {seed}\n{summary}");
    }
}
