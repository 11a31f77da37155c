//! What each server's loads and unloads can show, and what they must not do to it.

use serde_json::{Value, json};

use super::{
    churn,
    mock::{Like, Mock},
};

fn telling(about: Value, like: Like, models: &[&str]) -> Mock {
    let mock = Mock::start(like, models);
    mock.state().about = Some(about);
    mock
}

#[test]
fn a_load_that_hangs_is_tried_once_while_the_others_have_their_cycles() {
    let mock = Mock::start(Like::Router, &["a", "-b", "-damaged"]);
    let ran = churn(&mock, "--model a --model b --model damaged --cycles 4 --load-timeout 2s", 1);
    ran.assert_fails("no-progress", "the load of \"damaged\" did not end");
    let loads = mock.state().loads.clone();
    assert!(loads["damaged"] == 1 && loads["b"] >= 4, "{loads:?}");
    assert!(ran.printed.contains("\"damaged\" is given up"), "{}", ran.printed);
}

#[test]
fn a_router_is_given_no_more_models_than_it_has_room_for() {
    for flags in ["--cycles 2", "--rate 5 --duration 2s", "--no-churn --duration 2s"] {
        let mock = telling(json!({"max_instances": 1}), Like::Router, &["-a", "-b"]);
        let ran = churn(&mock, &format!("--model a --model b {flags}"), 0);
        assert!(ran.figure("tokens.answers") > 0.0, "{flags}");
        assert_eq!(mock.state().loads.len(), if flags.contains("no-churn") { 1 } else { 2 });
    }
}

#[test]
fn no_server_is_put_to_sleep_that_would_not_or_could_die_of_it() {
    let without_sleep_mode = json!({"vllm_config": {"model_config": {"enable_sleep_mode": false}}});
    let old = json!({"version": "0.5.23", "enable_memory_saver": true});
    for (about, like, advice) in [
        (without_sleep_mode, Like::VllmInDevelopment, "a vLLM that has --enable-sleep-mode"),
        (old, Like::Sglang, "SGLang 1.0 or later"),
    ] {
        let mock = telling(about, like, &["base"]);
        let ran = churn(&mock, "--model base --duration 2s", 0);
        assert!(ran.printed.contains(advice) && mock.state().sleeps.is_empty(), "{}", ran.printed);
    }
}

#[test]
fn the_memory_on_vllms_page_clears_nothing_and_its_adapters_unloads_have_no_time() {
    let mock = Mock::start(Like::VllmInDevelopment, &["base", "a=/one"]);
    let ran = churn(&mock, &format!("--model a --cycles 6 --metrics {}/metrics", mock.url), 0);
    assert_ne!(ran.summary["checks"]["memory-growth"], "passed");
    assert!(!ran.printed.contains("add --metrics"), "{}", ran.printed);
    assert!(ran.figure("evict.count") >= 6.0 && ran.summary["evict"]["e2e_ns"].is_null());
}

#[test]
fn vllms_memory_is_judged_only_once_its_cache_of_adapters_is_full() {
    let mut idle = std::process::Command::new("sleep").arg("600").spawn().unwrap();
    let flags = format!("--model a --cycles 9 --pid {}", idle.id());
    let checks = std::panic::catch_unwind(|| {
        [(json!(2), 0), (json!(50), 1), (Value::Null, 1)].map(|(size, code)| {
            let about = json!({"vllm_config": {"lora_config": {"max_cpu_loras": size}}});
            let mock = telling(about, Like::VllmInDevelopment, &["base", "a=/one"]);
            churn(&mock, &flags, code).summary["checks"]["memory-growth"].take()
        })
    });
    idle.kill().and_then(|()| idle.wait()).unwrap();
    assert_eq!(checks.unwrap(), ["passed", "not-tested", "not-tested"]);
}
