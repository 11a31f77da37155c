//! `report` and `compare`, which read stored results. The fixtures are format 1 as it was first
//! written, and must stay readable: add to them, but do not write them again.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, read_json, stressctl, worker};

/// A scratch copy of the fixtures.
fn fixtures() -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    for name in ["healthy", "healthy-again", "slow", "open-loop", "search"] {
        let into = copy.path().join(name);
        fs::create_dir(&into).unwrap();
        for file in fs::read_dir(fixtures.join(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), into.join(file.file_name())).unwrap();
        }
    }
    copy
}

fn report(folder: &TempDir, name: &str) -> String {
    stressctl(folder.path(), &format!("report {name}")).expect(0);
    fs::read_to_string(folder.path().join(name).join("report.html")).unwrap()
}

fn edit(path: impl AsRef<Path>, change: impl FnOnce(&mut Value)) {
    let mut json = read_json(&path);
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

#[track_caller]
fn assert_in_order(page: &str, parts: &[&str]) {
    parts
        .iter()
        .fold(page, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no {part}")).1);
}

#[test]
fn format_1_is_still_read() {
    let folder = fixtures();
    let page = report(&folder, "slow");
    let sections = [
        "Over time",
        "Profiled, measured",
        "Where the time goes",
        "The latency tail",
        ">GPUs<",
        "Settings",
    ];
    assert_in_order(
        &page,
        &[&["class=\"warning\">PASS, with 1 warning; ", "slow-gpu (warning)"], &sections[..]]
            .concat(),
    );
    assert!(page.contains("GPU 1: 3.55 ms, +30.0%"));
    assert!(!page.contains("<script") && !page.contains(" src=") && !page.contains(" href="));
    assert_in_order(&report(&folder, "open-loop"), &["goodput", "SLO", "never served"]);
    assert_in_order(
        &report(&folder, "search"),
        &[">PASS<", "is the highest rate", "<svg", "too close to call"],
    );
}

#[test]
fn what_cannot_be_read_is_named() {
    let folder = fixtures();
    edit(folder.path().join("slow/summary.json"), |summary| *summary = json!({"format": 2}));
    let intervals = folder.path().join("healthy/intervals.jsonl");
    fs::write(&intervals, fs::read_to_string(&intervals).unwrap().replacen('\n', "\noops\n", 1))
        .unwrap();
    for (line, expected) in [
        ("report slow", "it has format 2"),
        ("report healthy", "line 2: expected value"),
        ("report nowhere", "holds no run's results"),
        ("compare open-loop nowhere", "holds no run's results"),
    ] {
        let ran = stressctl(folder.path(), line).expect(2);
        assert!(ran.stderr.contains(expected), "{line}: {}", ran.stderr);
    }
}

#[test]
fn a_run_and_the_report_command_write_the_same_page() {
    let folder = tempfile::tempdir().unwrap();
    stressctl(folder.path(), "--warmup 0s --duration 1s --interval 250ms --out run").expect(0);
    let first = fs::read_to_string(folder.path().join("run/report.html")).unwrap();
    assert!(first == report(&folder, "run") && first.contains("<polyline"));
}

#[test]
fn a_killed_run_has_a_report() {
    let (folder, worker) = (fixtures(), worker(2, &["errors:gpu=1"]));
    let mut run = Command::new(env!("CARGO_BIN_EXE_stressctl"))
        .current_dir(&folder)
        .args(["--workers", &worker.address().to_string(), "--duration", "3m", "--out", "run"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (intervals, began) = (folder.path().join("run/intervals.jsonl"), Instant::now());
    let written = || fs::read_to_string(&intervals).unwrap_or_default();
    while !written().contains("action-errors") && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(50));
    }
    run.kill().and_then(|()| run.wait()).unwrap();
    fs::write(&intervals, written() + "{\"end_ns\":12").unwrap();
    let parts = [
        ">INCOMPLETE<",
        "on 2 GPUs",
        "was killed",
        "action-errors (failure)",
        "<polyline",
        "2.73 ms",
        "found\" title",
    ];
    assert_in_order(&report(&folder, "run"), &parts);
    let shown = stressctl(folder.path(), "compare healthy run").expect(1).stdout;
    assert!(shown.contains("a new action-errors failure"), "{shown}");
}

#[test]
fn text_from_workers_and_files_stays_text() {
    let (folder, hostile) = (fixtures(), "\"><img src=x>\u{1b}[2J");
    edit(folder.path().join("slow/summary.json"), |summary| {
        for key in ["worker", "model", "message", "remedy"] {
            summary["findings"][0][key] = hostile.into();
        }
        summary["gpus"][1]["worker"] = hostile.into();
        summary["models"][0]["name"] = hostile.into();
        summary["models"] = json!([summary["models"][0], summary["models"][0]]);
        summary["notes"] = json!([hostile]);
        summary["settings"][hostile] = json!([hostile]);
    });
    fs::remove_file(folder.path().join("slow/intervals.jsonl")).unwrap();
    let page = report(&folder, "slow");
    assert!(page.matches("&quot;&gt;&lt;img src=x&gt;\\u{1b}").count() >= 10);
    assert!(!page.contains("<img") && !page.contains('\u{1b}'));
    let shown = stressctl(folder.path(), "compare slow healthy").expect(0).stdout;
    assert!(shown.contains("<img src=x>\\u{1b}") && !shown.contains('\u{1b}'));
}

#[test]
fn one_slow_gpu_among_8000_stands_out_on_a_small_page() {
    let folder = fixtures();
    edit(folder.path().join("slow/summary.json"), |summary| {
        let copy = |of: &Value, index: usize| {
            let mut copy = of.clone();
            copy["worker"] = format!("{index:0>200}:12345").into();
            copy
        };
        let gpu = |index| copy(&summary["gpus"][usize::from(index == 6543)], index);
        summary["gpus"] = (0..8000).map(gpu).collect();
        summary["findings"] = (0..8000).map(|index| copy(&summary["findings"][0], index)).collect();
    });
    let page = report(&folder, "slow");
    assert_eq!(page.matches("class=\"h4 found\" title=").count(), 2, "one in each map");
    assert_eq!(page.matches("<i class=\"h0\"></i>").count(), 2 * 7999 + 1, "and the key");
    assert!(page.len() < 1_000_000, "{} bytes", page.len());
}

#[test]
fn two_runs_of_a_healthy_fleet_compare_equal() {
    let folder = fixtures();
    for line in ["compare healthy healthy-again", "compare healthy-again/summary.json healthy"] {
        let shown = stressctl(folder.path(), line).expect(0).stdout;
        assert!(
            shown.contains("B is no worse") && !shown.contains("settings that differ"),
            "{shown}"
        );
    }
}

#[test]
fn a_slowdown_of_a_tenth_does_not() {
    let (folder, worker) = (fixtures(), worker(2, &["slow:by=10%"]));
    let line = format!(
        "--workers {} --warmup 0s --duration 2s --interval 500ms --out now",
        worker.address()
    );
    stressctl(folder.path(), &line).expect(0);
    let shown = stressctl(folder.path(), "compare healthy now").expect(1).stdout;
    assert_in_order(
        &shown,
        &["duration: 3s -> 2s", "2.73 ms", "3.00 ms", "+10.0%", "B is WORSE", "Infer device mean"],
    );
    stressctl(folder.path(), "compare healthy slow").expect(1);
    stressctl(folder.path(), "compare healthy slow --tolerance 50%").expect(0);
    stressctl(folder.path(), "compare slow healthy").expect(0);
}

#[test]
fn a_new_failure_is_worse_whatever_the_figures() {
    let folder = fixtures();
    let mut finding = read_json(folder.path().join("slow/summary.json"))["findings"][0].take();
    (finding["kind"], finding["severity"]) = ("corrupt-output".into(), "failure".into());
    edit(folder.path().join("healthy-again/summary.json"), |summary| {
        summary["findings"] = json!([finding])
    });
    let shown = stressctl(folder.path(), "compare healthy healthy-again").expect(1).stdout;
    assert!(shown.contains("B is WORSE than A: a new corrupt-output failure"), "{shown}");
}

/// A trial's folder, whose cases are copies of these fixtures.
fn trial(folder: &TempDir, name: &str, verdict: &str, cases: &[(&str, &str)]) {
    let trial = folder.path().join(name);
    for (case, fixture) in cases {
        let into = trial.join("results").join(case);
        fs::create_dir_all(&into).unwrap();
        for file in fs::read_dir(folder.path().join(fixture)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), into.join(file.file_name())).unwrap();
        }
    }
    fs::write(trial.join("trial.json"), "{}").unwrap();
    fs::write(trial.join("state.json"), json!({"format": 1, "verdict": verdict}).to_string())
        .unwrap();
}

#[test]
fn trials_compare_case_by_case() {
    let folder = fixtures();
    trial(
        &folder,
        "a",
        "pass",
        &[("0-run", "healthy"), ("1-search", "search"), ("2-run", "healthy")],
    );
    trial(
        &folder,
        "b",
        "pass",
        &[("0-run", "healthy-again"), ("1-search", "search"), ("2-run", "slow")],
    );
    trial(&folder, "cut", "fail", &[("0-run", "healthy")]);
    let compare =
        |line: &str, status| stressctl(folder.path(), &format!("compare {line}")).expect(status);
    compare("b a", 0);
    compare("cut healthy-again", 0);
    assert_in_order(
        &compare("a b", 1).stdout,
        &[
            "== case 0, run",
            "== case 1, search",
            "highest rate",
            "== case 2",
            "WORSE than A: case 2, run (",
        ],
    );
    assert_in_order(
        &compare("a cut", 1).stdout,
        &["only A has results for case 1", "its trial did not pass"],
    );
    assert_in_order(&compare("a healthy", 2).stderr, &["several cases", "0-run, 1-search, 2-run"]);
    assert_in_order(&compare("search healthy", 2).stderr, &["only with a search"]);

    let links = [
        "stressctl trial",
        "results/1-search/report.html",
        "results/2-run/report.html",
        "1 warning",
    ];
    assert_in_order(&report(&folder, "b"), &links);
    let page = fs::read_to_string(folder.path().join("b/results/2-run/report.html")).unwrap();
    assert!(page == report(&folder, "slow"));
}

#[test]
fn a_search_is_worse_if_it_failed_at_a_rate_that_passed_before() {
    let folder = fixtures();
    let scaled = |name: &str, factor: f64| {
        let mut search = read_json(folder.path().join("search/search.json"));
        let scale = |rate: &mut Value| *rate = (rate.as_f64().unwrap() * factor).into();
        scale(&mut search["rate"]);
        search["probes"].as_array_mut().unwrap().iter_mut().for_each(|it| scale(&mut it["rate"]));
        fs::create_dir(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name).join("search.json"), search.to_string()).unwrap();
    };
    scaled("half", 0.5);
    scaled("near", 0.97);
    let compare =
        |line: &str, status| stressctl(folder.path(), &format!("compare {line}")).expect(status);
    assert_in_order(&compare("search half", 1).stdout, &["-50.0%", "WORSE than A: highest rate"]);
    assert_in_order(&compare("half search", 0).stdout, &["+100.0%", "better"]);
    assert_in_order(&compare("search near/search.json", 0).stdout, &["-3.0%", "same"]);
}
