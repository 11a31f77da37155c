//! Streams that a gateway or a proxy has changed.

use serde_json::Value;

use super::{mock::PAUSE, six_requests};

#[test]
fn buffered_answers_are_unmeasured_and_meet_no_slo_on_their_tokens() {
    let (ran, _) = six_requests("buffered", "--output-tokens 16 --slo-tpot 1ms", 0);
    let tokens = &ran.summary["tokens"];
    assert_eq!([&tokens["tpot_ns"], &tokens["itl_ns"]], [&Value::Null; 2]);
    assert_eq!((ran.figure("tokens.unmeasured"), ran.figure("requests.met")), (6.0, 0.0));
    assert!(ran.printed.contains("buffered by a proxy"), "{}", ran.printed);
}

#[test]
fn answers_that_a_gateway_ends_early_are_short() {
    let (ran, _) = six_requests("cut", "--output-tokens 8 --slo-ttft 10s", 0);
    assert_eq!((ran.figure("tokens.short"), ran.figure("requests.met")), (3.0, 3.0));
    assert!(ran.printed.contains("3 of 6 answers were short"), "{}", ran.printed);
    for (model, body) in [("brief", "{}"), ("cut", r#"{"ignore_eos":null}"#)] {
        let (ran, _) = six_requests(model, &format!("--output-tokens 8 --extra-body {body}"), 0);
        assert!(ran.figure("tokens.short") >= 3.0 && ran.figure("requests.met") == 6.0);
    }
}

#[test]
fn tokens_without_text_take_their_time() {
    let (ran, _) = six_requests("blank", "--output-tokens 20", 0);
    // Leaving them out would make it a nineteenth of the pause.
    assert!(ran.figure("tokens.tpot_ns.mean") > PAUSE.as_nanos() as f64 / 2.0, "{}", ran.printed);
}
