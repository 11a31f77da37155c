//! The cards' facts, the burn-in tests, and the four levels of a health check.

use stress_controller::{
    Builder, Controller,
    findings::{Check, Evidence, Kind, NextAction, Severity},
    policies::{HealthCheck, Level, Stress},
    report::{GpuStatus, Summary, Verdict},
};

use crate::support::*;

fn check_with(builder: Builder, check: HealthCheck, gpus: u32, faults: &[&str]) -> Summary {
    simulate(builder.health_check(&check), [simulator(gpus, faults)], check).0
}

fn brief() -> HealthCheck {
    HealthCheck::new(Level::Quick).lasting(15 * SECOND).unwrap()
}

fn check(gpus: u32, faults: &[&str]) -> Summary {
    check_with(Controller::builder(), brief(), gpus, faults)
}

fn passive(gpus: u32, faults: &[&str]) -> Summary {
    let check = HealthCheck::new(Level::Passive);
    simulate(Controller::builder().health_check(&check), [simulator(gpus, faults)], check).0
}

#[track_caller]
fn assert_only(summary: &Summary, kind: Kind, gpu: u32, action: NextAction, says: &str) {
    let report = summary.health_report().to_string();
    assert_eq!(found(summary), [(kind, Some(gpu))], "{report}");
    assert_eq!(summary.findings[0].action, Some(action), "{report}");
    assert!(summary.findings[0].message.contains(says), "{report}");
}

#[test]
fn each_fact_gives_its_finding_in_an_ordinary_run_and_in_a_passive_check() {
    use {Kind::*, NextAction::*};
    for (fault, kind, action, says, needs_load) in [
        ("xid:code=79", Xid, Reboot, "Xid 79", false),
        ("xid:code=48", Xid, ResetGpu, "Xid 48", false),
        ("xid:code=74", Xid, Inspect, "Xid 74", false),
        ("xid:code=13", Xid, Retest, "Xid 13", false),
        ("xid:code=999", Xid, Retest, "Xid 999", false),
        ("needs-reset:from=0s", Xid, ResetGpu, "recovery action reset", false),
        ("ecc:from=0s", Ecc, ResetGpu, "since its driver was loaded", false),
        ("remap-pending:from=0s", Ecc, ResetGpu, "waits to be remapped", false),
        ("remap-failed:from=0s", Ecc, Replace, "could not be remapped", false),
        ("sram-errors:from=0s", Ecc, Replace, "SRAM", false),
        ("power-brake:from=0s", Throttled, Inspect, "hw_power_brake_slowdown", false),
        ("narrow-pcie:from=0s", LinkDegraded, Inspect, "8 of its 16 lanes", false),
        ("slow-pcie:from=0s", LinkDegraded, Inspect, "Gen1 x16 under load", true),
        ("pcie-replays:from=0s", LinkDegraded, Inspect, "at most 8 a minute", true),
        ("nvlink-down:from=0s", LinkDegraded, Inspect, "4 of its 6", false),
        ("power-limit:by=30%", ConfigMismatch, FixSoftware, "210 W", false),
        ("other-driver:worker=0", ConfigMismatch, FixSoftware, "driver is 535.0", false),
        ("other-vbios:worker=0", ConfigMismatch, FixSoftware, "VBIOS", false),
        ("ecc-off:worker=0", ConfigMismatch, FixSoftware, "ECC mode is off", false),
        ("overheat:from=0s", Overheating, Inspect, "104 °C, over its limit of 87", false),
        ("hot-memory:from=0s", Overheating, Inspect, "memory reached 115 °C", false),
        ("corrected-errors:from=0s", Ecc, ResetGpu, "it corrected", false),
        ("retired-pages:from=0s", Ecc, Replace, "63 pages", false),
        ("retirement-pending:from=0s", Ecc, ResetGpu, "waits to be retired", false),
        ("small-memory:worker=0", BelowSpec, Replace, "8,192 MiB", false),
        ("hw-slowdown:from=0s", Throttled, Inspect, "hw_slowdown", false),
        ("no-fabric:from=0s", LinkDegraded, FixSoftware, "never came up", false),
        ("nvlink-errors:from=0s", LinkDegraded, Inspect, "its NVLinks had", false),
        ("lost:from=0s", MissingGpu, Reboot, "GPU-sim-0-1", false),
    ] {
        let fault = format!("{fault},gpu=1");
        let ordinary = stress(
            ten_seconds().model("resnext101_64x4d", 4).duration(6 * SECOND),
            simulator(3, &[&fault]),
        );
        assert_only(&ordinary, kind, 1, action, says);
        let passive = passive(3, &[&fault]);
        if needs_load {
            assert_eq!(found(&passive), []);
        } else {
            assert_only(&passive, kind, 1, action, says);
        }
    }
}

#[test]
fn a_programs_xid_fails_only_with_our_own_work_and_a_harmless_one_is_a_note() {
    let severity = |faults| stress(usual(), simulator(1, faults)).findings[0].severity;
    assert_eq!(severity(&["xid:code=13"]), Severity::Warning);
    assert_eq!(severity(&["xid:code=13", "errors:count=1"]), Severity::Failure);
    let summary = passive(1, &["xid:code=63"]);
    assert!(summary.findings.is_empty() && summary.notes[0].contains("Xid 63"));
}

#[test]
fn facts_that_cannot_be_read_are_not_tested_and_fail_a_passive_check() {
    let summary = stress(usual(), simulator(2, &["no-facts:gpu=1"]));
    for kind in [Kind::Xid, Kind::Ecc, Kind::LinkDegraded, Kind::ConfigMismatch] {
        assert_eq!((summary.checks[&kind], summary.coverage[&kind].tested), (Check::NotTested, 1));
    }
    assert_eq!(found(&passive(2, &["no-facts:gpu=1"])), [(Kind::Incomplete, None); 3]);
}

#[test]
fn a_passive_check_starts_no_work_and_says_so() {
    let summary = passive(2, &[]);
    assert_eq!((summary.verdict, summary.gpus[0].status), (Verdict::Pass, GpuStatus::Pass));
    assert_eq!(summary.load.count + summary.infer.count + summary.infer.errors, 0);
    assert_eq!((summary.checks[&Kind::Xid], &*summary.headline()), (Check::Passed, "PASS"));
    assert_eq!(summary.checks[&Kind::CorruptOutput], Check::NotTested);
    assert!(summary.gpus[0].rates.is_empty() && summary.measured_ns < 1_000_000_000);
}

#[test]
fn sound_cards_pass_every_level_with_their_true_rates() {
    for (level, gpus, seconds) in
        [(Level::Quick, 8, 30), (Level::Standard, 1, 120), (Level::Long, 2, 120)]
    {
        let policy = HealthCheck::new(level).lasting(seconds * SECOND).unwrap();
        let summary = check_with(Controller::builder(), policy, gpus, &["jitter"]);
        let report = summary.health_report().to_string();
        assert_eq!((found(&summary), summary.verdict), (vec![], Verdict::Pass), "{report}");
        for gpu in &summary.gpus {
            for (test, rate) in [("bf16", 100.0), ("memory", 800.0), ("pcie", 12.0)] {
                assert!((gpu.rates[test].value.unwrap() / rate - 1.0).abs() < 0.04, "{report}");
            }
            assert!(gpu.load.count > 200, "churn stood still\n{summary}");
            assert_eq!(gpu.peak_power_w, Some(300.0));
        }
        assert_eq!(summary.headline(), "PASS", "{report}");
    }
}

#[test]
fn a_long_check_steps_the_power() {
    let policy = HealthCheck::new(Level::Long).lasting(120 * SECOND).unwrap();
    let summary = check_with(Controller::builder(), policy.clone(), 1, &[]);
    let is_stepping = |ns| policy.step_at(std::time::Duration::from_nanos(ns)) == "steps in power";
    let readings = summary.gpus[0].readings.iter().filter(|reading| is_stepping(reading.at_ns));
    let watts: Vec<_> = readings.filter_map(|reading| reading.power_w).collect();
    let jumps = watts.windows(2).filter(|pair| (pair[0] - pair[1]).abs() > 200.0);
    assert!(jumps.count() >= 4, "{watts:?}");
}

#[test]
fn a_check_fails_the_one_bad_card_and_says_what_to_do() {
    use {Kind::*, NextAction::*};
    for (fault, kind, action, says) in [
        ("wrong-result:test=fp8", CorruptOutput, Replace, "fp8: SM 17"),
        ("wrong-result:test=memory,rate=1", CorruptOutput, Replace, "address 0x"),
        ("wrong-result:test=pcie", CorruptOutput, Inspect, "pcie"),
        ("wrong-result:test=fp16", CorruptOutput, Replace, "fp16: SM 17"),
        ("wrong-result:test=on-chip", CorruptOutput, Replace, "on-chip: SM 17"),
        ("other-bits:test=functions", CorruptOutput, Replace, "those of 2 like cards"),
        ("slow-test:test=functions", BelowSpec, Inspect, "functions reached 200.0 GOP/s"),
        ("untried-kernel:test=bf16", CorruptOutput, Retest, "may be our fault"),
        ("flip-bit:rate=30%", CorruptOutput, Replace, "checked outputs"),
        ("slow-test:test=tf32", BelowSpec, Inspect, "tf32 reached 25.0 TFLOP/s"),
        ("slow-test:test=pcie", BelowSpec, Inspect, "pcie reached 6.0 GB/s"),
        ("slow-test:test=nvlink,by=900%", BelowSpec, Inspect, "each of GPUs 0, 2"),
        ("slow-test:test=bf16,by=25%", SlowGpu, Inspect, "against 100.0 on like GPUs"),
        ("throttle:by=40%", Throttled, Inspect, "hw_thermal_slowdown"),
        ("slow-pcie:from=0s", LinkDegraded, Inspect, "under load"),
        ("lost:from=5s", MissingGpu, Reboot, "GPU-sim-0-1"),
    ] {
        let mut summary = check(3, &[&format!("{fault},gpu=1")]);
        // The simulator's throttling slows its memory and links as well.
        summary.findings.retain(|found| kind != Throttled || found.kind != BelowSpec);
        assert_only(&summary, kind, 1, action, says);
        let statuses = Vec::from_iter(summary.gpus.iter().map(|gpu| gpu.status));
        assert_eq!(statuses, [GpuStatus::Pass, GpuStatus::Fail, GpuStatus::Pass], "{fault}");
    }
}

#[test]
fn a_wrong_result_says_how_to_work_its_problem_again() {
    let summary = check(1, &["wrong-result:test=fp64-tensor"]);
    assert!(summary.findings[0].remedy.contains("check --tests fp64-tensor --problem-seed 4242"));
}

#[test]
fn two_cards_whose_bits_differ_are_both_tested_again() {
    let summary = check(2, &["other-bits:gpu=1,test=bf16"]);
    assert_eq!(found(&summary), [0, 1].map(|gpu| (Kind::CorruptOutput, Some(gpu))));
    assert!(summary.findings.iter().all(|it| it.action == Some(NextAction::Retest)));
}

#[test]
fn a_card_that_stayed_cool_or_left_an_sm_out_is_untested() {
    let quick = |gpus, faults| {
        check_with(Controller::builder(), HealthCheck::new(Level::Quick), gpus, faults)
    };
    for (fault, says) in [
        (&["low-power:gpu=1"], "only 150 W of 300 W, where like cards reached 100%"),
        (&["unused-sm:gpu=1"], "only 79 of its 80 SMs"),
    ] {
        let summary = quick(2, fault);
        assert_eq!(found(&summary), [(Kind::Incomplete, None)]);
        assert!(summary.findings[0].message.contains(says), "{}", summary.health_report());
        assert_eq!(
            [0, 1].map(|gpu| summary.gpus[gpu].status),
            [GpuStatus::Pass, GpuStatus::Untested]
        );
    }
    let nearly = quick(2, &["low-power:gpu=1,by=20%"]);
    assert_eq!((&*nearly.headline(), nearly.gpus[1].rates["bf16"].power_w), ("PASS", Some(240.0)));
    let report = quick(1, &["low-power"]).health_report().to_string();
    assert!(
        report.contains("under 75% of the power limit") && report.contains("80 of 80 SMs"),
        "{report}"
    );
}

#[test]
fn a_lone_card_is_held_to_its_floor_and_like_cards_that_all_miss_it_doubt_it() {
    let slow = ["slow-test:test=bf16"];
    assert_only(&check(1, &slow), Kind::BelowSpec, 0, NextAction::Inspect, "floor of 75.0");
    let both = check(2, &slow);
    assert_eq!(both.findings.len(), 2);
    assert!(
        both.findings
            .iter()
            .all(|it| it.message.contains("may not suit") && it.action == Some(NextAction::Retest))
    );

    let own = r#"[{"names": ["Simulated V100"], "floors": {"bf16": 40}}]"#;
    let summary = check_with(Controller::builder().floors(own).unwrap(), brief(), 1, &slow);
    assert_eq!((found(&summary), summary.gpus[0].rates["bf16"].floor), (vec![], Some(40.0)));
}

#[test]
fn a_card_may_lack_a_test_only_if_like_cards_do_and_never_that_of_its_memory() {
    let summary = check(2, &["skip-test:test=fp8"]);
    let report = summary.health_report().to_string();
    assert_eq!(summary.headline(), "PASS");
    let alone = check(2, &["skip-test:test=fp8,gpu=1"]);
    assert_eq!(
        (found(&alone), alone.gpus[1].status),
        (vec![(Kind::Incomplete, None)], GpuStatus::Untested)
    );
    assert_eq!(summary.gpus[0].rates["fp8"].value, None);
    assert!(report.contains("fp8 was skipped on 2 GPUs: the card lacks it"), "{report}");
    for fault in ["skip-test:test=memory", "skip-test"] {
        assert_eq!(found(&check(1, &[fault])), [(Kind::Incomplete, None)], "{fault}");
    }
}

#[test]
fn a_busy_card_is_neither_called_slow_nor_passed() {
    let summary = check(2, &["busy:gpu=1"]);
    let report = summary.health_report().to_string();
    assert!(summary.verdict == Verdict::Fail && report.contains("untested (busy)"), "{report}");
    assert!(summary.findings.iter().all(|found| found.kind == Kind::Incomplete), "{report}");
    assert_eq!(summary.gpus[0].status, GpuStatus::Pass);
    assert!(summary.gpus[1].load.count == 0 && report.contains("4242 python"), "{report}");
    let included =
        check_with(Controller::builder(), brief().include_busy(true), 2, &["busy:gpu=1,by=1%"]);
    assert!(included.verdict == Verdict::Pass && included.gpus[1].infer.count > 0);
    assert_eq!(
        check(2, &["busy"]).headline(),
        "FAIL (1 failure); 1 check not tested; 2 of 2 GPUs untested"
    );
    let leftovers = Controller::builder().require("gpu.facts.other_processes=0".parse().unwrap());
    let prolog = check_with(leftovers, HealthCheck::new(Level::Passive), 2, &["busy:gpu=1"]);
    assert_eq!(found(&prolog), [(Kind::Requirement, Some(1))]);
    let ordinary = stress(usual(), simulator(2, &["busy:gpu=1"]));
    assert_eq!((found(&ordinary), ordinary.checks[&Kind::SlowGpu]), (vec![], Check::NotTested));
}

#[test]
fn burn_models_mix_with_churn_and_are_checked_without_verify() {
    for model in ["burn/bf16", "burn/pcie", "burn/nvlink"] {
        for builder in
            [usual().model(model, 40), usual().model(model, 1), ten_seconds().model(model, 40)]
        {
            let summary = stress(builder, simulator(2, &["jitter"]));
            assert_eq!(found(&summary), [], "{model}\n{summary}");
            assert_eq!(summary.checks[&Kind::CorruptOutput], Check::Passed, "{model}\n{summary}");
        }
    }
    let summary = stress(usual().model("burn/bf16", 40), simulator(2, &["wrong-result:gpu=1"]));
    assert_only(&summary, Kind::CorruptOutput, 1, NextAction::Replace, "SM 17");
}

#[test]
fn a_card_that_is_no_longer_listed_is_named() {
    let summary = stress(usual(), simulator(3, &["missing-gpu:gpu=1,from=3s"]));
    assert_eq!(summary.findings[0].evidence["uuid"], Evidence::Text("GPU-sim-0-1".into()));
}

#[test]
fn the_most_copies_that_can_be_asked_for_fit_a_worker() {
    let builder = Controller::builder().model("resnet50_v2", 65_536).duration(SECOND);
    let summary = simulate(builder, [simulator(1, &[])], Stress::default()).0;
    assert_eq!((found(&summary), summary.verdict), (vec![], Verdict::Pass));
}

#[test]
fn what_passes_after_a_moment_is_read_again() {
    for fault in ["hw-slowdown:gpu=1,for=500ms", "nvlink-down:for=4s", "no-fabric:for=9s"] {
        assert_eq!(passive(4, &[fault]).headline(), "PASS", "{fault}");
    }
}

#[test]
fn a_rate_that_falls_late_in_its_step_is_found() {
    use {Kind::*, NextAction::*};
    let quick = |gpus, fault| {
        check_with(Controller::builder(), HealthCheck::new(Level::Quick), gpus, &[fault])
    };
    let summary = quick(4, "slow-test:gpu=1,test=nvlink,by=900%,from=40.5s");
    assert_only(&summary, BelowSpec, 1, Inspect, "nvlink reached");
    assert!(summary.gpus.iter().all(|gpu| gpu.rates["nvlink"].is_low() == (gpu.gpu == 1)));
    let later = quick(4, "slow-test:gpu=1,test=nvlink,by=900%,from=43.5s");
    assert!(found(&later).contains(&(BelowSpec, Some(1))), "{}", later.health_report());
    assert_only(
        &quick(1, "slow-test:test=bf16,from=6s"),
        BelowSpec,
        0,
        Inspect,
        "bf16 reached 50.0",
    );
}

#[test]
fn a_power_cap_excuses_a_low_clock_only_while_it_lasts() {
    let run = |cap| {
        let faults = [cap, "silent-throttle:from=12s"];
        stress(usual().duration(30 * SECOND), simulator(1, &faults)).checks[&Kind::Throttled]
    };
    assert_eq!(
        [run("power-cap:from=4s,for=3s"), run("power-cap:from=12s")],
        [Check::Found, Check::Passed]
    );
}

#[test]
fn a_check_that_tested_too_little_is_incomplete() {
    let standard = HealthCheck::new(Level::Standard).lasting(20 * SECOND).unwrap();
    let held = check_with(Controller::builder(), standard, 1, &["memory-held"]);
    assert!(held.findings[0].message.contains("only 819 of its 16,384 MiB"), "{held}");
    let misspelled = r#"[{"names": ["Simulated V10"], "floors": {"bf16": 400}}]"#;
    let unused = check_with(Controller::builder().floors(misspelled).unwrap(), brief(), 1, &[]);
    for summary in [held, unused] {
        assert_eq!(
            (found(&summary), summary.verdict),
            (vec![(Kind::Incomplete, None)], Verdict::Fail)
        );
    }
    let other_case = r#"[{"names": [" simulated  v100"], "floors": {"bf16": 400}}]"#;
    let summary = check_with(Controller::builder().floors(other_case).unwrap(), brief(), 1, &[]);
    assert_eq!(found(&summary), [(Kind::BelowSpec, Some(0))]);
}

#[test]
fn a_host_that_holds_its_cards_up_is_one_finding_and_no_card_fails() {
    let summary = check(4, &["delay:rate=1,time=30ms"]);
    assert_eq!(found(&summary), [(Kind::Incomplete, None)], "{}", summary.health_report());
    assert!(summary.gpus.iter().all(|gpu| gpu.status == GpuStatus::Untested));
}

#[test]
fn chosen_tests_run_alone_and_any_number_of_a_gpu_can_be_required() {
    let chosen = HealthCheck::new(Level::Quick).only_tests(&["memory", "BF16"]).unwrap();
    assert_eq!(chosen.duration(), 13 * SECOND);
    for (requirement, holds) in [
        ("gpu.peak_temperature_c<85", true),
        ("gpu.peak_temperature_c<40", false),
        ("gpu.facts.ecc_corrected<1000", true),
        ("gpu.rates.bf16.value>700", false),
        ("gpu.rates.bf16.lowest>99", true),
    ] {
        let builder = Controller::builder().require(requirement.parse().unwrap());
        let summary = check_with(builder, chosen.clone(), 1, &[]);
        assert_eq!(
            summary.headline() == "PASS",
            holds,
            "{requirement}\n{}",
            summary.health_report()
        );
        assert!(summary.gpus[0].rates.keys().eq(["bf16", "memory"]));
    }
}

#[test]
fn a_large_fleet_churns_a_group_at_a_time_and_checks_every_card() {
    let (check, tape) =
        (HealthCheck::new(Level::Quick).lasting(10 * SECOND).unwrap(), Tape::default());
    let builder =
        Controller::builder().health_check(&check).interval(SECOND / 4).observer(tape.clone());
    let summary = simulate(builder, [simulator(2, &[]).workers(150)], check).0;
    assert_eq!(summary.headline(), "PASS", "{}", summary.health_report());
    assert!(summary.gpus.iter().all(|gpu| gpu.outputs_checked >= Some(4)));
    let most = tape.intervals().iter().filter_map(|it| it.infer.per_second).fold(0.0, f64::max);
    assert!(most < 45_000.0, "{most}");
}

#[test]
fn short_turns_at_the_links_do_not_overlap() {
    for seconds in [19, 20, 22] {
        let policy = HealthCheck::new(Level::Standard).lasting(seconds * SECOND).unwrap();
        assert_eq!(found(&check_with(Controller::builder(), policy, 8, &[])), [], "{seconds}");
    }
}
