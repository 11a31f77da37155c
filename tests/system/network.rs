//! Ports, and the tests that join cards and nodes.

use stress_controller::{
    Builder, Controller, Threads,
    findings::{Finding, Kind, NextAction},
    merge::{EndedRun, evidence_json},
    policies::{HealthCheck, Level},
    report::{GpuStatus, Summary},
};

use crate::support::*;

fn only(level: Level, tests: &[&str]) -> HealthCheck {
    HealthCheck::new(level).only_tests(tests).unwrap()
}

fn run(builder: Builder, check: HealthCheck, nodes: u32, faults: &[&str]) -> Summary {
    simulate(builder.health_check(&check), [simulator(4, faults).workers(nodes)], check).0
}

fn joined(nodes: u32, faults: &[&str]) -> Summary {
    run(Controller::builder(), only(Level::Quick, &["allreduce", "network"]), nodes, faults)
}

fn stored(summary: Summary) -> EndedRun {
    let json = evidence_json(&summary).unwrap().to_owned();
    EndedRun::new("first".into(), summary, &json).unwrap()
}

fn line(it: &Finding) -> String {
    let gpu = it.gpu.map(|gpu| format!(" GPU {gpu}")).unwrap_or_default();
    let worker = it.worker.as_deref().unwrap_or("fleet");
    format!("{worker}{gpu} {} {}: {}", it.kind, it.action.unwrap(), it.message)
}

/// There is one finding for each of these, whose line begins with it.
#[track_caller]
fn assert_says(summary: &Summary, expected: &[&str]) {
    let mut lines = Vec::from_iter(summary.findings.iter().map(line));
    lines.sort();
    let agree = lines.iter().zip(expected).all(|(line, start)| line.starts_with(start));
    assert!(agree && lines.len() == expected.len(), "{lines:#?}");
}

fn not_passed(summary: &Summary) -> Vec<&str> {
    let bad = summary.gpus.iter().filter(|gpu| gpu.status != GpuStatus::Pass);
    let mut workers = Vec::from_iter(bad.map(|gpu| &*gpu.worker));
    workers.dedup();
    workers
}

#[test]
fn a_passive_check_names_the_port_or_the_setting() {
    let passive =
        |nodes, faults| run(Controller::builder(), HealthCheck::new(Level::Passive), nodes, faults);
    for (faults, says) in [
        (
            &["port-down:worker=1,gpu=3"],
            "link-degraded inspect: its port mlx5_3 is down, and is active on 2 of 3",
        ),
        (
            &["slow-port:worker=1,gpu=3"],
            "link-degraded inspect: its port mlx5_3 runs at 100 Gb/s of 400",
        ),
        (
            &["narrow-port:worker=1,gpu=3"],
            "link-degraded inspect: its port mlx5_3 has a PCIe link of Gen5 x8",
        ),
        (
            &["iommu:worker=1"],
            "config-mismatch fix-software: its IOMMU is translated, against passthrough",
        ),
        (
            &["no-gpudirect:worker=1"],
            "config-mismatch fix-software: its GPUDirect RDMA is unavailable",
        ),
    ] {
        let summary = passive(3, faults);
        assert_says(&summary, &[&format!("sim-1 {says}")]);
        assert_eq!(summary.findings[0].port.as_deref(), says.contains("port").then_some("mlx5_3"));
    }
    let unused = passive(3, &["port-down:gpu=3"]);
    assert_eq!(unused.headline(), "PASS");
    assert_eq!(
        unused.notes,
        ["3 nodes: 3 of 4 RDMA ports active, IOMMU passthrough, GPUDirect peermem"]
    );
}

#[test]
fn a_port_is_held_to_its_own_past_and_to_a_baseline() {
    for (fault, says) in [
        ("port-errors:gpu=1", "counted 1"),
        ("port-flaps:gpu=1", "went down 2 times"),
        ("port-down:gpu=1,from=3s,for=3s", "went down 1 time"),
        ("port-down:gpu=1,from=3s", "was active earlier in the run, and now is down"),
        ("slow-port:gpu=1,from=3s", "runs at 100 Gb/s of 400"),
    ] {
        let summary = run(
            Controller::builder(),
            only(Level::Quick, &["bf16"]).lasting(12 * SECOND).unwrap(),
            1,
            &[fault],
        );
        assert_says(&summary, &[&format!("sim-0 link-degraded inspect: its port mlx5_1 {says}")]);
    }
    let passive = |builder, faults| run(builder, HealthCheck::new(Level::Passive), 1, faults);
    let good = stored(passive(Controller::builder().observer(Tape::default()), &[]));
    for faults in [&["port-down:gpu=1"], &["slow-port:gpu=1"]] {
        assert_eq!(passive(Controller::builder(), faults).headline(), "PASS");
        let held = passive(Controller::builder().baseline(&good).unwrap(), faults);
        assert_says(&held, &["sim-0 link-degraded inspect: its port mlx5_1"]);
    }
}

#[test]
fn each_level_adds_its_test_and_a_sound_fleet_passes() {
    for (level, has_network, has_fleet) in
        [(Level::Quick, false, false), (Level::Standard, true, false), (Level::Long, true, true)]
    {
        let check = HealthCheck::new(level).lasting(40 * SECOND).unwrap();
        let summary = simulate(
            Controller::builder().health_check(&check),
            [simulator(2, &[]).workers(3)],
            check,
        )
        .0;
        let report = summary.health_report().to_string();
        assert_eq!(summary.headline(), "PASS", "{report}");
        for gpu in &summary.gpus {
            let rate = |test| gpu.rates.get(test).and_then(|rate| rate.value);
            assert_eq!(
                (rate("allreduce"), rate("network")),
                (Some(120.0), has_network.then_some(40.0))
            );
        }
        assert_eq!(
            report.contains("network: 8 bytes took 30.0 us, over IB"),
            has_network,
            "{report}"
        );
        assert_eq!(
            report.contains("over 3 nodes at once reached 40.0 GB/s"),
            has_fleet,
            "{report}"
        );
    }
}

#[test]
fn the_bad_node_is_named_and_its_partners_pass() {
    for (fault, says) in [
        (
            "slow-port:gpu=3",
            " below-spec inspect: all-reduce at 10.0 GB/s with each of 3 partners, against 40.0; card by card, only through GPU 3 (mlx5_3); its port mlx5_3 runs at 100 Gb/s of 400",
        ),
        (
            "slow-test:test=network",
            " below-spec inspect: all-reduce at 20.0 GB/s with each of 3 partners, against 40.0",
        ),
        (
            "hung-test:test=network",
            " link-degraded inspect: all-reduce failed with each of 3 partners: it hung",
        ),
        (
            "wrong-result:test=network,rate=1",
            " corrupt-output inspect: all-reduce gave wrong sums with each of 3",
        ),
        (
            "wrong-result:test=network",
            " corrupt-output inspect: all-reduce gave wrong sums with sim-",
        ),
        ("sockets:", " link-degraded fix-software: NCCL fell back to sockets"),
        (
            "slow-test:test=allreduce",
            " below-spec inspect: all-reduce at 60.0 GB/s over its 4 cards, against 120",
        ),
        (
            "hung-test:test=allreduce",
            " link-degraded inspect: all-reduce failed over its 4 cards: it hung",
        ),
        (
            "wrong-result:test=allreduce,gpu=2",
            " GPU 2 corrupt-output inspect: all-reduce gave wrong sums",
        ),
    ] {
        let summary = joined(7, &[&format!("{fault},worker=4")]);
        assert_says(&summary, &[&format!("sim-4{says}")]);
        assert_eq!(not_passed(&summary), ["sim-4"], "{fault}");
    }
}

#[test]
fn what_cannot_be_told_is_said_and_fails_no_card() {
    let two = joined(2, &["slow-test:test=network,worker=1"]);
    let slow = "below-spec retest: all-reduce at 20.0 GB/s with";
    assert_says(
        &two,
        &[
            &format!("sim-0 {slow} sim-1, under its floor of 30.0; it cannot be told"),
            &format!("sim-1 {slow}"),
        ],
    );
    assert!(two.gpus.iter().all(|gpu| gpu.status == GpuStatus::Untested));
    let with_port = joined(2, &["slow-port:gpu=0,worker=1"]);
    assert_says(&with_port, &["sim-1 below-spec inspect: all-reduce at 10.0 GB/s with sim-0"]);

    let switch =
        joined(9, &["slow-uplink:worker=0", "slow-uplink:worker=1", "slow-uplink:worker=2"]);
    assert_says(
        &switch,
        &[
            "fleet below-spec inspect: all-reduce at 10.0 GB/s in every pair across the groups (sim-0, sim-1, sim-2) and",
        ],
    );
    assert_eq!(not_passed(&switch), [""; 0]);

    for fault in [
        "hung-test:test=network",
        "slow-test:test=allreduce",
        "sockets",
        "wrong-result:test=network,rate=1",
    ] {
        let alike = joined(4, &[fault]);
        let says_retest = |it: &Finding| {
            it.action == Some(NextAction::Retest) && it.message.contains("all 4 like")
        };
        assert!(
            alike.findings.len() == 4 && alike.findings.iter().all(says_retest),
            "{}",
            alike.health_report()
        );
    }
}

#[test]
fn a_node_that_drops_out_or_lacks_nccl_costs_no_other_its_verdict() {
    for fault in [
        "freeze:worker=2,from=700ms",
        "skip-test:worker=2,test=network",
        "lost:worker=2,gpu=0,from=700ms",
    ] {
        let summary = joined(5, &[fault]);
        assert_eq!(not_passed(&summary), ["sim-2"], "{}", summary.health_report());
    }
    let none = run(
        Controller::builder(),
        only(Level::Quick, &["bf16", "network"]),
        2,
        &["skip-test:test=network"],
    );
    assert_eq!(none.headline(), "PASS; 1 check not tested");
    assert_eq!(found(&joined(2, &["skip-test"])), [(Kind::Incomplete, None)]);
}

#[test]
fn a_large_fleet_takes_no_longer_and_threads_change_nothing() {
    let faults = [
        "slow-port:worker=7,gpu=1",
        "wrong-result:worker=6,test=network,rate=1",
        "hung-test:worker=2,test=network",
    ];
    let check = |nodes, threads| {
        let builder = Controller::builder().threads(Threads::Count(threads)).timeout(SECOND);
        run(builder, only(Level::Quick, &["network"]), nodes, &faults)
    };
    let [small, large, threaded] = [check(12, 1), check(100, 1), check(12, 3)];
    assert_eq!(not_passed(&large), ["sim-2", "sim-6", "sim-7"]);
    assert!(large.measured_ns <= small.measured_ns);
    assert_eq!(threaded.findings, small.findings);
}

#[test]
fn a_starved_switch_shows_only_when_all_cards_copy() {
    let faults = ["slow-test:worker=1,gpu=2,test=host-copies"];
    let low = r#"[{"names": ["Simulated V100"], "floors": {"host-copies": 1}}]"#;
    let summary = run(
        Controller::builder().floors(low).unwrap(),
        only(Level::Quick, &["pcie", "host-copies"]),
        3,
        &faults,
    );
    assert_says(
        &summary,
        &[
            "sim-1 GPU 2 below-spec inspect: with all cards copying at once it reached 3.0 GB/s, against 6.0",
        ],
    );
}

#[test]
fn a_retest_borrows_partners_and_clears_a_node_only_by_trying_it() {
    let (check, fault) =
        (only(Level::Quick, &["bf16", "network"]), "slow-test:worker=0,test=network");
    let first = run(Controller::builder().observer(Tape::default()), check.clone(), 6, &[fault]);
    let retest = |nodes: u32, faults| {
        let builder = Controller::builder().partners((1..nodes).map(|it| format!("sim-{it}")));
        run(builder.retest(stored(first.clone()), None).0, check.clone(), nodes, faults)
    };
    // A partner's own cards are not tested again.
    let mended = retest(3, &["wrong-result:worker=1,test=bf16"]);
    assert_eq!(
        (&*mended.headline(), mended.gpus.len()),
        ("PASS", 24),
        "{}",
        mended.health_report()
    );
    let faults = [fault];
    for still_bad in
        [retest(3, &faults), retest(1, &[]), retest(3, &["skip-test:worker=0,test=network"])]
    {
        assert_eq!(not_passed(&still_bad), ["sim-0"], "{}", still_bad.health_report());
        assert_eq!(found(&still_bad), [(Kind::BelowSpec, None)]);
    }
}
