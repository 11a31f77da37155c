//! Triton and MLServer themselves, with planted faults. Each model's load count is part of its
//! fault, so the servers must be fresh:
//!
//! `scripts/servers/with-servers.sh cargo test --test cli real_servers -- --ignored --test-threads 1`

use std::process::Command;

use serde_json::Value;

use crate::support::read_json;

const PLANTED: &str =
    "--model healthy --model leaky --model levels-off --model slowing --model wrong";

fn given(server: &str, what: &str) -> String {
    std::env::var(format!("{server}_{what}"))
        .expect("run this under scripts/servers/with-servers.sh")
}

/// The summary and the report of a run that must end with this exit status.
#[track_caller]
fn stress(server: &str, flags: &str, code: i32) -> (Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    command.current_dir(&folder).args(["--out", ".", "--interval", "10s", "--workers"]);
    command.arg(given(server, "URL")).args(flags.split_whitespace());
    let ran = command.timeout(std::time::Duration::from_secs(900)).assert().code(code);
    println!("{}", String::from_utf8_lossy(&ran.get_output().stdout));
    let report = std::fs::read_to_string(folder.path().join("report.html")).unwrap();
    (read_json(folder.path().join("summary.json")), report)
}

fn post(server: &str, path: &str) -> String {
    let url = format!("{}/v2/repository/{path}", given(server, "URL"));
    let output = Command::new("curl")
        .args(["-sf", "--noproxy", "*", "--json", "{}", &url])
        .output()
        .unwrap();
    assert!(output.status.success(), "{url}");
    String::from_utf8(output.stdout).unwrap()
}

fn loaded(server: &str) -> Vec<Value> {
    let index: Vec<Value> = serde_json::from_str(&post(server, "index")).unwrap();
    let held =
        index.iter().filter(|entry| entry["state"].is_string() && entry["state"] != "UNAVAILABLE");
    held.map(|entry| entry["name"].clone()).collect()
}

/// Those that name a model, as `kind model`. MLServer serves nothing while it loads, which is
/// rightly found as interference if enough Infers happen to wait, so that is left out there.
fn named(server: &str, summary: &Value) -> Vec<String> {
    let name = |finding: &Value| {
        Some(format!("{} {}", finding["kind"].as_str()?, finding["model"].as_str()?))
    };
    let is_judged = |finding: &&Value| server != "MLSERVER" || finding["kind"] != "interference";
    summary["findings"].as_array().unwrap().iter().filter(is_judged).filter_map(name).collect()
}

fn finds_what_is_planted(server: &str, memory: &str) -> Value {
    post(server, "models/healthy/load");
    let (summary, report) = stress(server, &format!("{PLANTED} --cycles 7 --verify {memory}"), 1);
    assert_eq!(loaded(server), ["healthy"]);
    post(server, "models/healthy/unload");
    assert_eq!(
        named(server, &summary),
        ["corrupt-output wrong", "memory-growth leaky", "drift slowing"]
    );
    assert_eq!(summary["actions"]["sent"], summary["actions"]["succeeded"]);
    // On Triton each leak is a process, which holds a few megabytes more than the planted 16.
    let leaked = summary["findings"][1]["evidence"]["bytes_per_reload"].as_u64().unwrap();
    assert!((15 << 20..22 << 20).contains(&leaked), "{leaked}");
    assert!(report.contains("Memory after each unload") && report.contains("held by the server"));
    summary
}

#[test]
#[ignore = "needs Triton"]
fn triton_has_its_planted_faults_named() {
    let summary = finds_what_is_planted("TRITON", &format!("--pid {}", given("TRITON", "PID")));
    let mean = |times: &str| summary["models"][3]["infer"][times]["mean"].as_f64().unwrap();
    assert!(4e6 < mean("exec_ns") && mean("exec_ns") < mean("e2e_ns"));
}

#[test]
#[ignore = "needs MLServer"]
fn mlserver_has_its_planted_faults_named() {
    let memory = format!("--metrics {}", given("MLSERVER", "METRICS"));
    assert!(finds_what_is_planted("MLSERVER", &memory)["infer"]["exec_ns"].is_null());
}

#[test]
#[ignore = "needs both servers"]
fn healthy_models_of_every_datatype_get_no_finding() {
    for server in ["TRITON", "MLSERVER"] {
        let models = "--model every-type --model v2+int8 --batch 2 --dim-size 3";
        let flags = format!("{models} --cycles 6 --verify --pid {}", given(server, "PID"));
        let (summary, _) = stress(server, &flags, 0);
        assert_eq!(named(server, &summary), [""; 0]);
        for kind in ["memory-growth", "corrupt-output", "drift"] {
            assert_eq!(summary["checks"][kind], "passed", "{kind} on {server}");
        }
    }
}

#[test]
#[ignore = "needs both servers"]
fn open_loop_load_is_served_and_tritons_metrics_are_read() {
    for server in ["TRITON", "MLSERVER"] {
        let (summary, _) =
            stress(server, "--model healthy-too --preload --rate 20 --duration 3s", 0);
        assert!(summary["requests"]["met"].as_u64() > Some(0));
        assert_eq!(summary["requests"]["met"], summary["requests"]["offered"]);
    }
    let flags = format!(
        "--model healthy-too --warmup 0s --cycles 1 --metrics {}",
        given("TRITON", "METRICS")
    );
    let (summary, _) = stress("TRITON", &flags, 0);
    assert!(summary["memory"][0]["samples"][0]["bytes"].as_u64() > Some(0));
}

#[test]
#[ignore = "needs Triton"]
fn a_triton_without_model_control_gets_infers_only() {
    let (summary, _) = stress("TRITON_FIXED", "--all-models --duration 2s", 0);
    assert!(summary["notes"][0].as_str().unwrap().contains("gets Infers only"));
    assert!(summary["infer"]["count"].as_u64() > Some(0) && summary["load"]["count"] == 0);
}
