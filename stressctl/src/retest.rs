//! A retest's settings: those that it inherits, and whether its own ask less than the first run's.

use std::str::FromStr;

use serde::Serialize;
use serde_json::{Map, Value};
use stress_controller::{
    Builder,
    policies::{HealthCheck, Level},
};
use stress_launch::{
    Failure,
    retest::{FLEET, Retest, is_given},
};

use crate::{
    flags::values::{RunLength, Share, Span},
    terminal::say,
};

type Settings = Map<String, Value>;

/// These say whom to test and on which problems, which the retest decides.
const CHOSEN: [&str; 6] = ["workers", "nodes", "mode", "share", FLEET, "problem-seed"];
/// These go with a way of starting workers.
const OF_THE_MODE: [&str; 5] = ["secret-file", "no-secret", "start-timeout", "partition", "srun"];
/// A retest adds its own values to the first run's.
pub const ADDED_TO: [&str; 2] = ["require", "fail-on"];
/// The first run's evidence holds these, so a retest cannot lower them.
const IN_THE_EVIDENCE: [&str; 3] = ["floors", "baseline", "expect-gpus"];
/// These make no card easier to pass.
const FREE: [&str; 9] = [
    "nccl",
    "connect-timeout",
    "ignore-worker-errors",
    "threads",
    "interval",
    "seed",
    "include-busy",
    "metrics",
    "pid",
];

/// The first run's settings that stand unless the retest gives them. `given` has its own values.
pub fn inherited(retest: &Retest, is_check: bool, given: impl Fn(&str) -> Vec<String>) -> Settings {
    let mut settings = retest.settings.clone();
    let differs = |key: &str, stored: Value| given(key).iter().any(|own| stored != **own);
    let has_other_mode = differs("mode", serde_json::json!(retest.mode));
    let has_other_level = differs("level", settings.get("level").cloned().unwrap_or_default());
    let is_same_command = settings.contains_key("level") == is_check;
    let first = retest.first.as_ref();
    settings.retain(|key, value| match key.as_str() {
        key if CHOSEN.contains(&key) || !is_same_command => false,
        "secret-file" => retest.mode.is_none() && given("mode").iter().all(|it| it == "local"),
        key if OF_THE_MODE.contains(&key) => !has_other_mode,
        "duration" | "tests" => !has_other_level,
        // The files may have gone since.
        "floors" => !first.is_some_and(|run| run.has_floors()),
        "baseline" => !first.is_some_and(|run| run.has_baseline()),
        "expect-gpus" => first.is_none() || !value.is_array(),
        _ => true,
    });
    if let Some(Value::Array(kinds)) = settings.get_mut("allow") {
        let asked = given("fail-on");
        kinds.retain(|kind| asked.iter().all(|it| kind != it));
    }
    settings
}

/// Makes the run a retest, if it is one. Also returns the settings to store with it.
pub fn attach(
    retest: Option<Retest>,
    builder: Builder,
    flags: &impl Serialize,
) -> Result<(Builder, Value), Failure> {
    let own = serde_json::to_value(flags).map_err(Failure::bad_input)?;
    let (Some(retest), Value::Object(settings)) = (retest, &own) else { return Ok((builder, own)) };
    let loosened = loosened(&retest, settings);
    let Some(first) = retest.first else {
        return match loosened.filter(|_| retest.has_failures) {
            Some(why) => {
                Err(Failure::bad_input(format!("--retest: it would clear nothing, since {why}")))
            }
            None => Ok((builder, own)),
        };
    };
    let (builder, loosened) = builder.retest(first, loosened);
    if let Some(why) = loosened {
        say(format!("note: this retest will clear nothing, since {why}"));
        // Its results stay the first run's, and so do the settings that the next retest inherits.
        return Ok((builder, retest.settings.into()));
    }
    let mut settings = settings.clone();
    for key in ["floors", "baseline"] {
        if let Some(path) =
            retest.settings.get(key).filter(|_| !settings.get(key).is_some_and(is_given))
        {
            settings.insert(key.into(), path.clone());
        }
    }
    settings.insert(FLEET.into(), retest.fleet.into());
    Ok((builder, settings.into()))
}

/// How these settings ask less than the first run's, if they do.
fn loosened(retest: &Retest, own: &Settings) -> Option<String> {
    let first = &retest.settings;
    if first.contains_key("level") != own.contains_key("level") {
        return Some("only one of the two runs is a check".into());
    }
    let is_judged = |key: &&String| {
        let exempt = [&CHOSEN[..], &OF_THE_MODE, &ADDED_TO, &IN_THE_EVIDENCE, &FREE];
        // One that an earlier version lacked was not asked for. A check of all tests lists none.
        (first.contains_key(*key) || *key == "tests") && !exempt.concat().contains(&key.as_str())
    };
    let mut keys = first.keys().chain(own.keys()).filter(is_judged);
    let key = keys.find(|key| !asks_as_much(key, [first, own], retest.measured_ns))?;
    Some(format!("its --{key} is not as strict as the first run's"))
}

fn asks_as_much(key: &str, both: [&Settings; 2], measured_ns: u64) -> bool {
    let [first, own] = both.map(|settings| settings.get(key).unwrap_or(&Value::Null));
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let holds = |all, some| list(some).iter().all(|one| list(all).contains(one));
    let amounts = |unset: f64| [first, own].map(|value| amount(value).unwrap_or(unset));
    let rises = |[first, own]: [f64; 2]| own >= first;
    let falls = |[first, own]: [f64; 2]| own <= first;
    let levels = both.map(|settings| settings.get("level").and_then(parsed::<Level>));
    match (key, levels) {
        ("duration", [Some(first_level), Some(own_level)]) => {
            let usual = |level| HealthCheck::new(level).duration().as_secs_f64();
            rises(
                [(first, first_level), (own, own_level)]
                    .map(|(it, level)| amount(it).unwrap_or(usual(level))),
            )
        }
        _ if first == own => true,
        ("level", [first, own]) => own >= first,
        ("duration", _) => {
            let seconds = |value| Some(parsed::<RunLength>(value)?.0?.as_secs_f64());
            rises([
                seconds(first).unwrap_or(measured_ns as f64 / 1e9),
                seconds(own).unwrap_or(f64::MAX),
            ])
        }
        ("tests", _) => {
            // More tests in the same time would each get less of it.
            let has_set_length = both[1].get("duration").is_some_and(is_given);
            !has_set_length && (!is_given(own) || (is_given(first) && holds(own, first)))
        }
        ("allow", _) => holds(first, own),
        ("verify", _) => own == true,
        ("cycles" | "verify-budget" | "rate" | "speed", _) => {
            is_given(first) && rises(amounts(0.0))
        }
        ("gpus", _) => rises(amounts(f64::MAX)),
        ("verify-tolerance", _) => {
            !both[0].get("verify").is_some_and(is_given) && levels[0].is_none()
                || falls(amounts(0.0))
        }
        _ if key.starts_with("slo") || key.ends_with("-threshold") || key.ends_with("timeout") => {
            falls(amounts(f64::MAX))
        }
        _ => false,
    }
}

fn parsed<T: FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

/// A number, a time in seconds, or a share.
fn amount(value: &Value) -> Option<f64> {
    let time = || parsed::<Span>(value).map(|span| span.0.as_secs_f64());
    value.as_f64().or_else(time).or_else(|| parsed::<Share>(value).map(|share| share.0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_setting_may_be_tightened_and_not_loosened() {
        for (key, first, stricter, looser) in [
            ("level", json!("standard"), json!("long"), json!("quick")),
            ("duration", json!("10m"), json!("forever"), json!("9m")),
            ("duration", json!("forever"), json!("1m"), json!("59s")),
            ("tests", json!(["bf16"]), json!(["fp8", "bf16"]), json!(["fp8"])),
            ("allow", json!(["xid"]), json!([]), json!(["xid", "ecc"])),
            ("cycles", json!(10), json!(11), json!(null)),
            ("gpus", json!(4), json!(null), json!(3)),
            ("slow-threshold", json!("15%"), json!("9%"), json!("100%")),
            ("timeout", json!("10s"), json!("500ms"), json!("1m")),
            ("slo", json!("1s"), json!("900ms"), json!(null)),
            ("verify", json!(true), json!(true), json!(false)),
            ("model", json!(["a"]), json!(["a"]), json!(["b"])),
        ] {
            let settings = |value: &Value| Settings::from_iter([(key.into(), value.clone())]);
            let judged =
                |own| asks_as_much(key, [&settings(&first), &settings(own)], 60_000_000_000);
            assert_eq!([judged(&stricter), judged(&looser)], [true, false], "{key} {first}");
        }
    }
}
