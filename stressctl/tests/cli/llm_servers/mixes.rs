//! Conversations, ranges of lengths, traces' prompts, several choices, and the log of requests.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    Ran,
    mock::{Like, Mock},
    prompts, run, six_requests,
};

/// Six requests, each sent once the last has ended.
fn in_turn(prompts: &str, flags: &str) -> (Ran, Vec<Value>) {
    let mock = Mock::start(Like::Gateway, &["m"]);
    let flags = format!("--trace six.csv --max-infers 1 --log-requests log {flags}");
    let ran = run(&mock.url, &[super::SIX, ("p", prompts)], &flags, 0);
    let requests = mock.state().requests.clone();
    (ran, requests)
}

fn texts(body: &Value) -> Vec<&str> {
    body["messages"].as_array().unwrap().iter().map(|it| it["content"].as_str().unwrap()).collect()
}

fn logged(ran: &Ran, key: &str) -> Value {
    ran.log.iter().map(|line| line[key].clone()).collect()
}

#[test]
fn a_conversation_carries_the_servers_answers_and_has_a_ttft_for_each_turn() {
    let (ran, sent) = in_turn("", "--turns 3 --prompt-tokens 10 --output-tokens 1");
    assert_eq!(logged(&ran, "turn"), json!([1, 2, 3, 1, 2, 3]));
    assert_eq!(logged(&ran, "input_tokens"), json!([10, 22, 34, 10, 22, 34]));
    assert_eq!(texts(&sent[2])[..3], texts(&sent[1]));
    assert_eq!(sent[2]["messages"][3], json!({"role": "assistant", "content": "m 0"}));
    assert_ne!(texts(&sent[0]), texts(&sent[3]));
    let last = &ran.summary["tokens"]["turns"][2];
    assert_eq!([&last["turn"], &last["answers"], &last["input"]], [3, 2, 68]);
    assert!(last["ttft_ns"]["p50"].is_number() && last["cached"].is_null());
    assert!(ran.printed.contains("TTFT by turn") && ran.report.contains("first token, by turn"));
    assert!(!ran.printed.contains("than was asked"), "{}", ran.printed);
}

#[test]
fn a_files_conversations_are_played_to_their_ends_without_their_own_answers() {
    let turn = |from, value| json!({"from": from, "value": value});
    let said = |role, content| json!({"role": role, "content": content});
    let file = json!([
        {"conversations": [turn("human", "a"), turn("gpt", "x"), turn("human", "b"), turn("gpt", "x"), turn("human", "c")]},
        {"conversations": [turn("human", "d"), turn("gpt", "x")]},
        {"messages": [said("system", "s"), said("user", "e"), said("assistant", "x"), said("user", "f")]},
    ]);
    let sent = |flags: &str| {
        let (ran, sent) =
            in_turn(&file.to_string(), &format!("--prompts p --output-tokens 1 {flags}"));
        let all = Vec::from_iter(sent.iter().map(|it| texts(it).concat().replace("m 0", "-")));
        (all.join(" "), ran.printed.contains("--turns all sends the rest"))
    };
    assert_eq!(sent("--turns all"), ("a a-b a-b-c d se se-f".into(), false));
    assert_eq!(sent("--turns 2"), ("a a-b d se se-f a".into(), false));
    assert_eq!(sent(""), ("a d sexf a d sexf".into(), true));
}

#[test]
fn lengths_are_drawn_from_their_ranges() {
    let (ran, _) = in_turn("", "--prompt-tokens 20..400 --output-tokens 2..50");
    for (key, range) in [("input_tokens", 20..=400), ("output_tokens", 2..=50)] {
        let all = BTreeSet::from_iter(ran.log.iter().map(|line| line[key].as_u64().unwrap()));
        assert!(all.len() > 3 && all.iter().all(|count| range.contains(count)), "{all:?}");
    }
    assert_eq!(logged(&ran, "output_tokens"), logged(&ran, "asked_output_tokens"));
    assert_eq!(ran.summary["settings"]["prompt-tokens"], "20..400");
}

#[test]
fn a_length_in_a_file_of_prompts_is_used_or_said_to_be_ignored() {
    let file = r#"{"prompt": "a", "output_tokens": 5, "prompt_len": 9}"#;
    let (ran, sent) = in_turn(file, "--prompts p");
    assert_eq!([&sent[0]["max_tokens"], &sent[0]["ignore_eos"]], [&json!(5), &json!(true)]);
    assert!(ran.printed.contains("the length \"prompt_len\" in --prompts is ignored"));
    let (ran, sent) = in_turn(file, "--prompts p --output-tokens 2");
    assert!(sent[0]["max_tokens"] == 2 && ran.printed.contains("since --output-tokens is given"));
}

#[test]
fn a_traces_prompts_share_the_blocks_that_it_says_and_its_text_is_sent() {
    let replay = |lines: &[Value]| {
        let mock = Mock::start(Like::Gateway, &["m"]);
        let trace = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
        run(&mock.url, &[("t", &trace)], "--trace t --max-infers 1", 0);
        prompts(&mock)
    };
    let row = |at, ids: [u32; 3]| json!({"timestamp": at, "input_length": 1100, "hash_ids": ids});
    let sent =
        replay(&[row(0, [1, 2, 3]), row(1, [1, 2, 4]), row(2, [1, 5, 6]), row(3, [7, 8, 9])]);
    let words = Vec::from_iter(sent.iter().map(|text| Vec::from_iter(text.split(' '))));
    let blocks_shared = |other: &Vec<&str>| {
        assert_eq!(other.len(), 1100);
        words[0].chunks(512).zip(other.chunks(512)).take_while(|(a, b)| a == b).count()
    };
    assert_eq!(Vec::from_iter(words.iter().map(blocks_shared)), [3, 2, 1, 0]);

    let row = |at, text| json!({"timestamp": at, "prompt": text});
    assert_eq!(replay(&[row(0.1, "later"), row(0.0, "first")]), ["first", "later"]);
}

#[test]
fn several_choices_are_counted_together_and_timed_apart() {
    let (ran, _) = six_requests("slow", r#"--output-tokens 5 --extra-body {"n":3}"#, 0);
    assert_eq!([ran.figure("tokens.output"), ran.figure("tokens.short")], [90.0, 0.0]);
    // Each choice has a token for each of its gaps.
    assert!((ran.figure("tokens.tpot_ns.mean") - ran.figure("tokens.itl_ns.mean")).abs() < 2000.0);
    let (ran, _) = six_requests("ignores-n", r#"--extra-body {"n":2}"#, 1);
    ran.assert_fails("action-errors", "fewer choices than n");
}

#[test]
fn the_log_has_a_line_for_each_request_however_it_ended() {
    let (ran, _) = six_requests("cut", "--output-tokens 4 --log-requests log", 0);
    let of = |reason| Vec::from_iter(ran.log.iter().filter(|it| it["finish_reason"] == reason));
    let (whole, cut) = (of("length"), of("stop"));
    assert_eq!((ran.log.len(), whole.len(), cut.len()), (6, 3, 3));
    assert!(cut[0]["short"] == true && cut[0]["output_tokens"] == 1 && cut[0]["tpot_ns"].is_null());
    assert!(whole[0]["model"] == "cut" && whole[0]["turn"] == 1 && whole[0]["measured"] == true);
    let ttft = ran.log.iter().map(|line| line["ttft_ns"].as_f64().unwrap());
    assert_eq!(ttft.fold(0.0, f64::max), ran.figure("tokens.ttft_ns.max"));

    let (ran, _) = six_requests("error", "--log-requests log", 1);
    assert_eq!(logged(&ran, "outcome"), json!(vec!["failed"; 6]));
    assert!(ran.log[0]["error"].as_str().unwrap().contains("the engine died"));
    assert!(ran.log[0]["output_tokens"].is_null());
}
