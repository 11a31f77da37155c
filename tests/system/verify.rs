//! Verifying outputs.

use stress_controller::{
    findings::{Check, Evidence, Kind, Verify},
    report::Summary,
};

use crate::support::*;

fn verify(verify: Verify, gpus: u32, faults: &[&str]) -> Summary {
    stress(
        ten_seconds().duration(SECOND / 2).model("cifar_wideresnet16_10", 30).verify(verify),
        simulator(gpus, faults),
    )
}

#[test]
fn a_healthy_fleet_has_every_output_checked() {
    let summary = verify(Verify::default(), 2, &["jitter"]);
    assert_eq!((found(&summary), summary.checks[&Kind::CorruptOutput]), (vec![], Check::Passed));
    assert!(
        summary.gpus.iter().all(|gpu| gpu.outputs_checked > Some(2 * gpu.infer.count)),
        "the warm-up's too"
    );
}

#[test]
fn the_gpu_that_departs_is_blamed_even_if_it_answered_first() {
    for (gpus, fault) in [
        (2, "flip-bit:gpu=0,count=1"),
        (1, "flip-bit:count=1"),
        (2, "flip-bit:gpu=0,rate=1"),
        (1, "zero-output"),
        (2, "wrong-output:gpu=0,count=1"),
        (2, "wrong-output:gpu=0,rate=1"),
    ] {
        let summary = verify(Verify::default(), gpus, &[fault]);
        assert_eq!(found(&summary), [(Kind::CorruptOutput, Some(0))], "{fault}\n{summary}");
        assert_eq!(
            summary.findings[0].evidence["wrong"] == Evidence::Integer(1),
            fault.contains("count=1")
        );
    }
}

#[test]
fn beyond_the_budget_every_gpu_gets_an_even_sample() {
    let mut settings = Verify::default();
    settings.bytes_per_second = 4 * 100 * 12_288;
    let summary = verify(settings, 4, &[]);
    assert!(
        summary.gpus.iter().all(|gpu| (145..=165).contains(&gpu.outputs_checked.unwrap())),
        "{summary}"
    );
}

#[test]
fn a_run_that_compared_nothing_does_not_pass() {
    let mut settings = Verify::default();
    settings.bytes_per_second = 1;
    let summary = verify(settings, 1, &[]);
    assert_eq!(
        (found(&summary), summary.checks[&Kind::CorruptOutput]),
        (vec![(Kind::Incomplete, None)], Check::NotTested)
    );
    assert_eq!(summary.gpus[0].status, stress_controller::report::GpuStatus::Untested);
}

#[test]
fn outputs_that_are_wrong_in_themselves_are_found_even_when_all_agree() {
    for (fault, kind) in [
        ("nan-output", Kind::CorruptOutput),
        ("empty-output", Kind::Protocol),
        ("short-output", Kind::Protocol),
    ] {
        let summary = verify(Verify::default(), 2, &[fault]);
        assert_eq!(found(&summary), [(kind, Some(0)), (kind, Some(1))], "{fault}\n{summary}");
    }
}

#[test]
fn a_few_outputs_are_too_few() {
    let mut settings = Verify::default();
    settings.bytes_per_second = 3 * 12_288;
    let summary = verify(settings, 1, &[]);
    assert_eq!(
        (summary.gpus[0].outputs_checked, found(&summary)),
        (Some(4), vec![(Kind::Incomplete, None)])
    );
    assert!(summary.findings[0].message.contains("--verify-budget"));
}

#[test]
fn a_lone_gpu_is_told_nothing_of_peers() {
    for fault in ["flip-bit:count=1", "flip-bit:rate=1"] {
        let finding = &verify(Verify::default(), 1, &[fault]).findings[0];
        assert!(
            finding.message.ends_with("unlike its other outputs for the same input"),
            "{fault}"
        );
        assert_eq!(finding.remedy, "Take the GPU out of service and test its memory.");
    }
}
