//! Each planted cause gives its one finding, on the right GPU, within the default run.

use stress_controller::{
    Controller,
    findings::{Check, Evidence, Kind, Severity},
    policies::Stress,
    report::{GpuStatus, Verdict},
};

use crate::support::*;

#[test]
fn one_cause_gives_one_finding() {
    let (gpu, worker) = (Some(1), None);
    for (fault, kind, place, verdict) in [
        ("errors:gpu=1,rate=0.01", Kind::ActionErrors, gpu, Verdict::Fail),
        ("errors:gpu=1,count=1,status=-7", Kind::ActionErrors, gpu, Verdict::Fail),
        ("drop:gpu=1,count=1,from=3s", Kind::Timeout, gpu, Verdict::Fail),
        ("disconnect:from=3s,for=2s", Kind::Disconnect, worker, Verdict::Fail),
        ("disconnect:from=500ms,for=1h", Kind::Disconnect, worker, Verdict::Fail),
        ("missing-gpu:gpu=1,from=3s", Kind::MissingGpu, gpu, Verdict::Fail),
        ("garbage:from=3s", Kind::Protocol, worker, Verdict::Fail),
        ("duplicate", Kind::Protocol, worker, Verdict::Fail),
        ("unknown-id", Kind::Protocol, worker, Verdict::Fail),
        ("wrong-type:gpu=1", Kind::Protocol, gpu, Verdict::Fail),
        ("wrong-size:gpu=1", Kind::Protocol, gpu, Verdict::Fail),
        ("ecc:gpu=1,from=10900ms", Kind::Ecc, gpu, Verdict::Fail),
        ("slow:gpu=1,by=13%", Kind::SlowGpu, gpu, Verdict::Pass),
        ("slow:gpu=1,from=5200ms,action=load", Kind::SlowGpu, gpu, Verdict::Pass),
        ("slow:gpu=1,from=660ms", Kind::SlowGpu, gpu, Verdict::Pass),
        ("drift:gpu=1", Kind::Drift, gpu, Verdict::Pass),
        ("drift:gpu=1,by=9%", Kind::Drift, gpu, Verdict::Pass),
        ("throttle:gpu=1", Kind::Throttled, gpu, Verdict::Pass),
        ("leak:gpu=1", Kind::CapacityShrink, gpu, Verdict::Pass),
        ("interference:gpu=1", Kind::Interference, gpu, Verdict::Pass),
    ] {
        let summary = stress(usual(), simulator(2, &[fault, "jitter"]));
        assert_eq!(
            (found(&summary), summary.verdict),
            (vec![(kind, place)], verdict),
            "{fault}\n{summary}"
        );
        assert_eq!(
            (summary.checks[&kind], summary.findings[0].worker.as_deref()),
            (Check::Found, Some("sim-0"))
        );
        assert_eq!(summary.gpus[0].status == GpuStatus::Pass, place.is_some(), "{fault}");
    }
}

#[test]
fn a_healthy_fleet_with_jitter_and_skew_has_no_findings() {
    let workers = (0..4).map(|seed| simulator(2, &["jitter:by=5%", "skew:time=-3s"]).seed(seed));
    let summary = simulate(
        usual().model("resnext101_64x4d", 3).duration(30 * SECOND),
        workers,
        Stress::default(),
    )
    .0;
    assert_eq!(found(&summary), [], "{summary}");
    let untested = summary.checks.iter().filter(|&(_, &check)| check != Check::Passed);
    assert_eq!(
        untested.map(|(&kind, _)| kind).collect::<Vec<_>>(),
        [Kind::CorruptOutput, Kind::MemoryGrowth, Kind::Requirement, Kind::CapacityShrink]
    );
    assert_eq!(summary.headline(), "PASS; 2 checks not tested");
}

#[test]
fn a_lone_gpu_is_held_to_its_profile_and_its_settled_clock() {
    assert_eq!(found(&stress(usual(), simulator(1, &["slow:by=15%"]))), [(Kind::SlowGpu, Some(0))]);
    let summary = stress(usual(), simulator(1, &["throttle:from=4s"]));
    assert_eq!(found(&summary), [(Kind::Throttled, Some(0))]);
    assert_eq!(
        summary.findings[0].evidence["reasons"],
        Evidence::Text("hw_thermal_slowdown".into())
    );
}

#[test]
fn a_card_that_was_slow_when_it_was_profiled_is_caught_by_its_peers() {
    let summary = simulate(
        usual(),
        [simulator(1, &[]), simulator(1, &["slow-profile:by=20%"])],
        Stress::default(),
    )
    .0;
    assert_eq!(
        (found(&summary), summary.findings[0].worker.as_deref()),
        (vec![(Kind::SlowGpu, Some(0))], Some("sim-1"))
    );
}

#[test]
fn twenty_bad_minutes_in_twelve_hours_are_found() {
    let builder = Controller::builder().model("sleep_900ms", 2).duration(12 * 3600 * SECOND);
    let worker = simulator(2, &["jitter", "slow:gpu=1,by=20%,from=7h,for=20m"]);
    let summary = simulate(builder, [worker], Stress::builder().churn(false).build().unwrap()).0;
    assert_eq!(found(&summary), [(Kind::SlowGpu, Some(1))], "{summary}");
    assert!(
        matches!(summary.findings[0].evidence["first_at_ns"], Evidence::Integer(ns) if (ns / 1_000_000_000 - 7 * 3600).abs() < 30)
    );
}

#[test]
fn a_hung_gpu_gets_one_finding() {
    let summary = stress(usual(), simulator(2, &["hang:gpu=1"]));
    assert_eq!(found(&summary), [(Kind::Timeout, Some(1))]);
    assert_eq!(summary.checks[&Kind::NoProgress], Check::Found);
    assert!(summary.gpus[0].infer.efficiency > Some(0.99));
}

#[test]
fn a_late_result_is_counted_and_is_no_protocol_fault() {
    let summary = stress(
        usual().timeout(SECOND),
        simulator(1, &["delay:count=1,time=2s,from=2s,action=load"]),
    );
    assert_eq!(
        (found(&summary), summary.actions.timed_out, summary.actions.late),
        (vec![(Kind::Timeout, Some(0))], 1, 1)
    );
}

#[test]
fn one_workers_trouble_never_stalls_another_and_it_comes_back() {
    for fault in ["freeze", "stop-reading", "disconnect"] {
        let (tape, fault) = (Tape::default(), format!("{fault}:from=2s,for=5s"));
        let summary = simulate(
            usual().timeout(SECOND).observer(tape.clone()),
            [simulator(1, &[&fault]), simulator(1, &[])],
            Stress::default(),
        )
        .0;
        assert!(
            summary.findings.len() == 1 && summary.gpus[1].infer.efficiency > Some(0.999),
            "{summary}"
        );
        let intervals = tape.intervals();
        assert!(
            intervals[3].gpus[0].infer.count == 0
                && intervals[9].gpus[0].infer.efficiency > Some(0.99),
            "{fault}"
        );
        assert_eq!(
            intervals.iter().map(|interval| interval.findings.len()).sum::<usize>(),
            1,
            "it is reported live, once"
        );
    }
}

#[test]
fn workers_and_gpus_that_never_come_are_findings() {
    let builder = usual().ignore_worker_errors(true).connect_timeout(SECOND).expect_gpus(3);
    let summary = simulate(
        builder,
        [simulator(3, &["freeze"]), simulator(3, &["missing-gpu:gpu=1"])],
        Stress::default(),
    )
    .0;
    assert_eq!(
        (found(&summary), summary.gpus.len()),
        (vec![(Kind::MissingWorker, None), (Kind::MissingGpu, Some(1))], 2)
    );
}

#[test]
fn a_round_trip_that_starves_the_gpus_is_controller_bound() {
    let builder = Controller::builder().model("sleep_10us", 2).duration(SECOND);
    let summary =
        simulate(builder, [simulator(1, &[])], Stress::builder().churn(false).build().unwrap()).0;
    assert_eq!(
        (found(&summary), summary.verdict),
        (vec![(Kind::ControllerBound, None)], Verdict::Pass)
    );
}

#[test]
fn severities_move_but_a_cause_never_hides_a_failure_and_idleness_never_passes() {
    let summary = stress(
        usual().severity(Kind::SlowGpu, Severity::Failure),
        simulator(2, &["throttle:gpu=1"]),
    );
    assert_eq!(
        (found(&summary), summary.verdict),
        (vec![(Kind::SlowGpu, Some(1)), (Kind::Throttled, Some(1))], Verdict::Fail)
    );
    let lenient = || {
        usual()
            .severity(Kind::ActionErrors, Severity::Warning)
            .severity(Kind::NoProgress, Severity::Warning)
    };
    assert_eq!(stress(lenient(), simulator(1, &["errors"])).verdict, Verdict::Pass);
    assert_eq!(stress(lenient(), simulator(1, &["errors:rate=1"])).verdict, Verdict::Fail);
}

#[test]
fn requirements_hold_for_the_fleet_or_for_each_gpu() {
    let requirements = [
        "infer.per_second>=700",
        "load.efficiency>0.95",
        "gpu.infer.exec.p99<2.8ms",
        "requests.latency.p99<1s",
    ];
    let builder =
        requirements.iter().fold(usual(), |builder, text| builder.require(text.parse().unwrap()));
    let summary = stress(builder, simulator(2, &["slow:gpu=1,by=5%"]));
    assert_eq!(found(&summary), [(Kind::Requirement, Some(1)), (Kind::Requirement, None)]);
    assert!(
        summary.findings[0].message.ends_with("it is 2.87 ms")
            && summary.findings[1].message.ends_with("has no samples")
    );
}

#[test]
fn many_sick_gpus_make_one_paragraph() {
    let summary = stress(
        usual().warmup(SECOND / 10).duration(SECOND / 10),
        simulator(200, &["errors:rate=0.2"]),
    );
    assert!(summary.findings.len() == 200 && summary.to_string().lines().count() < 45, "{summary}");
}

#[test]
fn a_stall_that_is_shorter_than_the_timeout_does_not_pass() {
    for (fault, gpus) in [
        ("freeze:from=1500ms,for=9s", &[0, 1][..]),
        ("stop-reading:from=9s,for=4s", &[0, 1]),
        ("delay:gpu=1,rate=1,time=3s", &[1]),
        ("freeze:from=3s,for=1s", &[]),
    ] {
        let expected: Vec<_> = gpus.iter().map(|&gpu| (Kind::NoProgress, Some(gpu))).collect();
        let summary = stress(usual(), simulator(2, &[fault]));
        assert_eq!(found(&summary), expected, "{fault}\n{summary}");
    }
}

#[test]
fn a_cache_that_leaks_to_nothing_fails() {
    let summary = stress(usual(), simulator(1, &["leak:by=100%"]));
    assert_eq!(found(&summary), [(Kind::ActionErrors, Some(0)), (Kind::CapacityShrink, Some(0))]);
    assert_eq!(summary.notes.iter().filter(|note| note.contains("full too early")).count(), 1);
}
