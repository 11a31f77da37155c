//! `--retest`: a bad card stays bad until it passes the same test.

use std::{fs, path::Path};

use serde_json::{Value, json};
use worker_sim::{Server, Simulator};

use crate::{support::*, trial_support::*};

/// Each test has loopback addresses of its own, so that a worker can come back on the same port.
fn node(address: &str, gpus: u32, faults: &[&str]) -> Server {
    let builder = Simulator::builder().gpus(gpus);
    let builder = faults.iter().fold(builder, |it, fault| it.fault(fault.parse().unwrap()));
    builder.build().unwrap().listen(address).unwrap()
}

fn replaced(old: Server, gpus: u32, faults: &[&str]) -> Server {
    let address = old.address().to_string();
    drop(old);
    node(&address, gpus, faults)
}

fn summary(folder: &Path, run: &str) -> Value {
    read_json(folder.join(run).join("summary.json"))
}

#[test]
fn a_slow_node_is_held_to_the_first_runs_peers_until_it_is_mended() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| stressctl(folder.path(), line);
    let sound = [worker(2, &[]), worker(2, &[])];
    let slow = node("127.0.23.1:0", 2, &["slow-test:test=bf16,by=25%"]);
    let [a, b, c] = [&sound[0], &sound[1], &slow].map(Server::address);
    run(&format!("check --tests bf16 --workers {a},{b},{c} --out first")).expect(1);
    run("check --retest first --out second").expect(1);
    let second = summary(folder.path(), "second");
    assert_eq!(blamed(&second), format!("slow-gpu {c}, slow-gpu {c}"));
    assert_eq!(second["settings"]["workers"], json!([c]));
    assert_eq!(second["settings"]["tests"], json!(["bf16"]));
    let compared = run("compare first second").stdout;
    assert!(compared.contains("still bad (2)") && !compared.contains("mended"), "{compared}");

    let _mended = replaced(slow, 2, &[]);
    run("check --retest second --out third").expect(0);
    let third = summary(folder.path(), "third");
    assert_eq!(statuses(&third).matches(" pass").count(), 6);
    assert_eq!(third["gpus"][0]["tested_at"], summary(folder.path(), "first")["started_at"]);
    assert_has(&run("compare first third").stdout, &["mended (2)"]);
    assert_has(&run("check --retest third").expect(0).stderr, &["nothing to test again"]);
}

#[test]
fn floors_are_inherited_and_a_looser_retest_clears_nothing() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(1, &[]));
    let run = |line: &str| stressctl(folder.path(), line);
    run(&format!("check --level passive --workers {} --out look", worker.address())).expect(0);
    let name = &summary(folder.path(), "look")["gpus"][0]["facts"]["name"];
    for (file, floor) in [("high", 1e6), ("low", 1.0)] {
        let floors = json!([{"names": [name], "floors": {"bf16": floor}}]);
        fs::write(folder.path().join(file), floors.to_string()).unwrap();
    }
    run(&format!("check --tests bf16 --floors high --workers {} --out first", worker.address()))
        .expect(1);
    fs::remove_file(folder.path().join("high")).unwrap();
    assert_has(&run("check --retest first").expect(1).stdout, &["FAILURE below-spec"]);
    for flags in ["--floors low", "--level passive", "--allow below-spec"] {
        let ran = run(&format!("check --retest first {flags} --out again --overwrite")).expect(1);
        assert_has(&ran.stdout, &["FAILURE below-spec", "this retest clears nothing"]);
        assert_eq!(
            summary(folder.path(), "again")["settings"],
            summary(folder.path(), "first")["settings"]
        );
    }
}

#[test]
fn a_node_that_comes_back_is_held_to_the_count_and_the_driver_of_its_fleet() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| stressctl(folder.path(), line);
    let sound = [worker(8, &[]), worker(8, &[])];
    let down = node("127.0.23.2:0", 8, &[]).address().to_string();
    let workers = format!("{},{},{down}", sound[0].address(), sound[1].address());
    let flags =
        "--expect-gpus 8 --fail-on config-mismatch --ignore-worker-errors --connect-timeout 3s";
    run(&format!("check --level passive {flags} --workers {workers} --out first")).expect(1);

    let short = node(&down, 7, &[]);
    for flags in ["", "--expect-gpus 7"] {
        run(&format!("check --retest first --out second --overwrite {flags}")).expect(1);
        assert_eq!(blamed(&summary(folder.path(), "second")), format!("missing-gpu {down}"));
    }
    let unlike = replaced(short, 8, &["other-driver"]);
    assert_has(
        &run("check --retest second --out third").expect(1).stdout,
        &["FAILURE config-mismatch"],
    );
    let _mended = replaced(unlike, 8, &[]);
    run("check --retest third").expect(0);
}

#[test]
fn a_stress_run_passes_its_verification_on() {
    let (folder, sound, sick) =
        (tempfile::tempdir().unwrap(), worker(2, &[]), worker(1, &["flip-bit:rate=100%"]));
    let run = |line: &str| stressctl(folder.path(), line);
    let workers = format!("{},{}", sound.address(), sick.address());
    run(&format!("--workers {workers} --verify --copies 2 --warmup 0s --duration 2s --out first"))
        .expect(1);
    for retest in
        ["--retest first", "--retest first --verify=false", "check --level passive --retest first"]
    {
        assert_has(&run(retest).expect(1).stdout, &["FAILURE corrupt-output"]);
    }
}

#[test]
fn the_simulator_never_stands_in_for_cards_that_were_not_named() {
    let (folder, sick) = (tempfile::tempdir().unwrap(), worker(1, &["xid"]));
    let run = |line: &str| stressctl(folder.path(), line);
    run(&format!("check --level passive --workers {} --out own", sick.address())).expect(1);
    // As a check of another machine's own cards stores it.
    fs::remove_file(folder.path().join("own/intervals.jsonl")).unwrap();
    let mut stored = summary(folder.path(), "own");
    stored["settings"]["workers"] = json!([]);
    fs::write(folder.path().join("own/summary.json"), stored.to_string()).unwrap();
    fs::write(folder.path().join("empty.toml"), "workers = []").unwrap();
    for (line, complaint) in [
        ("--retest own", "had no --workers"),
        ("search --slo 1s --retest own", "had no --workers"),
        ("check --retest own", "not of this machine's cards"),
        ("--config own/summary.json", "lists no workers"),
        ("--config empty.toml", "lists no workers"),
        ("check --config empty.toml", "lists no workers"),
    ] {
        assert_has(&run(line).expect(2).stderr, &[complaint]);
    }
}
