//! A stress run and what it stores.

use std::{
    io::Read,
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    support::{read_json, send, stressctl, worker},
    trial_support::wait_for,
};

#[test]
fn a_second_run_against_the_same_worker_passes_too() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(3, &[]));
    for (command, out) in [("", "first"), ("run", "second")] {
        let ran = stressctl(
            folder.path(),
            &format!(
                "{command} --workers {} --warmup 0s --duration 1s --out {out}",
                worker.address()
            ),
        )
        .expect(0);
        assert!(
            ran.stdout.contains("verdict: PASS") && ran.stderr.contains("3 GPUs ready on 1 worker")
        );
        let summary = read_json(folder.path().join(out).join("summary.json"));
        assert_eq!(summary["actions"]["sent"], summary["actions"]["succeeded"]);
        assert_eq!(summary["gpus"][2]["worker"], worker.address().to_string());
    }
}

#[test]
fn with_no_workers_it_stresses_an_embedded_one_and_stores_everything() {
    let folder = tempfile::tempdir().unwrap();
    let ran = stressctl(
        folder.path(),
        "--warmup 0s --duration 1s --interval 250ms --format jsonl --out run --log-actions log.tsv",
    )
    .expect(0);
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(ran.stdout == read("run/intervals.jsonl") && ran.stderr.contains("verdict: PASS"));
    let lines: Vec<Value> =
        ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let summary = read_json(folder.path().join("run/summary.json"));
    assert_eq!(
        (lines.len(), &lines[0]["format"], &lines[0]["settings"]),
        (5, &summary["format"], &summary["settings"])
    );
    assert_eq!(
        lines[1..].iter().map(|line| line["infer"]["count"].as_u64().unwrap()).sum::<u64>(),
        summary["infer"]["count"]
    );
    assert!(
        summary["requests"].is_null()
            && summary["evict"]["exec_ns"].is_null()
            && summary["controller"]["max_rss_bytes"].as_u64() > Some(0)
    );

    let log = read("log.tsv");
    assert_eq!(log.lines().count() as u64, 1 + summary["actions"]["sent"].as_u64().unwrap());
    assert!(
        log.lines().all(|line| line.split('\t').count() == 13)
            && log.contains("\tresnet50_v2\t0\t1\tsucceeded\t")
    );
    assert_eq!(read("run/gpus.csv").lines().count(), 3);
}

#[test]
fn earlier_results_are_replaced_only_when_asked_and_only_by_a_run_that_starts() {
    let folder = tempfile::tempdir().unwrap();
    let read = || {
        ["summary.json", "intervals.jsonl", "log"]
            .map(|name| std::fs::read_to_string(folder.path().join(name)).unwrap())
    };
    let run = "--warmup 0s --duration 1s --out . --log-actions log";
    stressctl(folder.path(), &format!("{run} --model nothing")).expect(3);
    stressctl(folder.path(), run).expect(0);
    let first = read();
    assert!(stressctl(folder.path(), run).expect(2).stderr.contains("--overwrite"));
    stressctl(folder.path(), "--log-actions log").expect(2);
    stressctl(folder.path(), &format!("{run} --overwrite --model nothing")).expect(3);
    assert_eq!(read(), first);
    stressctl(folder.path(), &format!("{run} --overwrite")).expect(0);
    assert!(read()[0] != first[0] && read()[1].lines().count() == 2);
}

#[test]
fn a_gpu_is_outvoted_by_those_of_other_threads() {
    let folder = tempfile::tempdir().unwrap();
    let workers = [worker(1, &[]), worker(1, &["flip-bit:rate=100%"]), worker(1, &[])];
    let names = workers.each_ref().map(|worker| worker.address().to_string());
    let line = "--threads 3 --verify --warmup 0s --copies 2 --cycles 20 --out run --workers";
    stressctl(folder.path(), &format!("{line} {}", names.join(","))).expect(1);
    let summary = read_json(folder.path().join("run/summary.json"));
    let findings = summary["findings"].as_array().unwrap().iter();
    let corrupt = findings.filter(|it| it["kind"] == "corrupt-output").map(|it| &it["worker"]);
    assert_eq!(Vec::from_iter(corrupt), [&names[1]]);
    assert_eq!(summary["actions"]["sent"], summary["actions"]["succeeded"]);
    assert_eq!(summary["settings"]["threads"], "3");
}

#[test]
fn bad_flags_exit_with_2_and_name_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), "a\nb c\n").unwrap();
    for (arguments, expected) in [
        ("--duration 10", "with its unit"),
        ("--interval 0s", "--interval"),
        ("--copies 0", "--copies"),
        ("--threads 0", "from 1 to 256"),
        ("--threads many", "expected auto"),
        ("sweep fanout --threads 2", "a single thread"),
        ("--expect-gpus 2,2", "one for each worker (1)"),
        ("--max-infers 0", "--max-infers"),
        ("--workers 127.0.0.1:1,127.0.0.1:1", "listed twice"),
        ("--workers=", "the list is empty"),
        ("--workers @file", "line 2"),
        ("--out file/inside", "--out: cannot write"),
        ("--require infer.e2e.p98<1ms", "the nearest is"),
        ("--fail-on slow", "there is no kind"),
        ("--fail-on drift --allow drift", "both"),
        ("--no-infer --verify", "need Infers"),
        ("worker-sim --fault slow:gpu=4", "does not exist"),
    ] {
        let ran = stressctl(folder.path(), arguments).expect(2);
        assert!(ran.stderr.contains(expected), "{arguments}: {}", ran.stderr);
    }
}

#[test]
fn a_worker_out_of_reach_stops_the_start_or_is_a_finding() {
    let (folder, sound) = (tempfile::tempdir().unwrap(), worker(1, &[]));
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mute = mute.local_addr().unwrap().to_string();
    let run = format!(
        "--workers {},{mute} --connect-timeout 2s --warmup 0s --duration 1s --out .",
        sound.address()
    );
    assert!(
        stressctl(folder.path(), &run)
            .expect(3)
            .stderr
            .contains(&format!("cannot reach worker {mute}"))
    );
    assert!(
        stressctl(folder.path(), &format!("{run} --ignore-worker-errors --timeout 2s"))
            .expect(1)
            .stderr
            .contains(&format!("missing-worker on {mute}"))
    );
    assert!(
        std::fs::read_to_string(folder.path().join("gpus.csv"))
            .unwrap()
            .contains(&format!("{mute},,fail,missing-worker,"))
    );
}

#[test]
fn a_slow_card_is_named_by_its_serial_and_fails_when_asked() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(2, &["slow:gpu=1"]));
    let run =
        format!("--workers {} --warmup 0s --duration 1s --out . --overwrite", worker.address());
    for (flags, code, status) in [
        ("", 0, "warning"),
        ("--fail-on slow-gpu", 1, "fail"),
        ("--fail-on slow-gpu --slow-threshold 40%", 0, "pass"),
    ] {
        stressctl(folder.path(), &format!("{run} {flags}")).expect(code);
        let csv = std::fs::read_to_string(folder.path().join("gpus.csv")).unwrap();
        assert!(
            csv.lines()
                .any(|row| row.contains(&format!(",1,{status},")) && row.contains("SIM-0-1")),
            "{csv}"
        );
    }
}

#[test]
fn each_worker_can_be_held_to_its_own_count_of_gpus() {
    let (folder, workers) = (tempfile::tempdir().unwrap(), [worker(1, &[]), worker(3, &[])]);
    let [small, large] = workers.each_ref().map(|worker| worker.address().to_string());
    let run = format!("--workers {small},{large} --warmup 0s --duration 1s --out . --overwrite");
    for (counts, stored, short) in [
        ("1,3", json!([1, 3]), None),
        ("1,4", json!([1, 4]), Some(&large)),
        ("2", json!(2), Some(&small)),
    ] {
        let ran = stressctl(folder.path(), &format!("{run} --expect-gpus {counts}"));
        let stderr = ran.expect(short.is_some().into()).stderr;
        assert!(short.is_none_or(|worker| stderr.contains(&format!("missing-gpu on {worker}"))));
        assert_eq!(
            read_json(folder.path().join("summary.json"))["settings"]["expect-gpus"],
            stored
        );
    }
}

/// A run whose first interval has been printed, with nobody reading any further.
fn under_way(folder: &Path, flags: &str) -> Child {
    // The tests themselves may be run under `nohup`.
    under_way_in(&["env", "--default-signal=HUP"], folder, flags)
}

fn under_way_in(wrapper: &[&str], folder: &Path, flags: &str) -> Child {
    let mut command = Command::new(wrapper[0]);
    command
        .args(&wrapper[1..])
        .arg(env!("CARGO_BIN_EXE_stressctl"))
        .current_dir(folder)
        .args(["--warmup", "0s", "--out", ".", "--overwrite"])
        .args(flags.split(' '));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn an_interrupt_drains_and_gives_the_verdict() {
    let folder = tempfile::tempdir().unwrap();
    for (duration, signals, code, verdict) in [
        ("forever", &[Signal::SIGINT][..], 0, "pass"),
        ("2m", &[Signal::SIGTERM], 1, "fail"),
        ("forever", &[Signal::SIGHUP], 0, "pass"),
        // Two at once, as from `timeout`, are one request.
        (
            "forever",
            &[Signal::SIGSTOP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGCONT],
            0,
            "pass",
        ),
    ] {
        let child = under_way(folder.path(), &format!("--duration {duration}"));
        signals.iter().for_each(|&signal| send(child.id(), signal));
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(code));
        let summary = read_json(folder.path().join("summary.json"));
        assert_eq!(
            (summary["verdict"].as_str(), &summary["actions"]["sent"]),
            (Some(verdict), &summary["actions"]["succeeded"])
        );
    }
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let child = under_way_in(&["nohup"], folder.path(), "--duration 3s");
    send(child.id(), Signal::SIGHUP);
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(0), "it was cut short");
}

#[test]
fn a_second_interrupt_does_not_wait_for_the_drain() {
    let (folder, hung) = (tempfile::tempdir().unwrap(), worker(1, &["hang"]));
    let mut child = under_way(folder.path(), &format!("--workers {} --timeout 2m", hung.address()));
    send(child.id(), Signal::SIGINT);
    wait_for("the exit", || {
        send(child.id(), Signal::SIGTERM);
        child.try_wait().unwrap().is_some()
    });
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(1));
    assert!(!folder.path().join("summary.json").exists());
}

#[test]
fn a_stdout_that_is_closed_or_never_read_does_not_hold_up_the_run() {
    let folder = tempfile::tempdir().unwrap();
    for closes in [true, false] {
        // Several times what a pipe holds.
        let mut child = under_way(folder.path(), "--duration 2s --interval 10ms --format jsonl");
        child.stdout.take_if(|_| closes);
        assert_eq!(child.wait().unwrap().code(), Some(0));
        assert_eq!(
            std::fs::read_to_string(folder.path().join("intervals.jsonl")).unwrap().lines().count(),
            201
        );
    }
}
