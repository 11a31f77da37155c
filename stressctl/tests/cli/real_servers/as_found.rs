//! Set-ups that a plain unload and load would change. The harness compares before and after.

use std::{fs, path::Path};

use super::harness::{Loaded, PROTOCOLS, given, models, stress, stress_unchecked};

const ONCE: &str = "--warmup 0s --cycles 1";

#[test]
#[ignore = "needs KServe"]
fn kserve_gets_infers_only_since_its_unload_is_for_good() {
    for protocol in PROTOCOLS {
        let ran = stress("KSERVE", protocol, "--model m --warmup 0s --duration 2s --verify", 0);
        assert!(ran.has_note("gets Infers only") && ran.has_note("--can-reload"));
        assert!(ran.count("infer") > 0 && ran.count("evict") == 0);
    }
}

#[test]
#[ignore = "needs Triton"]
fn reloads_keep_a_configuration_that_was_overridden() {
    let _tuned = Loaded::overridden("tuned");
    for protocol in PROTOCOLS {
        // Only the override allows this batch.
        let ran = stress("TRITON", protocol, &format!("--model tuned --batch 64 {ONCE}"), 0);
        assert!(ran.count("load") > 0 && ran.count("infer") > 0);
    }
}

#[test]
#[ignore = "needs Triton"]
fn reloads_keep_a_version_that_is_no_longer_the_latest() {
    let _upgraded = Loaded::new("TRITON", "upgraded");
    let folder = Path::new(&given("TRITON", "MODELS")).join("upgraded");
    fs::create_dir(folder.join("2")).unwrap();
    for file in ["model.py", "planted.py"] {
        fs::copy(folder.join("1").join(file), folder.join("2").join(file)).unwrap();
    }
    let mut expected = models("TRITON");
    expected.get_mut("upgraded:1").unwrap()["config"]["version_policy"] =
        serde_json::json!({"specific": {"versions": [1]}});
    let ran = stress_unchecked("TRITON", "URL", &format!("--model upgraded {ONCE}"), 0);
    assert!(ran.has_note("its version_policy now names"));
    assert_eq!(models("TRITON"), expected);
}

#[test]
#[ignore = "needs Triton"]
fn an_ensembles_steps_are_put_back_too() {
    stress("TRITON", "URL", &format!("--model ens {ONCE}"), 0);
    let _step = Loaded::overridden("pre");
    stress("TRITON", "GRPC", &format!("--model ens {ONCE}"), 0);
}

#[test]
#[ignore = "needs Triton"]
fn an_ensemble_outside_the_run_comes_back_with_its_step() {
    let _both = [Loaded::new("TRITON", "pre"), Loaded::new("TRITON", "ens")];
    let ran = stress("TRITON", "URL", &format!("--model pre {ONCE}"), 0);
    assert!(ran.has_note("\"ens\" is out of service"));
}
