//! `--config`.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    support::{read_json, stressctl},
    trial_support::assert_has,
};

pub fn as_toml(settings: &Value) -> String {
    // A file that lists no workers is refused.
    let is_given = |&(key, value): &(&String, &Value)| {
        !value.is_null() && (key != "workers" || *value != json!([]))
    };
    let given = settings.as_object().unwrap().iter().filter(is_given);
    given.fold("format = 1\n".into(), |file, (key, value)| file + &format!("{key} = {value}\n"))
}

/// The settings that a run with this file and these flags stores.
fn settings(folder: &Path, file: &str, flags: &str) -> Value {
    fs::write(folder.join("run.toml"), file).unwrap();
    let ran = stressctl(folder, &format!("--config run.toml --out out --overwrite {flags}"));
    assert!(matches!(ran.code, Some(0 | 1)), "{}", ran.stderr);
    read_json(folder.join("out/summary.json"))["settings"].clone()
}

#[test]
fn stored_settings_read_back_as_the_same_settings() {
    let folder = tempfile::tempdir().unwrap();
    for flags in [
        "",
        "--model resnet18_v2 --model resnet50_v2 --copies 3 --gpus 1 --seed 18446744073709551615 \
         --verify --verify-tolerance 0.07 --require infer.e2e.p99<15s --fail-on ecc,warning",
        "--no-infer --max-resident 3 --timeout 1500ms --expect-gpus 2",
        "--rate 12.5 --slo 50ms --arrivals gamma:2 --popularity zipf:1.1 --preload --copies 3",
    ] {
        let first = settings(folder.path(), "", &format!("--warmup 0s --duration 200ms {flags}"));
        assert_eq!(settings(folder.path(), &as_toml(&first), ""), first);
        let ran = stressctl(folder.path(), "run --config out/summary.json --out out --overwrite");
        assert!(matches!(ran.code, Some(0 | 1)), "{}", ran.stderr);
        assert_eq!(read_json(folder.path().join("out/summary.json"))["settings"], first);
    }
}

#[test]
fn a_summary_of_any_version_gives_its_settings() {
    let folder = tempfile::tempdir().unwrap();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    let mut summary = read_json(fixtures.join("open-loop/summary.json"));
    let rerun = |summary: &Value| {
        fs::write(folder.path().join("old.json"), summary.to_string()).unwrap();
        stressctl(folder.path(), "--config old.json --warmup 0s --duration 1s --out . --overwrite")
    };
    summary["settings"]["novel"] = 1.into();
    assert_has(&rerun(&summary).expect(0).stderr, &["no setting \"novel\""]);
    let stored = &read_json(folder.path().join("summary.json"))["settings"];
    let keys = ["rate", "slo", "max-resident", "duration"];
    assert_eq!(json!(keys.map(|key| &stored[key])), json!([500.0, "15ms", 15, "1s"]));

    summary["settings"]["copies"] = json!({});
    assert_has(&rerun(&summary).expect(2).stderr, &["old.json: invalid value '{}'"]);
    assert_has(&rerun(&json!({"format": 1})).expect(2).stderr, &["missing field `settings`"]);
}

#[test]
fn a_flag_turns_off_the_files_switch_and_what_needs_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = "warmup = '0s'\nduration = '200ms'\ncopies = 2\nverify = true\n\
                verify-tolerance = '1%'\nno-churn = true\n";
    let stored =
        settings(folder.path(), file, "--verify=false --no-infer=false --send-inputs=true");
    let keys = ["verify", "verify-tolerance", "no-churn", "no-infer", "send-inputs"];
    assert_eq!(json!(keys.map(|key| &stored[key])), json!([false, null, true, false, true]));
    for line in
        ["--verify=false --verify", "--verify=no", "--verify false", "sweep cpu --verify=false"]
    {
        stressctl(folder.path(), line).expect(2);
    }
}

#[test]
fn flags_replace_the_files_values_lists_and_rivals() {
    let folder = tempfile::tempdir().unwrap();
    let file = "format = 1\nwarmup = '0s'\nduration = '1h'\ncopies = 7\nbatch = 2\n\
                model = ['absent', 'missing']\nno-infer = true\n";
    let flags = "--duration 200ms --copies 40 --model resnet18_v2 --no-churn --format jsonl";
    let stored = settings(folder.path(), file, flags);
    let keys = ["duration", "copies", "batch", "model", "no-infer", "no-churn"];
    assert_eq!(
        json!(keys.map(|key| &stored[key])),
        json!(["200ms", 40, 2, ["resnet18_v2"], false, true])
    );
}

#[test]
fn a_mistake_is_refused_with_its_line_and_a_flags_is_not_blamed_on_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str, flags: &str| {
        fs::write(folder.path().join("run.toml"), format!("# mine\r\n{line}\r\n")).unwrap();
        stressctl(folder.path(), &format!("--config run.toml {flags}")).expect(2).stderr
    };
    for (line, complaint) in [
        ("max_loads = 2", "the nearest valid key is \"max-loads\""),
        ("config = 'other.toml'", "unknown key"),
        ("warmup = 5", "with its unit"),
        ("warmup = 5s", ""),
        ("copies = -1", "invalid value '-1'"),
        ("copies = 0", "at least 1"),
        ("workers = ''", "the list is empty"),
        ("format = 2", "format 1, not 2"),
    ] {
        assert_has(&run(line, ""), &["run.toml, line 2: ", complaint]);
    }
    for flags in ["--copies 0", "--copies x", "--copies"] {
        assert!(!run("copies = 3", flags).contains("line 2"));
    }
}

#[test]
fn a_sweep_takes_its_own_keys() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("s.toml"), "counts = [1, 2]\nsteps = 3\nout = 'out'").unwrap();
    stressctl(folder.path(), "sweep broadcast --config s.toml --counts 3").expect(0);
    let table = fs::read_to_string(folder.path().join("out/broadcast.csv")).unwrap();
    assert!(table.contains("\n3,total,") && !table.contains("\n2,total,"));
    assert_has(
        &stressctl(folder.path(), "sweep cpu --config s.toml").expect(2).stderr,
        &["line 2"],
    );
}

#[test]
fn a_value_that_is_the_usual_default_still_counts() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.csv"), "time\n0\n0.5\n1.2\n").unwrap();
    // A trace has no warm-up unless it is asked for.
    let stored = settings(folder.path(), "trace = 't.csv'\nwarmup = '1s'", "");
    assert_eq!(stored["warmup"], "1s");
    assert_eq!(settings(folder.path(), &as_toml(&stored), ""), stored);
}
