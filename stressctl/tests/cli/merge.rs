//! `merge`, and trials on this machine whose workers several controllers share.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{support::*, trial_support::*};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
const THREE: &str = "controllers = 3\n";

#[test]
fn format_1_is_merged_into_a_run_that_opens_like_any_other() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| stressctl(folder.path(), line);
    let line = format!("merge {FIXTURES}/shares/0 {FIXTURES}/shares/1 --out all");
    let ran = run(&line).expect(1);
    assert_has(&ran.stdout, &["on like GPUs", "verdict: FAIL", "bad hosts"]);
    let summary = read_json(folder.path().join("all/summary.json"));
    assert_eq!(statuses(&summary), "127.0.0.1:39001 pass, 127.0.0.1:39002 fail");
    assert_eq!(blamed(&summary), "slow-gpu 127.0.0.1:39002");
    assert_eq!(summary["checks"]["corrupt-output"], "passed");
    assert!(summary["infer"]["e2e_ns"]["p99"].is_u64());
    for file in ["intervals.jsonl", "gpus.csv", "bad-gpus.csv", "junit.xml", "report.html"] {
        assert!(folder.path().join("all").join(file).exists(), "{file}");
    }
    run("report all").expect(0);
    run("compare all all").expect(0);
    let retest = stress_launch::retest::Retest::read(&folder.path().join("all"), true).unwrap();
    // Its rate was for both workers, so one cannot be given it alone.
    assert_eq!(retest.workers, ["127.0.0.1:39001", "127.0.0.1:39002"]);

    assert_has(&run(&line).expect(2).stderr, &["--overwrite"]);
    run(&format!("{line} --overwrite")).expect(1);
    let earlier = format!("merge {FIXTURES}/healthy --out again");
    assert_has(&run(&earlier).expect(2).stderr, &["no merge.json", "an earlier version"]);
    assert_has(&run("merge absent --out again").expect(2).stderr, &["holds no run's results"]);
    assert!(!folder.path().join("again").exists());
}

/// `merged-checks` is what release 5367011 made of the same two runs.
#[test]
fn format_1_checks_merge_to_the_verdict_that_they_had() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| stressctl(folder.path(), line);
    run(&format!("merge {FIXTURES}/checks/0 {FIXTURES}/checks/1 --out all")).expect(1);
    let judged = |path: &str| {
        let summary = read_json(folder.path().join(path).join("summary.json"));
        let pick = |list: &str, keys: [&str; 6]| {
            let items = summary[list].as_array().unwrap().iter();
            Vec::from_iter(items.map(|item| keys.map(|key| item[key].clone())))
        };
        let findings = pick("findings", ["kind", "severity", "worker", "gpu", "action", "message"]);
        let gpus = pick("gpus", ["worker", "gpu", "status", "facts", "infer", "outputs_checked"]);
        let rates =
            summary["gpus"].as_array().unwrap().iter().flat_map(|gpu| gpu["rates"].as_object());
        let rates =
            rates.flatten().map(|(_, rate)| ["value", "floor"].map(|key| rate[key].clone()));
        (findings, gpus, Vec::from_iter(rates), summary["verdict"].clone())
    };
    assert_eq!(judged("all"), judged(&format!("{FIXTURES}/merged-checks")));
    assert_has(
        &run(&format!("compare {FIXTURES}/merged-checks all")).expect(0).stdout,
        &["still bad (3)"],
    );
}

#[test]
fn a_format_1_run_of_an_llm_server_merges_and_compares() {
    let folder = tempfile::tempdir().unwrap();
    stressctl(folder.path(), &format!("merge {FIXTURES}/llm --out all")).expect(0);
    let [then, now] = [format!("{FIXTURES}/llm"), "all".into()]
        .map(|run| read_json(folder.path().join(run).join("summary.json")));
    assert_eq!(now["tokens"]["ttft_ns"]["p50"], then["tokens"]["ttft_ns"]["p50"]);
    assert_eq!(now["checks"]["slow-gpu"], "passed");
    stressctl(folder.path(), &format!("compare {FIXTURES}/llm all")).expect(0);
}

fn share(lab: &Lab, case: &str, share: usize) -> Value {
    lab.json(&format!("results/{case}/shares/{share}/summary.json"))
}

#[test]
fn controllers_share_the_workers_and_the_load_and_the_result_is_their_merge() {
    let larger = "[[workers]]\nname = 'large'\nkind = 'simulated'\ngpus = 4\n";
    let open = "[[cases]]\nwarmup = '0s'\ncopies = 2\n";
    let lab = Lab::new(&[
        THREE,
        &simulated(3),
        "gpus = 1\n",
        larger,
        &format!("{open}rate = 70\narrivals = 'constant'\nduration = '1s'\n"),
        "require = 'requests.offered>=70'\n",
        &format!("{open}trace = 'trace.csv'\nlog-actions = 'actions.tsv'\n"),
        "[[cases]]\nkind = 'check'\nlevel = 'passive'\n",
    ]);
    let trace: String = (0..70).map(|step| format!("{}\n", f64::from(step) / 100.0)).collect();
    fs::write(lab.path().join("trace.csv"), format!("time\n{trace}")).unwrap();
    assert_has(
        &lab.run("start", "--dry-run").expect(0).stdout,
        &["--share=2/3", "stressctl merge"],
    );
    let ran = lab.run("start", "").expect(0);
    assert_has(&ran.stdout, &["measured on 7 GPUs", "trial verdict: PASS"]);

    for case in ["0-run", "1-run"] {
        let merged = lab.json(&format!("results/{case}/summary.json"));
        assert_eq!(merged["requests"]["offered"], 70);
        let workers = merged["gpus"].as_array().unwrap().iter().map(|gpu| gpu["worker"].clone());
        let mut workers = Vec::from_iter(workers);
        workers.dedup();
        assert_eq!(json!(workers), merged["settings"]["workers"]);
        assert_eq!(merged["settings"]["expect-gpus"], json!([1, 1, 1, 4]));
        assert_eq!(merged["settings"].get("share"), None);
        for (index, gpus) in [5, 1, 1].into_iter().enumerate() {
            let own = share(&lab, case, index);
            assert_eq!(own["gpus"].as_array().unwrap().len(), gpus);
            assert!(own["requests"]["offered"].as_u64().unwrap().abs_diff(10 * gpus as u64) <= 2);
        }
    }
    assert_eq!(share(&lab, "0-run", 1)["verdict"], "fail");
    assert!(lab.file("results/1-run/shares/2/actions.tsv").exists());
    assert_eq!(lab.json("results/2-check/summary.json")["gpus"].as_array().unwrap().len(), 7);
    assert_has(&lab.run("logs", "--only controller/1").expect(0).stdout, &["1 GPU ready"]);
    stressctl(lab.path(), "report runs/e/t").expect(0);
    assert_eq!(lab.processes(), [0; 0]);
}

#[test]
fn stop_drains_every_share_and_merges_them() {
    let lab = Lab::new(&[THREE, &simulated(3), LONG_CASE]);
    let launcher = lab.launch("");
    lab.await_shares(3);
    lab.run("stop", "").expect(0);
    launcher.finish().expect(1);
    lab.assert_drained();
    assert_eq!(lab.json("results/0-run/summary.json")["gpus"].as_array().unwrap().len(), 3);
    assert_eq!(lab.processes(), [0; 0]);
}

#[test]
fn a_share_that_is_killed_fails_its_case_and_the_next_still_runs() {
    let forever = LONG_CASE.replace("1h", "forever");
    let lab = Lab::new(&[THREE, &simulated(3), &forever, BRIEF_CASE]);
    let launcher = lab.launch("");
    lab.await_shares(3);
    let is_the_share = |pid: &u32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline"));
        words.is_ok_and(|words| words.contains("--share=1/3"))
    };
    send(lab.processes().into_iter().find(is_the_share).unwrap(), Signal::SIGKILL);
    let ran = launcher.finish().expect(1);
    assert_has(&ran.stdout, &["the share of controller 1 was killed by SIGKILL"]);
    assert_eq!(lab.json("state.json")["cases"], json!(["fail", "pass"]));
    let merged = lab.json("results/0-run/summary.json");
    assert_eq!(merged["verdict"], "fail");
    let worker = merged["settings"]["workers"][1].as_str().unwrap();
    assert_has(&blamed(&merged), &["incomplete -", &format!("incomplete {worker}")]);
    assert_eq!(lab.processes(), [0; 0]);
}

#[test]
fn what_cannot_be_shared_is_refused_before_anything_starts() {
    for (workers, case, complaint) in [
        (2, "", "line 3: 3 controllers cannot share 2 worker(s)"),
        (3, "kind = 'search'\nslo = '1s'", "a search picks each rate"),
        (3, "kind = 'sweep fanout'", "a sweep measures one controller"),
        (3, "prometheus = 9100", "needs controllers = 1"),
        (3, "log-actions = '/tmp/actions.tsv'", "needs controllers = 1"),
        (3, "share = '0/2'", "the trial does"),
    ] {
        let lab = Lab::new(&[THREE, &simulated(workers), "[[cases]]\n", case]);
        assert_has(&lab.run("start", "").expect(2).stderr, &[complaint]);
        assert!(!lab.path().join("runs").exists());
    }
}
