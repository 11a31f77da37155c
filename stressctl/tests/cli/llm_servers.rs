//! LLM servers: what is sent, which answers count, and churn.

mod churn;
mod gateways;
mod mixes;
pub mod mock;
mod real;
mod sweep;

use std::{collections::HashSet, fs};

use serde_json::{Value, json};

use self::mock::{Like, Mock, PAUSE};
use crate::support::{read_json, stressctl};

/// All are measured, however slow the machine is.
const SIX: (&str, &str) = ("six.csv", "timestamp\n0\n0.1\n0.2\n0.3\n0.4\n0.5\n");
/// On a busy machine any request may be slow.
const PATIENT: &str = "--interval 100ms --stall-threshold 100s";

struct Ran {
    summary: Value,
    report: String,
    printed: String,
    /// The lines of `--log-requests log`.
    log: Vec<Value>,
}

impl Ran {
    /// As `kind: message`.
    fn failures(&self) -> Vec<String> {
        let findings = self.summary["findings"].as_array().unwrap();
        let words = |it: &Value| {
            format!("{}: {}", it["kind"].as_str().unwrap(), it["message"].as_str().unwrap())
        };
        findings.iter().filter(|it| it["severity"] == "failure").map(words).collect()
    }

    #[track_caller]
    fn assert_fails(&self, kind: &str, words: &str) {
        let is_it = |failure: &String| failure.starts_with(kind) && failure.contains(words);
        assert!(self.failures().iter().any(is_it), "{kind}, {words}:\n{}", self.printed);
    }

    fn figure(&self, path: &str) -> f64 {
        let value = path.split('.').fold(&self.summary, |at, key| &at[key]);
        value.as_f64().unwrap_or_else(|| panic!("{path} is {value}:\n{}", self.printed))
    }
}

#[track_caller]
fn run(url: &str, files: &[(&str, &str)], flags: &str, code: i32) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let ran = stressctl(folder.path(), &format!("--workers {url} {PATIENT} --out out {flags}"))
        .expect(code);
    let (printed, out) = (ran.stdout + &ran.stderr, folder.path().join("out"));
    let summary = if code < 2 { read_json(out.join("summary.json")) } else { Value::Null };
    let log = fs::read_to_string(folder.path().join("log")).unwrap_or_default();
    Ran {
        summary,
        report: fs::read_to_string(out.join("report.html")).unwrap_or_default(),
        printed,
        log: log.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
    }
}

#[track_caller]
fn six_requests(model: &str, flags: &str, code: i32) -> (Ran, Mock) {
    let mock = Mock::start(Like::Gateway, &[model]);
    (run(&mock.url, &[SIX], &format!("--trace six.csv {flags}"), code), mock)
}

/// A closed loop that must leave the server as it was.
#[track_caller]
fn churn(mock: &Mock, flags: &str, code: i32) -> Ran {
    let before = mock.state().models.clone();
    let ran = run(&mock.url, &[], &format!("--warmup 0s --output-tokens 4 {flags}"), code);
    let state = mock.state();
    assert_eq!(
        (&state.models, state.is_asleep, &state.abuses),
        (&before, false, &vec![]),
        "{flags}"
    );
    ran
}

fn prompts(mock: &Mock) -> Vec<String> {
    let prompt = |body: &Value| body["messages"][0]["content"].as_str().unwrap().to_owned();
    mock.state().requests.iter().map(prompt).collect()
}

#[test]
fn the_api_and_the_model_are_found_and_tokens_are_the_servers_count() {
    let mock = Mock::start(Like::Vllm, &["base"]);
    let ran = run(&format!("{}/v1/", mock.url), &[], "--warmup 0s --duration 2s", 0);
    let answers = ran.figure("tokens.answers");
    assert_eq!(
        [ran.figure("tokens.input"), ran.figure("tokens.output")],
        [128.0 * answers, 64.0 * answers]
    );
    assert_eq!(answers, ran.figure("infer.count"));
    assert_eq!(ran.summary["models"][0]["tokens"], ran.summary["tokens"]);
    assert_eq!(ran.summary["gpus"][0]["facts"], json!({"name": "vLLM", "version": "0.36.0"}));
    assert!(ran.report.contains("Time to first token") && !ran.printed.contains("was asked"));
}

#[test]
fn time_runs_to_the_first_real_token_and_is_shared_among_tokens_not_chunks() {
    let (ran, _) = six_requests("timed", "--output-tokens 6", 0);
    assert_eq!((ran.figure("tokens.answers"), ran.figure("tokens.output")), (6.0, 36.0));
    assert!(ran.figure("tokens.ttft_ns.min") >= PAUSE.as_nanos() as f64);
    // Two gaps hold the five tokens after the first.
    let (gaps, tokens) =
        (2.0 * ran.figure("tokens.itl_ns.mean"), 5.0 * ran.figure("tokens.tpot_ns.mean"));
    assert!(gaps > 0.0 && (gaps - tokens).abs() < 2000.0, "{gaps} {tokens}");
}

#[test]
fn an_answer_that_does_not_end_properly_is_no_success() {
    for (model, kind, words) in [
        ("error", "action-errors", "ended in an error: the engine died"),
        ("error-then-done", "action-errors", "the engine died"),
        ("error-after-finish", "action-errors", "the engine died"),
        ("ends", "action-errors", "no finish_reason"),
        ("done-early", "action-errors", "no finish_reason"),
        ("breaks", "action-errors", "broke off"),
        ("proxy", "protocol", "no event: upstream connect error"),
        ("aborted", "action-errors", "finish_reason was: abort"),
        ("empty", "action-errors", "no tokens"),
        ("endless-event", "protocol", "over the limit of 1 MiB"),
        ("endless-flood", "protocol", "over the limit of 16 MiB"),
        ("endless-trickle", "protocol", "went on past the 4 tokens"),
        ("keeps-alive", "timeout", "no result within 2s"),
    ] {
        let mock = Mock::start(Like::Gateway, &[model]);
        let timeout = if matches!(model, "endless-trickle" | "keeps-alive") { 2 } else { 60 };
        let flags = format!("--trace one.csv --output-tokens 4 --timeout {timeout}s");
        let ran = run(&mock.url, &[("one.csv", "timestamp\n0\n")], &flags, 1);
        ran.assert_fails(kind, words);
        assert_eq!(
            (ran.figure("tokens.answers"), ran.figure("requests.missed")),
            (0.0, 1.0),
            "{model}"
        );
        assert_eq!(
            (&ran.summary["tokens"]["ttft_ns"], ran.figure("tokens.output_per_second")),
            (&Value::Null, 0.0)
        );
    }
}

#[test]
fn an_answer_may_outlast_the_timeout_while_its_tokens_keep_coming() {
    let mock = Mock::start(Like::Gateway, &["slow"]);
    let trace = ("t.csv", "timestamp,output_tokens\n0,80\n");
    let ran = run(&mock.url, &[trace], "--trace t.csv --timeout 3s", 0);
    assert!(ran.figure("requests.latency_ns.max") > 4e9 && ran.figure("tokens.output") == 80.0);
}

#[test]
fn counts_that_are_missing_are_null_and_counts_that_differ_are_told() {
    let (ran, _) = six_requests("uncounted", "--slo-tpot 10s", 0);
    for key in ["input", "output", "output_per_second", "tpot_ns"] {
        assert_eq!(ran.summary["tokens"][key], Value::Null, "{key}");
    }
    assert!(
        ran.printed.contains("6 of 6 answers came with no usage")
            && ran.figure("requests.met") == 0.0
    );

    let (ran, _) = six_requests("brief", "--prompt-tokens 40 --output-tokens 8", 0);
    assert_eq!((ran.figure("tokens.input"), ran.figure("tokens.output")), (60.0, 24.0));
    for words in [
        "prompts were shorter than was asked: the server counted 10.0",
        "4.0 tokens on average, where 8.0",
    ] {
        assert!(ran.printed.contains(words), "{}", ran.printed);
    }
}

#[test]
fn prompts_begin_apart_unless_a_prefix_is_shared_and_a_seed_repeats_them() {
    let beginnings = |flags: &str, words: usize| {
        let all = prompts(&six_requests("m", flags, 0).1);
        all.iter().map(|text| text.split(' ').take(words).collect()).collect::<HashSet<String>>()
    };
    let seeded = beginnings("--seed 7", 4);
    assert_eq!((seeded.len(), &seeded), (6, &beginnings("--seed 7", 4)));
    assert!(beginnings("", 4).is_disjoint(&beginnings("", 4)));
    assert_eq!(beginnings("--prefix-tokens 30", 30).len(), 1);
}

#[test]
fn a_key_in_the_extra_body_is_sent_and_not_stored() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::start(Like::Gateway, &["m"]));
    let body = r#"--extra-body {"top_k":7,"auth":{"api_key":"hunter2"}}"#;
    let line = format!("--workers {} --warmup 0s --duration 2s {PATIENT} {body} --out o", mock.url);
    stressctl(folder.path(), &line).expect(0);
    assert!(mock.state().requests.iter().any(|body| body["auth"]["api_key"] == "hunter2"));
    for file in fs::read_dir(folder.path().join("o")).unwrap() {
        assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("hunter2"));
    }
    let stderr = stressctl(folder.path(), "--config o/summary.json").expect(2).stderr;
    assert!(stderr.contains("--extra-body was not stored"), "{stderr}");
}

#[test]
fn files_give_prompts_and_traces_give_lengths() {
    let mock = Mock::start(Like::Gateway, &["m"]);
    let lines = "{\"prompt\": \"one\", \"max_tokens\": 3}\r\n{\"prompt\": \"two\"}";
    let flags = r#"--rate 4 --arrivals constant --warmup 0s --duration 2s --prompts p --extra-body {"top_k":1,"stream_options":null}"#;
    let ran = run(&mock.url, &[("p", lines)], flags, 0);
    let first = json!({"model": "m", "messages": [{"role": "user", "content": "one"}], "max_tokens": 3, "stream": true, "top_k": 1});
    assert_eq!(mock.state().requests.iter().filter(|&body| *body == first).count(), 4);
    assert!(
        ran.figure("tokens.output") == 4.0 * (3.0 + 64.0)
            && ran.printed.contains("came round again")
    );

    let trace = "TIMESTAMP,ContextTokens,GeneratedTokens\n0,300,5\n0.1,20,9\n";
    let ran = run(&mock.url, &[("t.csv", trace)], "--trace t.csv --endpoint completions", 0);
    assert_eq!((ran.figure("tokens.input"), ran.figure("tokens.output")), (320.0, 14.0));
}

#[test]
fn embeddings_are_counted_and_checked() {
    let (ran, _) = six_requests("m", "--endpoint embeddings --verify", 0);
    assert_eq!(
        (ran.figure("tokens.input"), &ran.summary["tokens"]["output"]),
        (30.0, &Value::Null)
    );
    six_requests("nan", "--endpoint embeddings", 1).0.assert_fails("protocol", "no number");
}

#[test]
fn a_server_that_hangs_up_a_kept_connection_or_sheds_load_has_no_errors() {
    assert_eq!(six_requests("hangs-up", "", 0).0.figure("requests.met"), 6.0);
    let (ran, _) = six_requests("full", "", 0);
    assert_eq!((ran.figure("requests.missed"), ran.figure("actions.shed")), (3.0, 3.0));
}

#[test]
fn a_request_that_we_give_up_in_a_busy_servers_queue_is_missed_and_not_shed() {
    let mock = Mock::start(Like::Gateway, &["one-slot"]);
    let trace = ("t.csv", "timestamp,output_tokens\n0,100\n0,100\n");
    let ran = run(&mock.url, &[trace], "--trace t.csv --timeout 3s", 0);
    let figures = ["requests.missed", "actions.timed_out", "actions.shed"].map(|it| ran.figure(it));
    assert_eq!(figures, [1.0, 1.0, 0.0]);
}

#[test]
fn an_open_loop_holds_nothing_back() {
    let mock = Mock::start(Like::Gateway, &["slow"]);
    let trace = format!("timestamp,output_tokens\n{}", "0,60\n".repeat(20));
    run(&mock.url, &[("t.csv", &trace)], "--trace t.csv", 0);
    assert!(mock.state().most_open_streams >= 20);
}

#[test]
fn adapters_come_and_go_beside_their_base_and_are_put_back() {
    for like in [Like::VllmInDevelopment, Like::Sglang] {
        let mock = Mock::start(like, &["base", "a=/one", "other=/three"]);
        let ran = churn(&mock, "--model base --model a --adapter b=/two --cycles 3 --verify", 0);
        let state = mock.state();
        assert!(state.loads["a"] >= 3 && state.loads["b"] >= 3 && state.loads.len() == 2);
        assert!(state.sleeps.is_empty() && ran.summary["models"][0]["load"]["count"] == 0);
        assert_eq!(ran.summary["checks"]["corrupt-output"], "passed");
        assert!(ran.report.contains("a load ended"));
    }
}

#[test]
fn a_base_model_sleeps_only_where_it_can_and_sglang_keeps_its_weights() {
    for (like, body) in
        [(Like::VllmInDevelopment, json!({})), (Like::Sglang, json!({"tags": ["kv_cache"]}))]
    {
        let mock = Mock::start(like, &["base"]);
        churn(&mock, "--model base --cycles 2 --verify", 0);
        assert_eq!(mock.state().sleeps[..3], [body.clone(), body.clone(), body]);
    }
    let mock = Mock::start(Like::Vllm, &["base", "a=/one"]);
    assert!(churn(&mock, "--model base --duration 2s", 0).printed.contains("--enable-sleep-mode"));
    assert!(churn(&mock, "--model a --duration 2s", 0).printed.contains("RUNTIME_LORA_UPDATING"));
    assert!(churn(&mock, "--adapter b=/two", 3).printed.contains("cannot be made to"));
    assert!(churn(&mock, "--adapter a=/two", 3).printed.contains("is not the adapter at"));
}

#[test]
fn verifying_names_the_adapter_that_is_wrong_and_how() {
    for (path, words) in [
        ("/ignored", "as its base model does"),
        ("/mixed-up", "every fixed prompt as \"a\" does"),
        ("/changes", "were not its first ones"),
    ] {
        let mock = Mock::start(Like::VllmInDevelopment, &["base", "a=/one"]);
        let ran = churn(&mock, &format!("--model a --adapter b={path} --cycles 4 --verify"), 1);
        ran.assert_fails("corrupt-output", words);
        let findings = ran.summary["findings"].as_array().unwrap();
        let named =
            findings.iter().filter(|it| it["kind"] == "corrupt-output").map(|it| &it["model"]);
        assert_eq!(named.collect::<Vec<_>>(), ["b"], "{}", ran.printed);
    }
}

#[test]
fn answers_that_do_not_repeat_are_not_tested() {
    let (ran, _) = six_requests("wavers", "--verify", 1);
    ran.assert_fails("incomplete", "do not repeat");
    assert_eq!(ran.summary["checks"]["corrupt-output"], "not-tested");
    assert_eq!(six_requests("m", "--verify", 0).0.summary["checks"]["corrupt-output"], "passed");
}

#[test]
fn the_router_is_waited_for_and_what_it_pushes_out_is_put_back() {
    let mock = Mock::start(Like::Router, &["a", "-b", "-damaged", "pushed-out"]);
    let ran = churn(&mock, "--model a --model b --cycles 2", 0);
    assert!(ran.printed.contains("the server unloaded \"pushed-out\""), "{}", ran.printed);
    let ran = churn(&mock, "--model damaged --cycles 1 --load-timeout 3s", 1);
    ran.assert_fails("no-progress", "the load of \"damaged\" did not end within 3s");
    assert!(
        churn(&Mock::start(Like::Router, &["-a"]), "", 3)
            .printed
            .contains("none of its 1 models loaded")
    );
}

#[test]
fn dropped_streams_are_in_no_figure_and_show_an_unload_that_waits_for_them() {
    let (ran, _) = six_requests("m", "--abandon 50% --seed 3", 0);
    let (answers, abandoned) = (ran.figure("tokens.answers"), ran.figure("actions.lost"));
    assert!(answers > 0.0 && abandoned > 0.0 && answers + abandoned == 6.0);
    assert_eq!([ran.figure("requests.offered"), ran.figure("requests.met")], [answers; 2]);

    let mock = Mock::start(Like::VllmInDevelopment, &["slow", "leaks-references=/one"]);
    let flags =
        "--model slow --model leaks-references --warmup 0s --output-tokens 20 --load-timeout 2s";
    let ran = run(&mock.url, &[], &format!("{flags} --abandon 90% --duration 6s"), 1);
    ran.assert_fails("no-progress", "the unload of \"leaks-references\" did not end");
}

#[test]
fn a_servers_metrics_are_evidence() {
    for like in [Like::Vllm, Like::Sglang] {
        let mock = Mock::start(like, &["aborted"]);
        let ran = churn(&mock, &format!("--duration 3s --metrics {}/metrics", mock.url), 1);
        let (pressure, evidence) =
            (&ran.summary["gpus"][0]["pressure"], &ran.summary["findings"][0]["evidence"]);
        assert_eq!(
            [&pressure["queue_max"], &pressure["kv_cache_max"], &evidence["queue_max"]],
            [6.0, 0.75, 6.0]
        );
        assert!(ran.report.contains("Longest queue") && ran.report.contains("Fullest KV cache"));
        assert!((1..100).contains(&pressure["preemptions"].as_u64().unwrap()), "{pressure}");
    }
}

#[test]
fn a_search_holds_requests_to_their_first_token() {
    let (mock, folder) = (Mock::start(Like::Gateway, &["slow"]), tempfile::tempdir().unwrap());
    let search = |slo: &str, code| {
        let rates = "--percentile 50 --start-rate 20 --min-rate 20 --max-rate 20 --output-tokens 2";
        let flags = format!("search --workers {} {rates} {slo} --out s --overwrite", mock.url);
        stressctl(folder.path(), &flags).expect(code);
        read_json(folder.path().join("s/search.json"))
    };
    assert_eq!(search("--slo-ttft 40ms", 1)["rate"], Value::Null);
    let found = search("--slo-ttft 300ms --slo-tpot 1s", 0);
    assert_eq!(
        [&found["rate"], &found["slo_ttft_ns"], &found["slo_ns"]],
        [&json!(20.0), &json!(300_000_000), &Value::Null]
    );
}

#[test]
fn flags_that_cannot_apply_are_refused() {
    let (mock, folder) = (Mock::start(Like::Gateway, &["m"]), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("p"), "hello").unwrap();
    for (flags, code, cause) in [
        ("--prompt-tokens 5", 2, "--prompt-tokens is for inference servers"),
        ("--rate 5 --slo-ttft 1s", 2, "--slo-ttft is for LLM servers"),
        ("SERVER --slo-tpot 0s", 2, "more than 0"),
        ("SERVER --output-tokens 9..3", 2, "begin with its least"),
        ("SERVER --prompt-tokens 9..", 2, "such as 100..2000"),
        ("SERVER --turns 0", 2, "from 1 to 1000"),
        ("SERVER --turns 65535", 2, "from 1 to 1000"),
        ("SERVER --turns all --prompts p", 2, "conversations of several turns"),
        ("SERVER --turns 2 --endpoint embeddings", 2, "no answers"),
        ("SERVER --extra-body {\"n\":0}", 2, "from 1 to 128"),
        ("sweep concurrency SERVER --max-infers 4", 2, "--counts says"),
        ("SERVER --rate 5 --slo-ttft 1s --endpoint embeddings", 2, "chat and completions"),
        ("SERVER --api open-inference --abandon 1%", 2, "--abandon is for LLM servers"),
        ("SERVER --output-tokens 0", 2, "from 1 to 4194304"),
        ("SERVER --prefix-tokens 128", 2, "under --prompt-tokens"),
        ("SERVER --prompts p --prompt-tokens 5", 2, "cannot go with --prompts"),
        ("SERVER --prompts missing", 2, "--prompts: \"missing\""),
        ("SERVER --abandon 100%", 2, "under 100%"),
        ("SERVER --adapter a", 2, "NAME=PATH"),
        ("SERVER --extra-body {\"stream\":false}", 2, "cannot be changed"),
        ("SERVER --batch 2", 3, "use --max-infers"),
        ("SERVER --model n", 3, "the nearest is \"m\""),
        ("SERVER --api open-inference", 3, "does not speak the Open Inference Protocol"),
        ("SERVER/elsewhere", 3, "nor OpenAI's API"),
    ] {
        let flags = flags.replace("SERVER", &format!("--workers {}", mock.url));
        let ran = stressctl(folder.path(), &flags).expect(code);
        assert!(ran.stderr.contains(cause), "{flags}: {}", ran.stderr);
    }
    assert!(mock.state().requests.is_empty());
}
