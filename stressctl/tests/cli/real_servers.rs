//! Triton, MLServer and KServe themselves, with planted faults. Each model's load count is part of
//! its fault, so the servers must be fresh:
//!
//! `scripts/servers/with-servers.sh cargo test --test cli real_servers -- --ignored --test-threads 1`

mod as_found;
mod harness;
mod models;

use self::harness::{Loaded, PROTOCOLS, Ran, given, stress};

const PLANTED: &str =
    "--model healthy --model leaky --model levels-off --model slowing --model wrong";

/// MLServer serves nothing while it loads, which is `interference` if enough Infers happen to wait.
/// With one model at a time none does.
fn pacing(server: &str) -> &'static str {
    if server == "MLSERVER" { "--max-resident 0 --max-loads 1" } else { "" }
}

fn finds_what_is_planted(server: &'static str, memory: &str) -> Ran {
    let _healthy = Loaded::new(server, "healthy");
    let flags = format!("{PLANTED} --cycles 7 --verify {memory} {}", pacing(server));
    let ran = stress(server, "URL", &flags, 1);
    assert_eq!(ran.named(), ["corrupt-output wrong", "memory-growth leaky", "drift slowing"]);
    assert_eq!(ran.summary["actions"]["sent"], ran.summary["actions"]["succeeded"]);
    assert_eq!(ran.summary["checks"]["no-progress"], "passed");
    // On Triton each leak is a process, which holds a few megabytes more than the planted 16.
    let leaked = ran.summary["findings"][1]["evidence"]["bytes_per_reload"].as_u64().unwrap();
    assert!((15 << 20..22 << 20).contains(&leaked), "{leaked}");
    let has = |text| ran.report.contains(text);
    assert!(has("Memory after each unload") && has("held by the server"));
    ran
}

#[test]
#[ignore = "needs Triton"]
fn triton_has_its_planted_faults_named() {
    let ran = finds_what_is_planted("TRITON", &format!("--pid {}", given("TRITON", "PID")));
    let mean = |times: &str| ran.summary["models"][3]["infer"][times]["mean"].as_f64().unwrap();
    assert!(4e6 < mean("exec_ns") && mean("exec_ns") < mean("e2e_ns"));
}

#[test]
#[ignore = "needs MLServer"]
fn mlserver_has_its_planted_faults_named() {
    let memory = format!("--metrics {}", given("MLSERVER", "METRICS"));
    assert!(finds_what_is_planted("MLSERVER", &memory).summary["infer"]["exec_ns"].is_null());
}

#[test]
#[ignore = "needs Triton and MLServer"]
fn healthy_models_of_every_datatype_get_no_finding() {
    for server in ["TRITON", "MLSERVER"] {
        let models = format!("--model every-type --model v2+int8 {}", pacing(server));
        let models = format!("{models} --batch 2 --dim-size 3 --verify");
        let flags = format!("{models} --cycles 6 --pid {}", given(server, "PID"));
        let ran = stress(server, "URL", &flags, 0);
        assert_eq!(ran.named(), [""; 0]);
        for kind in ["memory-growth", "corrupt-output", "drift", "no-progress"] {
            assert_eq!(ran.summary["checks"][kind], "passed", "{kind} on {server}");
        }
        let ran = stress(server, "GRPC", &format!("{models} --warmup 0s --cycles 2"), 0);
        assert_eq!(ran.summary["checks"]["corrupt-output"], "passed", "on {server}");
        assert_eq!(ran.summary["infer"]["exec_ns"].is_null(), server == "MLSERVER");
    }
}

#[test]
#[ignore = "needs Triton and MLServer"]
fn open_loop_load_is_served() {
    for (server, protocol) in [("TRITON", "URL"), ("TRITON", "GRPC"), ("MLSERVER", "URL")] {
        let flags = "--model healthy-too --preload --rate 20 --warmup 0s --duration 2s";
        let requests = &stress(server, protocol, flags, 0).summary["requests"];
        assert!(requests["met"].as_u64() > Some(0) && requests["met"] == requests["offered"]);
    }
}

#[test]
#[ignore = "needs Triton"]
fn tritons_metrics_are_read_and_one_cycle_of_them_is_incomplete() {
    let metrics = given("TRITON", "METRICS");
    let flags = format!("--model healthy-too --warmup 0s --cycles 1 --metrics {metrics}");
    let summary = stress("TRITON", "URL", &flags, 1).summary;
    assert!(summary["memory"][0]["samples"][0]["bytes"].as_u64() > Some(0));
    assert_eq!(summary["findings"][0]["kind"], "incomplete");
    assert_eq!(summary["findings"][0]["evidence"]["check"], "memory-growth");
}

#[test]
#[ignore = "needs Triton"]
fn a_triton_without_model_control_gets_infers_only() {
    for protocol in PROTOCOLS {
        let ran = stress("TRITON_FIXED", protocol, "--all-models --warmup 0s --duration 2s", 0);
        assert!(ran.has_note("gets Infers only") && ran.has_note("--model-control-mode"));
        assert!(ran.count("infer") > 0 && ran.count("load") == 0);
    }
}
