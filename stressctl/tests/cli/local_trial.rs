//! Trials on this machine.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    support::{read_json, send, stressctl},
    trial_support::*,
};

const NONE: [u32; 0] = [];

#[test]
fn smoke_passes_and_says_where_everything_is() {
    let lab = Lab::new(&[""]);
    let ran = stressctl(lab.path(), "start smoke").expect(0);
    let trial =
        fs::read_dir(lab.path().join("runs/smoke")).unwrap().next().unwrap().unwrap().path();
    let logs = trial.join("logs/simulated").display().to_string();
    assert_has(&ran.stdout, &[&logs, "stressctl stop smoke --trial=", "trial verdict: PASS"]);
    for case in ["0-churn", "1-verify"] {
        let summary = read_json(trial.join("results").join(case).join("summary.json"));
        assert_eq!(
            (&summary["verdict"], summary["gpus"].as_array().unwrap().len()),
            (&json!("pass"), 4)
        );
        assert!(summary["gpus"][0]["worker"].as_str().unwrap().starts_with("127.0.0.1:"));
    }
    assert_eq!(lab.processes(), NONE);
    assert_has(&stressctl(lab.path(), "status smoke").expect(0).stdout, &["ended", "PASS"]);
}

#[test]
fn cases_run_in_order_on_the_same_workers_and_the_worst_verdict_wins() {
    let impossible = "require = 'infer.e2e.p99<1us'\n";
    let logged = "log-actions = 'actions.tsv'\n";
    let lab = Lab::new(&[&simulated(2), BRIEF_CASE, impossible, LONG_CASE, BRIEF_CASE, logged]);
    lab.run("start", "--skip 1").expect(1);
    assert_eq!(lab.json("state.json")["cases"], json!(["fail", "skipped", "pass"]));
    let workers =
        |case| lab.json(&format!("results/{case}-run/summary.json"))["settings"]["workers"].clone();
    assert_eq!((workers(0), workers(0).as_array().unwrap().len()), (workers(2), 2));
    assert!(lab.file("results/2-run/actions.tsv").exists());

    let before = lab.json("trial.json");
    assert_has(&lab.run("start", "").expect(2).stderr, &["exists; choose another name"]);
    assert_eq!(lab.json("trial.json"), before);
}

#[test]
fn each_sweep_can_be_a_case() {
    let lab = Lab::new(&[
        &simulated(3),
        "[[cases]]\nkind = 'sweep broadcast'\ncounts = [1, 3]\nsteps = 5\n",
        "[[cases]]\nkind = 'sweep fanout'\n",
        "[[cases]]\nkind = 'sweep cpu'\ncounts = 3\nactions = 60\nfixed-actions = 60\n",
        "span = '300ms'\nrepeat = 1\n",
    ]);
    lab.run("start", "--ignore-worker-errors --log-level info").expect(0);
    for (file, row) in [
        ("0-sweep-broadcast/broadcast.csv", "\n3,total,"),
        ("1-sweep-fanout/fanout.csv", "\n3,zero,"),
        ("2-sweep-cpu/cpu.csv", "\n60,3,1,"),
    ] {
        assert_has(&fs::read_to_string(lab.file("results").join(file)).unwrap(), &[row]);
    }
}

#[test]
fn a_search_can_be_a_case_and_its_settings_read_back() {
    // No Infer takes under 1 ms, so the outcome does not depend on the machine.
    let search = "[[cases]]\nkind = 'search'\nslo = '1ms'\ncopies = 1\nmin-rate = 250\n";
    let lab = Lab::new(&[&simulated(2), search]);
    assert_has(&lab.run("start", "--keep-on-failure").expect(1).stdout, &["no rate passes"]);
    let settings = lab.json("results/0-search/search.json")["settings"].clone();
    assert_eq!(settings["workers"].as_array().unwrap().len(), 2);

    fs::write(lab.path().join("again.toml"), crate::config::as_toml(&settings)).unwrap();
    stressctl(lab.path(), "search --config again.toml --out again").expect(1);
    assert_eq!(read_json(lab.path().join("again/search.json"))["settings"], settings);
    stressctl(lab.path(), "search --config again/search.json --out third").expect(1);
    assert_eq!(read_json(lab.path().join("third/search.json"))["settings"], settings);
}

#[test]
fn a_killed_worker_is_named_and_ends_the_trial() {
    let lab = Lab::new(&[&simulated(3), LONG_CASE, BRIEF_CASE]);
    let launcher = lab.launch("");
    lab.await_first_interval();
    send(lab.worker_pid(1), Signal::SIGKILL);
    assert_has(&launcher.finish().expect(1).stderr, &["worker w/1 was killed by SIGKILL"]);
    assert_eq!(lab.json("state.json")["cases"], json!(["fail", "not-run"]));
    assert_eq!(lab.processes(), NONE);
}

#[test]
fn workers_that_never_come_are_named_with_the_end_of_their_logs() {
    let script = format!("[ $2 = 0 ] && {BECOME_WORKER}; seq 100; echo stuck $2; sleep 600");
    let lab = Lab::new(&["start-timeout = '6s'\n", &scripted(3, &script), BRIEF_CASE]);
    let ran = lab.run("start", "").expect(3);
    assert_has(&ran.stdout, &["worker w/1 never came in 6s", "worker w/2 never came", "| stuck 2"]);
    assert!(!ran.stdout.contains("| 50\n"));
    assert_eq!(lab.processes(), NONE);
}

#[test]
fn a_trial_can_go_on_without_a_worker_but_passes_only_if_that_is_allowed() {
    let group = scripted(3, &format!("[ $2 = 1 ] && echo no GPU >&2 && exit 7; {BECOME_WORKER}"));
    for (flags, allowance, code, case) in [
        ("", "", 3, "not-run"),
        ("--ignore-worker-errors", "", 1, "pass"),
        ("--ignore-worker-errors", "allow = ['missing-worker']", 0, "pass"),
    ] {
        let lab = Lab::new(&[&group, BRIEF_CASE, allowance]);
        let ran = lab.run("start", flags).expect(code);
        assert_has(&ran.stdout, &["lost: w/1 exited with status 7", "| no GPU"]);
        assert_eq!(lab.json("state.json")["cases"], json!([case]));
    }
}

#[test]
fn an_address_from_another_trial_is_not_used() {
    let earlier = Lab::new(&[&simulated(1), LONG_CASE]);
    earlier.run("start", "--detach").expect(0);
    earlier.await_first_interval();
    let stale = earlier.file("workers/w/0.ready.json");
    let script = format!("cp '{}' runs/e/t/workers/w/; sleep 600", stale.display());
    let lab = Lab::new(&["start-timeout = '6s'\n", &scripted(1, &script), BRIEF_CASE]);
    assert_has(&lab.run("start", "").expect(3).stderr, &["w/0 never came"]);
    assert!(lab.file("workers/w/0.ready.json").exists());
}

#[test]
fn a_command_can_announce_its_address_but_cannot_take_a_port_in_use() {
    let command = json!([PROGRAM, "worker-sim", "--listen", "127.0.0.1:0"]);
    let group = format!("[[workers]]\nkind = 'command'\ncommand = {command}\n");
    Lab::new(&[&group, BRIEF_CASE]).run("start", "").expect(0);

    let holder = crate::support::worker(1, &[]);
    let port = format!("port = {}\n", holder.address().port());
    assert_has(
        &Lab::new(&[&group, &port, BRIEF_CASE]).run("start", "").expect(3).stderr,
        &["is in use"],
    );
}

#[test]
fn local_workers_get_cards_of_their_own() {
    let script = format!("echo \"cards $CUDA_VISIBLE_DEVICES.\"; {BECOME_WORKER} --gpus 2");
    let lab = Lab::new(&[&scripted(2, &script), "gpus = 2\n", BRIEF_CASE]);
    let mut start = assert_cmd::Command::new(PROGRAM);
    start.args(["start", "e", "--trial", "t"]).env("CUDA_VISIBLE_DEVICES", "4,5,6,7");
    start.current_dir(lab.path()).assert().success();
    assert_has(&lab.run("logs", "--only w/0").expect(0).stdout, &["cards 4,5."]);
    assert_has(&lab.run("logs", "--only w/1").expect(0).stdout, &["cards 6,7."]);
}

#[test]
fn a_worker_with_fewer_gpus_than_its_group_fails_the_trial() {
    let short = scripted(2, &format!("{BECOME_WORKER} --gpus $((4 - $2))")) + "gpus = 4\n";
    let small = "[[workers]]\nkind = 'simulated'\ngpus = 2\n";
    let lab = Lab::new(&[&short, small, BRIEF_CASE, BRIEF_CASE, "expect-gpus = 2\n"]);
    lab.run("start", "").expect(1);
    assert_eq!(lab.json("state.json")["cases"], json!(["fail", "pass"]));
    let summary = lab.json("results/0-run/summary.json");
    assert_eq!(summary["settings"]["expect-gpus"], json!([4, 4, 2]));
    let findings = summary["findings"].as_array().unwrap().iter();
    let missing = findings.filter(|finding| finding["kind"] == "missing-gpu");
    let named: Vec<_> = missing.map(|finding| &finding["worker"]).collect();
    assert_eq!(named, [&lab.json("workers/w/1.ready.json")["address"]]);
}

#[test]
fn ctrl_c_drains_the_case_and_stops_everything_even_if_failures_are_kept() {
    let lab = Lab::new(&[&simulated(2), LONG_CASE]);
    let launcher = lab.launch("--keep-on-failure");
    lab.await_first_interval();
    launcher.send(Signal::SIGINT);
    assert_has(&launcher.finish().expect(1).stderr, &["it was stopped"]);
    lab.assert_drained();
    assert_eq!(lab.processes(), NONE);
}

#[test]
fn sigkill_of_any_of_our_processes_leaves_nothing_behind() {
    // A worker that ignores SIGTERM, with a child of its own.
    let group = scripted(2, &format!("trap '' TERM; sleep 600 & {BECOME_WORKER}"));
    for victim in ["launcher", "controller", "keeper"] {
        let lab = Lab::new(&[&group, LONG_CASE]);
        let launcher = lab.launch("");
        lab.await_first_interval();
        assert!(lab.processes().len() >= 9);
        match victim {
            "launcher" => launcher.send(Signal::SIGKILL),
            "controller" => send(pid(&lab.json("controller.json")["pid"]), Signal::SIGKILL),
            _ => send(pid(&lab.json("workers/w/0.ready.json")["keeper"]["pid"]), Signal::SIGKILL),
        }
        assert_ne!(launcher.finish().code, Some(0));
        wait_for(&format!("the end of all after the {victim}"), || lab.processes().is_empty());
        assert_has(&lab.run("status", "").expect(0).stdout, &["ended", "trial verdict: FAIL"]);
    }
}

#[test]
fn a_detached_trial_is_inspected_and_stopped_from_elsewhere_and_no_other_is_touched() {
    let [lab, other] =
        [(); 2].map(|()| Lab::new(&[&simulated(2), &LONG_CASE.replace("1h", "forever")]));
    for lab in [&lab, &other] {
        lab.run("start", "--detach").expect(0);
        lab.await_first_interval();
    }
    let out = lab.path().join("runs").display().to_string();
    let from_afar = |words: &[&str]| {
        stressctl_words("/".as_ref(), &[words, &["e", "--trial", "t", "--out", &out]].concat())
            .expect(0)
            .stdout
    };
    assert_has(&from_afar(&["status"]), &["t of e: running", "w/0-1", "listening"]);
    assert_has(&from_afar(&["logs"]), &["==> w/1 <==", "listening on", "2 GPUs ready"]);
    assert_eq!(
        from_afar(&["logs", "--only", "controller", "-n", "3"])
            .lines()
            .next()
            .map(|l| l.starts_with("waiting")),
        Some(false)
    );

    std::thread::scope(|scope| {
        let follower = scope.spawn(|| from_afar(&["logs", "--follow"]));
        assert_has(&from_afar(&["stop"]), &["trial verdict: PASS: it was stopped"]);
        assert_has(&follower.join().unwrap(), &["== case 0, run: PASS"]);
    });
    lab.assert_drained();
    assert_eq!(lab.processes(), NONE);
    assert!(is_alive(other.worker_pid(0)));
    assert_has(&from_afar(&["stop"]), &["trial verdict: PASS"]);
    assert_has(
        &stressctl(lab.path(), "stop e --trial u").expect(2).stderr,
        &["no trial \"u\"", "[\"t\"]"],
    );
}

#[test]
fn the_time_limit_ends_a_trial() {
    let lab = Lab::new(&["time-limit = '3s'\n", &simulated(2), LONG_CASE]);
    assert_has(&lab.run("start", "").expect(1).stderr, &["time limit of 3s"]);
    assert_eq!(lab.processes(), NONE);
}

#[test]
fn workers_are_kept_after_a_failure_until_stop_or_the_time_limit() {
    let failing = [BRIEF_CASE, "expect-gpus = 2\n"].concat();
    let lab = Lab::new(&[&simulated(1), &failing]);
    assert_has(&lab.run("start", "--keep-on-failure").expect(1).stdout, &["workers are kept"]);
    let address = lab.json("workers/w/0.ready.json")["address"].clone();
    let rerun = format!("--workers {} --warmup 0s --duration 1s", address.as_str().unwrap());
    stressctl(lab.path(), &rerun).expect(0);
    assert_has(&lab.run("stop", "").expect(0).stdout, &["trial verdict: FAIL"]);
    assert_eq!(lab.processes(), NONE);

    let lab = Lab::new(&["time-limit = '5s'\n", &simulated(1), &failing]);
    lab.run("start", "--keep-on-failure").expect(1);
    wait_for("the time limit", || lab.processes().is_empty());
}

#[test]
fn names_paths_and_values_stay_text() {
    assert_text_stays_text("local", "o u,t\\$x");
}
