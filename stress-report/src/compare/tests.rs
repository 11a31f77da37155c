//! Fleets compared GPU by GPU, from runs in virtual time.

use std::time::Duration;

use serde_json::{Value, json};
use stress_controller::{
    Controller,
    policies::{HealthCheck, Level, Stress},
};
use tempfile::TempDir;
use worker_sim::Simulator;

use crate::{Comparison, RunWriter};

/// With a level it is a check.
fn stored(level: Option<Level>, workers: u32, gpus: u32, faults: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let fleet = Simulator::builder().workers(workers).gpus(gpus);
    let fleet = faults.iter().fold(fleet, |fleet, fault| fleet.fault(fault.parse().unwrap()));
    let (fleet, settings) =
        ([fleet.build().unwrap()], json!({"level": level.map(|it| it.to_string())}));
    let builder = Controller::builder().observer(RunWriter::create(&folder, &settings).unwrap());
    match level.map(HealthCheck::new) {
        Some(check) => {
            let check = check.clone().lasting(Duration::from_secs(10)).unwrap_or(check);
            builder.health_check(&check).simulation(fleet).unwrap().run(check).unwrap();
        }
        None => {
            let builder = builder.model("resnet50_v2", 4).interval(Duration::from_millis(250));
            let builder =
                builder.warmup(Duration::from_millis(100)).duration(Duration::from_secs(1));
            builder.simulation(fleet).unwrap().run(Stress::default()).unwrap();
        }
    }
    folder
}

fn passive(workers: u32, gpus: u32, faults: &[&str]) -> TempDir {
    stored(Some(Level::Passive), workers, gpus, faults)
}

fn edited(folder: TempDir, change: impl FnOnce(&mut Value)) -> TempDir {
    let path = folder.path().join("summary.json");
    let mut summary = crate::json::read(&path).unwrap();
    change(&mut summary);
    std::fs::write(path, summary.to_string()).unwrap();
    folder
}

/// `changes` has every heading, each with part of its first line. `worse` is empty if B is not.
#[track_caller]
fn assert_changes(before: &TempDir, after: &TempDir, changes: &[(&str, &str)], worse: &str) {
    let comparison = Comparison::read(before, after, 0.05).unwrap();
    let found = Vec::from_iter(comparison.lines.windows(2).filter(|it| it[0].ends_with("):")));
    let is_as_expected = |(lines, (heading, part)): (&&[String], &(&str, &str))| {
        lines[0] == format!("{heading}:") && lines[1].contains(part)
    };
    assert!(
        found.len() == changes.len() && found.iter().zip(changes).all(is_as_expected),
        "{comparison}"
    );
    assert_eq!(comparison.worse.join(", "), worse, "{comparison}");
}

#[test]
fn a_gpu_that_newly_fails_is_found_though_another_failed_that_way_before() {
    let before = passive(1, 4, &["xid:gpu=0", "xid:gpu=1"]);
    let changes = [
        ("newly bad (1)", "GPU 3 (serial SIM-0-3, bus 0000:13:00.0): xid"),
        ("still bad (1)", "GPU 0 "),
        ("mended (1)", "GPU 1 "),
    ];
    assert_changes(
        &before,
        &passive(1, 4, &["xid:gpu=0", "xid:gpu=3"]),
        &changes,
        "1 GPU newly bad",
    );
}

#[test]
fn a_card_is_followed_by_its_uuid_and_a_new_one_replaces_it() {
    let before = passive(1, 2, &["xid:gpu=0"]);
    let swapped = edited(passive(1, 2, &["xid:gpu=1"]), |summary| {
        summary["gpus"][0]["facts"]["uuid"] = "GPU-sim-0-1".into();
        summary["gpus"][1]["facts"]["uuid"] = "GPU-sim-0-0".into();
    });
    assert_changes(&before, &swapped, &[("still bad (1)", "GPU 1 ")], "");

    let with_new_card =
        |faults| edited(passive(1, 2, faults), |it| it["gpus"][0]["facts"]["uuid"] = "new".into());
    let replaced = ("replaced (1)", "in place of SIM-0-0, which had xid");
    assert_changes(&before, &with_new_card(&[]), &[replaced], "");
    let changes = [("newly bad (1)", "GPU 0 "), replaced];
    assert_changes(&before, &with_new_card(&["xid:gpu=0"]), &changes, "1 GPU newly bad");
}

#[test]
fn a_part_of_a_fleet_is_no_worse_than_the_whole_unless_it_is_slower() {
    let (whole, part) = (stored(None, 4, 2, &[]), stored(None, 1, 2, &[]));
    assert_changes(&whole, &part, &[], "");
    assert_changes(&part, &whole, &[], "");
    // The part was the slow one all along.
    let slow_part = stored(None, 1, 2, &["slow"]);
    let mixed = Comparison::read(stored(None, 4, 2, &["slow:worker=0"]), &slow_part, 0.05).unwrap();
    assert!(!mixed.is_worse(), "{mixed}");
    let slowed = Comparison::read(&whole, &slow_part, 0.05).unwrap();
    assert!(
        ["Infers", "2 GPUs slower"].iter().all(|it| slowed.worse.contains(&it.to_string())),
        "{slowed}"
    );
}

#[test]
fn one_slower_gpu_is_found_where_the_fleets_mean_hides_it_and_jitter_is_not() {
    let before = stored(None, 1, 8, &[]);
    let slower = [(
        "slower (1)",
        "GPU 5 (serial SIM-0-5, bus 0000:15:00.0): Infer device mean 2.73 ms -> 2.95 ms",
    )];
    assert_changes(
        &before,
        &stored(None, 1, 8, &["slow:gpu=5,by=8%,action=infer"]),
        &slower,
        "Infer device p99, Infer e2e p99, 1 GPU slower",
    );
    let jittery = Comparison::read(&before, stored(None, 1, 8, &["jitter:by=90%"]), 0.01).unwrap();
    assert!(!jittery.worse.iter().any(|it| it.ends_with("slower")), "{jittery}");
}

#[test]
fn checks_compare_by_their_rates_and_only_the_same_test_mends_a_card() {
    let check = |faults| stored(Some(Level::Quick), 1, 2, faults);
    let (sound, wrong) = (check(&[]), check(&["wrong-result:gpu=1,test=bf16"]));
    let slower = check(&["slow-test:gpu=1,test=memory,by=8%"]);
    assert_changes(&sound, &slower, &[("slower (1)", "GB/s (-7.4%)")], "1 GPU slower");
    assert_changes(&wrong, &sound, &[("mended (1)", "it had corrupt-output")], "");
    for other in [passive(1, 2, &[]), stored(None, 1, 2, &[])] {
        assert_changes(&wrong, &other, &[("not retested (1)", "it had corrupt-output")], "");
    }
}

#[test]
fn cards_and_workers_that_go_and_come_back_are_named() {
    let (whole, short) = (passive(2, 4, &[]), passive(2, 4, &["missing-gpu:worker=1,gpu=2"]));
    let worse = "a new missing-gpu failure, 1 GPU newly bad";
    assert_changes(&whole, &short, &[("newly bad (1)", "GPU 2: missing-gpu")], worse);
    assert_changes(&short, &whole, &[("mended (1)", "it had missing-gpu")], "");
    // With no peer, only the earlier run shows that one is lacking.
    assert_changes(&whole, &passive(1, 3, &[]), &[("gone (1)", "SIM-0-3")], "1 GPU gone");
    let left_out = [("not retested (1)", "it had xid, and is not in B")];
    assert_changes(&passive(2, 4, &["xid:worker=1,gpu=0"]), &passive(1, 4, &[]), &left_out, "");

    let unreached = edited(passive(2, 4, &["xid:worker=1,gpu=0"]), |summary| {
        summary["gpus"].as_array_mut().unwrap().truncate(4);
        let finding = &mut summary["findings"][0];
        (finding["kind"], finding["gpu"]) = ("missing-worker".into(), Value::Null);
    });
    assert_changes(&unreached, &whole, &[("mended (1)", "now lists 4 GPUs")], "");
    let at_another_port = edited(passive(2, 4, &[]), |summary| {
        (4..8).for_each(|index| summary["gpus"][index]["worker"] = "sim-1:7".into());
    });
    assert_changes(&unreached, &at_another_port, &[("mended (1)", "now lists 4 GPUs")], "");
    let worse = "a new missing-worker failure, 1 GPU newly bad";
    assert_changes(&whole, &unreached, &[("newly bad (1)", "missing-worker")], worse);
}
