//! Models that are more than a function from one tensor to another.

use std::fs;

use super::harness::{Loaded, PROTOCOLS, ask, given, stress};

const BRIEFLY: &str = "--warmup 0s --duration 2s";

/// A file with one request, and the flag that names it.
fn input(datatype: &str, values: &[f32]) -> (tempfile::NamedTempFile, String) {
    let (file, name) = (tempfile::NamedTempFile::new().unwrap(), format!("in_{datatype}"));
    let tensor = serde_json::json!(
        {"name": name, "datatype": datatype, "shape": [1, values.len()], "data": values}
    );
    fs::write(&file, format!(r#"{{"inputs": [{tensor}]}}"#)).unwrap();
    let flag = format!("--input {}", file.path().display());
    (file, flag)
}

#[test]
#[ignore = "needs Triton"]
fn a_step_that_leaks_is_found_through_its_ensemble() {
    let flags =
        format!("--model leaky-ens --warmup 0s --cycles 7 --pid {}", given("TRITON", "PID"));
    assert_eq!(stress("TRITON", "GRPC", &flags, 1).named(), ["memory-growth leaky-ens"]);
}

#[test]
#[ignore = "needs Triton"]
fn an_ensemble_and_its_step_can_share_a_run() {
    let ran = stress("TRITON", "URL", "--model ens --model pre --warmup 0s --cycles 2", 0);
    assert_eq!(ran.summary["actions"]["sent"], ran.summary["actions"]["succeeded"]);
    assert!(ran.has_note("loaded one at a time"));
}

#[test]
#[ignore = "needs Triton"]
fn a_response_cache_is_missed_and_a_model_that_never_ran_is_not_tested() {
    let _cached = Loaded::new("TRITON", "cached");
    let infer = &stress("TRITON", "URL", BRIEFLY, 0).summary["infer"];
    assert_eq!(infer["cache_hit_rate"], 0.0);
    // The model takes 20 ms.
    assert!(infer["per_second"].as_f64().unwrap() <= 50.0);

    let (_file, same_again) = input("FP32", &[0.5; 16]);
    let ran = stress("TRITON", "GRPC", &format!("{same_again} {BRIEFLY}"), 1);
    assert_eq!(ran.named(), ["incomplete cached"]);
    assert!(ran.summary["models"][0]["infer"]["cache_hit_rate"].as_f64() > Some(0.9));
    assert!(ran.printed.contains("response cache: it answered"));

    let _ensemble = Loaded::new("TRITON", "cached-ens");
    let flags = format!("--model cached-ens --no-churn {same_again} {BRIEFLY}");
    assert_eq!(stress("TRITON", "URL", &flags, 1).named(), ["incomplete cached-ens"]);
}

#[test]
#[ignore = "needs Triton"]
fn sequences_and_optional_inputs_need_no_flag_and_a_decoupled_model_is_left_out() {
    let _all = ["decoupled", "optional", "sequence"].map(|name| Loaded::new("TRITON", name));
    for protocol in PROTOCOLS {
        let ran = stress("TRITON", protocol, &format!("--max-infers 12 --verify {BRIEFLY}"), 0);
        assert!(ran.has_note("left out: {\"decoupled\"}"));
        for (index, name) in ["optional", "sequence"].into_iter().enumerate() {
            let model = &ran.summary["models"][index];
            assert!(model["name"] == name && model["infer"]["count"].as_u64() > Some(0));
        }
    }
    assert!(stress("TRITON", "URL", "--model decoupled", 3).printed.contains("it is decoupled"));
}

#[test]
#[ignore = "needs Triton"]
fn sample_requests_may_hold_fp16() {
    let (_half, (_file, flag)) = (Loaded::new("TRITON", "half"), input("FP16", &[0.5, -2.0]));
    for protocol in PROTOCOLS {
        assert!(stress("TRITON", protocol, &format!("{flag} {BRIEFLY}"), 0).count("infer") > 0);
    }
}

#[test]
#[ignore = "needs Triton"]
fn a_version_can_be_chosen() {
    let _twice = Loaded::new("TRITON", "twice");
    let served = |version: u32| {
        let statistics = ask("TRITON", &format!("models/twice/versions/{version}/stats"), None);
        statistics["model_stats"][0]["inference_count"].as_u64().unwrap()
    };
    for protocol in PROTOCOLS {
        let before = served(1);
        stress("TRITON", protocol, "--model twice:1 --no-churn --warmup 0s --duration 1s", 0);
        assert!(served(1) > before && served(2) == 0);
    }
    stress("TRITON", "URL", "--model twice:1 --model twice:2 --warmup 0s --cycles 1", 0);
    assert!(stress("TRITON", "URL", "--model twice:3", 3).printed.contains("twice:3"));
}
