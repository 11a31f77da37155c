//! A pass means that each GPU was tested: fleets that are sick in ways that are easy to miss.

use std::time::Duration;

use stress_controller::{
    Builder, Controller,
    findings::{Check, Evidence, Kind, Severity, Verify},
    policies::{OpenLoop, Stress},
    report::{GpuStatus, Summary, Verdict},
};

use crate::support::*;

fn failing_on(kind: Kind) -> Builder {
    usual().severity(kind, Severity::Failure)
}

fn requiring(builder: Builder, requirement: &str) -> Builder {
    builder.require(requirement.parse().unwrap())
}

fn why(summary: &Summary, kind: Kind) -> &str {
    summary.coverage[&kind].why.as_deref().unwrap()
}

#[test]
fn a_percentage_of_a_count_is_its_share_of_the_total() {
    let overloaded = |requirement| {
        let policy = OpenLoop::at_rate(2000.0).slo(Duration::from_millis(15)).build().unwrap();
        let builder = requiring(usual().duration(3 * SECOND), requirement);
        simulate(builder, [simulator(1, &[])], policy).0
    };
    let summary = overloaded("requests.met>=99%");
    let requests = summary.requests.as_ref().unwrap();
    assert_eq!(found(&summary), [(Kind::Requirement, None)]);
    let share = requests.met as f64 / requests.offered as f64;
    assert_eq!(
        summary.findings[0].evidence["value"],
        Evidence::Number((share * 1e4).round() / 1e4)
    );
    assert_eq!(found(&overloaded("requests.missed>50%")), []);

    for (requirement, verdict) in [
        ("actions.failed<1%", Verdict::Pass),
        ("actions.failed<0.001%", Verdict::Fail),
        ("gpu.infer.errors<1%", Verdict::Pass),
        ("model.infer.count==100%", Verdict::Fail),
        ("requests.missed<1%", Verdict::Fail),
    ] {
        let builder =
            requiring(usual().severity(Kind::ActionErrors, Severity::Warning), requirement);
        let summary = stress(builder, simulator(1, &["errors:count=1,from=2s,action=infer"]));
        assert_eq!(summary.verdict, verdict, "{requirement}");
    }
}

#[test]
fn a_gpu_with_sound_device_times_is_judged_on_the_work_that_it_did() {
    for (gpus, fault, kind) in [
        (2, "delay:gpu=1,rate=1,time=1900ms", Kind::NoProgress),
        (2, "delay:gpu=1,rate=1,time=10ms", Kind::SlowGpu),
        (2, "delay:gpu=1,rate=1,time=500ms,action=evict", Kind::SlowGpu),
        (2, "delay:gpu=1,rate=1,time=9s,action=evict", Kind::NoProgress),
        (1, "delay:rate=1,time=1900ms", Kind::NoProgress),
        (1, "delay:rate=1,time=20ms", Kind::SlowGpu),
    ] {
        let summary = stress(failing_on(Kind::SlowGpu), simulator(gpus, &[fault, "jitter"]));
        assert_eq!(found(&summary), [(kind, Some(gpus - 1))], "{fault}\n{summary}");
        assert_eq!(
            (summary.verdict, summary.checks[&Kind::SlowGpu]),
            (Verdict::Fail, Check::Found)
        );
    }
}

#[test]
fn a_card_is_held_to_its_best_peers_when_most_are_sick() {
    let faults = [1, 2, 3].map(|gpu| format!("slow-profile:gpu={gpu},by=100%"));
    let summary = stress(usual(), simulator(4, &faults.each_ref().map(String::as_str)));
    assert_eq!(found(&summary), [1, 2, 3].map(|gpu| (Kind::SlowGpu, Some(gpu))));
    assert_eq!(summary.headline(), "PASS, with 3 warnings; 3 checks not tested");
}

#[test]
fn a_check_that_was_asked_for_and_cannot_be_made_is_refused_or_incomplete() {
    for (builder, advice) in [
        (failing_on(Kind::Drift).duration(SECOND), "--duration of 2.5s"),
        (failing_on(Kind::CorruptOutput), "--verify"),
        (failing_on(Kind::MemoryGrowth), "for inference servers"),
    ] {
        let error = builder.simulation([simulator(1, &[]).build().unwrap()]).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
    for (kind, faults, advice) in [
        (Kind::Throttled, &["no-clock:gpu=1"][..], "no clock readings"),
        (Kind::Ecc, &["no-facts:gpu=1"], "does not report its ECC"),
        (Kind::CapacityShrink, &["leak:by=50%"], "--max-resident"),
        (Kind::MissingGpu, &[], "--expect-gpus"),
    ] {
        let summary = stress(failing_on(kind), simulator(2, faults));
        assert_eq!(found(&summary), [(Kind::Incomplete, None)], "{summary}");
        assert!(summary.findings[0].message.contains(advice), "{summary}");
        assert_eq!((summary.verdict, summary.gpus[1].status), (Verdict::Fail, GpuStatus::Untested));

        let unasked = stress(usual(), simulator(2, faults));
        assert_eq!((unasked.verdict, unasked.checks[&kind]), (Verdict::Pass, Check::NotTested));
        assert!(why(&unasked, kind).contains(advice) && unasked.gpus[1].not_tested.contains(&kind));
    }
}

#[test]
fn one_gpu_of_eight_does_not_pass_a_check_for_the_rest() {
    let faults: Vec<_> = (1..8).map(|gpu| format!("no-facts:gpu={gpu}")).collect();
    let faults: Vec<_> = faults.iter().map(String::as_str).collect();
    let summary = stress(usual().duration(SECOND), simulator(8, &faults));
    let coverage = &summary.coverage[&Kind::Ecc];
    assert_eq!(
        (summary.checks[&Kind::Ecc], coverage.tested, coverage.of),
        (Check::NotTested, 1, 8)
    );
    assert!(summary.to_string().contains("not tested: ecc on 7 of 8 GPUs"), "{summary}");
    assert!(summary.checks.keys().eq(summary.coverage.keys()));
}

#[test]
fn a_run_that_tests_everything_is_a_bare_pass() {
    let builder = ten_seconds().model("cifar_wideresnet16_10", 40).duration(3 * SECOND);
    let summary = stress(
        builder.expect_gpus(2).verify(Verify::default()),
        simulator(2, &[]).cache_pages(100),
    );
    assert!(summary.to_string().ends_with("\nverdict: PASS"), "{summary}");
    assert_eq!(summary.started_at.as_deref(), Some("2026-01-01T00:00:00Z"));
    assert_eq!(summary.version.as_deref(), Some(env!("CARGO_PKG_VERSION")));
}

#[test]
fn interference_that_begins_late_is_told_from_a_card_that_slows() {
    for (fault, kind) in
        [("interference:gpu=1,from=3s", Kind::Interference), ("slow:gpu=1,from=3s", Kind::SlowGpu)]
    {
        let summary = stress(usual(), simulator(2, &[fault, "jitter"]));
        assert_eq!(found(&summary), [(kind, Some(1))], "{summary}");
        let loads = |gpu: usize| summary.gpus[gpu].load.efficiency.unwrap();
        assert!(
            loads(0) > 0.999 && loads(1) > 0.98,
            "only a suspect pauses, and briefly\n{summary}"
        );
    }
    let summary = stress(usual().warmup(Duration::ZERO), simulator(1, &["interference"]));
    assert_eq!(found(&summary), [(Kind::Interference, Some(0))]);
}

#[test]
fn gpus_that_get_no_work_are_untested() {
    let light = |builder: Builder| {
        let builder = builder.model("resnet50_v2", 2);
        simulate(builder, [simulator(8, &[])], OpenLoop::at_rate(20.0).build().unwrap()).0
    };
    let summary = light(ten_seconds());
    let untested = summary.gpus.iter().filter(|gpu| gpu.status == GpuStatus::Untested);
    assert!(untested.clone().all(|gpu| gpu.not_tested.contains(&Kind::SlowGpu)));
    assert_eq!((untested.count(), summary.coverage[&Kind::SlowGpu].tested), (6, 2));
    assert_eq!(summary.checks[&Kind::ActionErrors], Check::NotTested);
    assert!(summary.headline().ends_with("; 6 of 8 GPUs untested"), "{summary}");
    assert_eq!(
        found(&light(ten_seconds().severity(Kind::SlowGpu, Severity::Failure))),
        [(Kind::Incomplete, None)]
    );
}

#[test]
fn a_lone_card_counts_as_tested_and_is_said_to_be_alone() {
    let summary = stress(failing_on(Kind::SlowGpu), simulator(1, &["slow-profile"]));
    assert_eq!((summary.verdict, summary.checks[&Kind::SlowGpu]), (Verdict::Pass, Check::Passed));
    assert!(summary.to_string().contains("held only to its own profile"), "{summary}");
}

#[test]
fn a_worker_with_fewer_gpus_than_its_peers_is_a_warning_unless_the_count_was_given() {
    let fleet = |builder: Builder, counts: &[u32]| {
        let workers = counts.iter().map(|&count| simulator(count, &[]));
        simulate(builder.duration(SECOND / 2), workers, Stress::default()).0
    };
    for (builder, verdict) in [
        (usual(), Verdict::Pass),
        (usual().expect_gpus(4), Verdict::Fail),
        (usual().fail_on_warnings(true), Verdict::Fail),
    ] {
        let summary = fleet(builder, &[4, 4, 3]);
        assert_eq!(
            (found(&summary), summary.verdict),
            (vec![(Kind::MissingGpu, Some(3))], verdict)
        );
        assert_eq!(summary.findings[0].worker.as_deref(), Some("sim-2"));
    }
    assert_eq!(fleet(usual(), &[3, 3, 4]).findings.len(), 2);
    assert_eq!(found(&fleet(usual().expect_gpus_of(2, 3), &[4, 4, 3])), []);
    let mixed = fleet(usual(), &[4, 4, 8]);
    assert_eq!((found(&mixed), mixed.checks[&Kind::MissingGpu]), (vec![], Check::NotTested));
}

#[test]
fn a_dead_lane_fails_even_where_timeouts_are_allowed() {
    let lenient = || usual().severity(Kind::Timeout, Severity::Warning);
    for fault in ["action=infer", "action=infer,from=6s", "action=load,from=6s", "action=evict"] {
        let summary = stress(lenient(), simulator(2, &[&format!("hang:gpu=1,{fault}")]));
        assert_eq!(found(&summary), [(Kind::NoProgress, Some(1))], "{fault}\n{summary}");
    }
    let summary = stress(lenient(), simulator(2, &["drop:gpu=1,count=1,from=3s"]));
    assert_eq!((found(&summary), summary.verdict), (vec![(Kind::Timeout, Some(1))], Verdict::Pass));
}

#[test]
fn warnings_can_all_be_made_failures_but_for_those_allowed() {
    let strict = || usual().fail_on_warnings(true);
    assert_eq!(stress(strict(), simulator(2, &["jitter"])).verdict, Verdict::Pass);
    assert_eq!(stress(strict(), simulator(2, &["slow:gpu=1"])).verdict, Verdict::Fail);
    let allowing = strict().severity(Kind::SlowGpu, Severity::Warning);
    assert_eq!(stress(allowing, simulator(2, &["slow:gpu=1"])).verdict, Verdict::Pass);
}

#[test]
fn a_worker_that_runs_equals_in_any_order_is_not_failed() {
    let full = (300, Stress::builder().max_resident(300));
    for (copies, policy) in [full, (40, Stress::builder().max_infers(16).max_loads(8))] {
        let builder = ten_seconds().timeout(SECOND).model("resnet50_v2", copies);
        let summary =
            simulate(builder, [simulator(2, &["shuffle-equals"])], policy.build().unwrap()).0;
        assert_eq!((found(&summary), summary.actions.failed), (vec![], 0), "{summary}");
    }
}

#[test]
fn our_own_backlog_of_inputs_is_not_the_gpus_fault() {
    // The inputs that are outstanding take 4 s to send, and then 16 s, which is over the timeout.
    for bytes_per_second in [10e6, 2.4e6] {
        let builder = Controller::builder().model("cifar_wideresnet16_10", 40).send_inputs(true);
        let workers = [simulator(2, &[]).build().unwrap()];
        let simulation = builder.warmup(SECOND).duration(2 * SECOND).simulation(workers).unwrap();
        let policy = Stress::builder().max_infers(100).batch(16).build().unwrap();
        let (summary, _) = simulation.bandwidth(bytes_per_second).run(policy).unwrap();
        assert_eq!(found(&summary), [(Kind::ControllerBound, None)], "{summary}");
        assert_eq!(summary.actions.sent, summary.actions.succeeded);
    }
}

#[test]
fn a_lane_is_never_more_than_wholly_busy() {
    let tape = Tape::default();
    let builder = ten_seconds().model("sleep_900ms", 2).observer(tape.clone());
    simulate(builder, [simulator(1, &[])], Stress::builder().churn(false).build().unwrap());
    let busiest =
        tape.intervals().iter().filter_map(|interval| interval.infer.efficiency).reduce(f64::max);
    assert_eq!(busiest, Some(1.0));
}
