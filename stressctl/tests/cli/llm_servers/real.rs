//! llama.cpp, Ollama and nginx, under `scripts/llm/with-servers.sh`.

use std::{process::Command, thread, time::Duration};

use serde_json::{Value, json};

use super::{Ran, run};

const SHORT: &str = "--prompt-tokens 16 --output-tokens 8 --timeout 60s";

fn given(name: &str) -> String {
    std::env::var(name).expect("run this under scripts/llm/with-servers.sh")
}

/// A POST if there is a body.
fn ask(url: &str, path: &str, body: Option<Value>) -> Value {
    let mut curl = Command::new("curl");
    curl.args(["-s", "--noproxy", "*", &format!("{url}{path}")]);
    curl.args(body.iter().flat_map(|body| ["--json".into(), body.to_string()]));
    serde_json::from_slice(&curl.output().unwrap().stdout).unwrap_or_default()
}

/// The router's models that are not unloaded, with their states.
fn held(url: &str) -> Vec<String> {
    let cards = ask(url, "/models", None)["data"].take();
    let held = cards.as_array().unwrap().iter().filter(|it| it["status"]["value"] != "unloaded");
    held.map(|it| {
        format!("{} {}", it["id"].as_str().unwrap(), it["status"]["value"].as_str().unwrap())
    })
    .collect()
}

fn wait_until(is_so: impl Fn() -> bool) {
    assert!((0..3000).any(|_| is_so() || {
        thread::sleep(Duration::from_millis(20));
        false
    }));
}

#[track_caller]
fn stress(url: &str, flags: &str, code: i32) -> Ran {
    let ran = run(url, &[], flags, code);
    println!("{}", ran.printed.split_once("Summary of").map_or(&*ran.printed, |it| it.1));
    ran
}

/// The first word has no space before it, which for a few words makes two tokens or three.
#[track_caller]
fn assert_prompts_had_16_tokens(ran: &Ran, prompts: f64) {
    let each = ran.figure("tokens.input") / prompts;
    assert!((16.0..17.0).contains(&each), "{each}");
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_alone_is_found_and_counts_what_was_asked() {
    let url = given("LLAMA_URL");
    let ran = stress(
        &url,
        &format!("{SHORT} --endpoint completions --duration 5s --metrics {url}/metrics"),
        0,
    );
    let answers = ran.figure("tokens.answers");
    assert_eq!(ran.figure("tokens.output"), 8.0 * answers);
    assert_prompts_had_16_tokens(&ran, answers);
    assert_eq!(ran.summary["gpus"][0]["facts"]["name"], "llama.cpp");
    assert!(ran.summary["gpus"][0]["pressure"]["queue_max"].is_number());
}

#[test]
#[ignore = "needs llama.cpp"]
fn the_routers_models_answer_alike_after_each_reload_and_are_put_back() {
    let url = given("ROUTER_URL");
    let flags = format!(
        "{SHORT} --model a --model b --cycles 2 --warmup 0s --verify --abandon 20% --metrics {url}/metrics"
    );
    let ran = stress(&url, &flags, 0);
    assert!(ran.figure("load.count") >= 4.0 && ran.summary["checks"]["corrupt-output"] == "passed");
    assert_eq!(held(&url), [""; 0]);

    let flags = format!(
        "--model embedder --endpoint embeddings --prompt-tokens 16 --batch 2 --warmup 0s --cycles 6 --pid {}",
        given("ROUTER_PID")
    );
    let ran = stress(&url, &flags, 0);
    assert_prompts_had_16_tokens(&ran, 2.0 * ran.figure("tokens.answers"));
    assert_eq!(ran.summary["checks"]["memory-growth"], "passed");

    let ran = stress(&url, "--model damaged --cycles 1 --load-timeout 10s", 1);
    // The router may notice that the model's process has died, or leave it `loading`.
    let is_told =
        |failure: &String| failure.contains("and then failed") || failure.contains("did not end");
    assert!(ran.failures().iter().any(is_told), "{}", ran.printed);
    assert_eq!(held(&url), [""; 0]);
}

#[test]
#[ignore = "needs llama.cpp"]
fn an_answer_that_someone_elses_unload_cuts_off_is_a_failure() {
    let url = given("ROUTER_URL");
    ask(&url, "/models/load", Some(json!({"model": "a"})));
    wait_until(|| held(&url) == ["a loaded"]);
    let ran = thread::scope(|scope| {
        scope.spawn(|| {
            let decoded = || ask(&url, "/slots?model=a&autoload=false", None);
            let has_tokens = |slot: &Value| slot["next_token"][0]["n_decoded"].as_u64() > Some(3);
            wait_until(|| decoded().as_array().is_some_and(|slots| slots.iter().any(has_tokens)));
            ask(&url, "/models/unload", Some(json!({"model": "a"})));
        });
        let flags = "--trace one.csv --prompt-tokens 8 --output-tokens 450 --timeout 60s";
        run(&url, &[("one.csv", "timestamp\n0\n")], flags, 1)
    });
    println!("{}", ran.printed);
    assert_eq!((ran.figure("tokens.answers"), ran.figure("requests.missed")), (0.0, 1.0));
    assert!(ran.failures().iter().any(|failure| failure.contains("the stream")), "{}", ran.printed);
    wait_until(|| held(&url).is_empty());
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_churns_is_put_back_and_is_caught_cutting_prompts() {
    let url = given("OLLAMA_URL");
    let kept = || {
        let century = |it: &Value| {
            format!("{} {}", it["name"].as_str().unwrap(), &it["expires_at"].as_str().unwrap()[..2])
        };
        ask(&url, "/api/ps", None)["models"]
            .as_array()
            .unwrap()
            .iter()
            .map(century)
            .collect::<Vec<_>>()
    };
    ask(&url, "/api/generate", Some(json!({"model": "a"})));
    let before = kept();
    let ran =
        stress(&url, &format!("{SHORT} --model a --model b --cycles 1 --warmup 0s --verify"), 0);
    assert!(ran.figure("load.count") >= 2.0 && ran.summary["checks"]["corrupt-output"] == "passed");
    assert_eq!((kept(), before.len()), (before, 1));

    let ran = stress(
        &url,
        "--prompt-tokens 400 --output-tokens 2 --timeout 60s --max-infers 1 --rate 1 --warmup 0s --duration 500ms",
        0,
    );
    assert!(ran.printed.contains("prompts were shorter than was asked"), "{}", ran.printed);
}

#[test]
#[ignore = "needs Ollama and nginx"]
fn tokens_that_nginx_holds_back_meet_no_slo() {
    let two = [("two.csv", "timestamp\n0\n0.1\n")];
    let flags =
        format!("{SHORT} --model a --trace two.csv --preload --max-infers 1 --slo-tpot 10s");
    let buffered = run(&given("NGINX_URL"), &two, &flags, 0);
    let figures = |ran: &Ran| [ran.figure("tokens.unmeasured"), ran.figure("requests.met")];
    assert_eq!(figures(&buffered), [2.0, 0.0], "{}", buffered.printed);
    assert!(
        buffered.summary["tokens"]["tpot_ns"].is_null() && buffered.printed.contains("buffered")
    );
    let streamed = run(&given("UNBUFFERED_URL"), &two, &flags, 0);
    assert_eq!(figures(&streamed), [0.0, 2.0], "{}", streamed.printed);
}

#[test]
#[ignore = "needs llama.cpp"]
fn a_router_with_room_for_one_model_has_two_in_turn() {
    let url = given("SMALL_ROUTER_URL");
    let ran = stress(&url, &format!("{SHORT} --model a --model b --cycles 1 --warmup 0s"), 0);
    assert!(ran.figure("load.count") >= 2.0 && !ran.printed.contains("the server unloaded"));
    assert_eq!(held(&url), [""; 0]);
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_finds_earlier_turns_in_its_cache_and_gives_two_choices() {
    let (url, two) = (given("LLAMA_URL"), [("two.csv", "timestamp\n0\n0.1\n")]);
    let flags = format!("{SHORT} --trace two.csv --max-infers 1");
    let ran = run(&url, &two, &format!("{flags} --turns 2"), 0);
    let turns = &ran.summary["tokens"]["turns"];
    assert!(turns[1]["cached"].as_u64().unwrap() >= turns[0]["input"].as_u64().unwrap(), "{turns}");
    let ran = run(&url, &two, &format!(r#"{flags} --extra-body {{"n":2}}"#), 0);
    assert_eq!([ran.figure("tokens.output"), ran.figure("tokens.short")], [32.0, 0.0]);
}
