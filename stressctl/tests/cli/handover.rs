//! What a run leaves for whoever mends the fleet: `junit.xml`, `bad-gpus.csv` and the bad hosts.

use std::{fs, net::TcpListener, os::unix::fs::PermissionsExt, path::Path};

use crate::{
    support::*,
    trial_support::{PROGRAM, assert_has},
};

/// Each case's name, outcome and message, once the totals are found to be right.
fn cases(folder: &Path) -> Vec<[String; 3]> {
    let xml = fs::read_to_string(folder.join("o/junit.xml")).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    for parent in document.descendants().filter(|node| node.has_attribute("tests")) {
        for (total, tag) in [("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")]
        {
            let count = parent.descendants().filter(|node| node.has_tag_name(tag)).count();
            assert!(parent.attribute(total).is_none_or(|it| it == count.to_string()), "{xml}");
        }
    }
    let case = |case: roxmltree::Node| {
        let outcome = case.children().find(|child| child.has_attribute("message"));
        let outcome = outcome.map(|it| (it.tag_name().name(), it.attribute("message").unwrap()));
        let (outcome, message) = outcome.unwrap_or(("passed", ""));
        [case.attribute("name").unwrap(), outcome, message].map(String::from)
    };
    document.descendants().filter(|node| node.has_tag_name("testcase")).map(case).collect()
}

#[track_caller]
fn assert_case(cases: &[[String; 3]], name: &str, outcome: &str, message: &str) {
    let is_it =
        |case: &[String; 3]| case[0] == name && case[1] == outcome && case[2].contains(message);
    assert!(cases.iter().any(is_it), "no {name}, {outcome}, {message} in {cases:#?}");
}

#[test]
fn bad_missing_and_unreached_gpus_are_handed_over() {
    let on_host = |host: u8, gpus, faults: &[&str]| {
        let builder = worker_sim::Simulator::builder().gpus(gpus);
        let builder = faults.iter().fold(builder, |it, fault| it.fault(fault.parse().unwrap()));
        builder.build().unwrap().listen(format!("127.0.0.{host}:0")).unwrap()
    };
    let workers = [on_host(1, 2, &[]), on_host(2, 2, &["xid:gpu=1"]), on_host(3, 1, &[])];
    let [sound, sick, short] = workers.each_ref().map(|worker| worker.address());
    let silent = TcpListener::bind("127.0.0.4:0").unwrap();
    let silent = silent.local_addr().unwrap();
    for command in ["check --level passive", "--warmup 0s --copies 4 --cycles 5"] {
        let folder = tempfile::tempdir().unwrap();
        let line =
            format!("{command} --workers {sound},{sick},{short},{silent} --expect-gpus 2 --out o");
        let line = line + " --ignore-worker-errors --connect-timeout 5s";
        let stdout = stressctl(folder.path(), &line).expect(1).stdout;
        let card = format!("{sick} GPU 1 (serial SIM-0-1, bus 0000:11:00.0): ");
        assert!(
            stdout.contains(&card)
                && stdout.ends_with(&format!("\nbad hosts: 127.0.0.[2-4]\n{SIMULATED}")),
            "{stdout}"
        );

        let read = |name| fs::read_to_string(folder.path().join("o").join(name)).unwrap();
        assert_has(&read("report.html"), &[&card, "bad hosts: 127.0.0.[2-4]"]);
        let all = read("gpus.csv");
        let bad = all.lines().filter(|line| !line.contains(",pass,"));
        assert_eq!(Vec::from_iter(read("bad-gpus.csv").lines()), Vec::from_iter(bad));
        assert_eq!(read("bad-gpus.csv").lines().count(), 4);

        let cases = cases(folder.path());
        assert_eq!(cases.iter().filter(|case| case[0].starts_with("127.")).count(), 7);
        assert_case(&cases, &format!("{sick} GPU 0"), "passed", "");
        assert_case(&cases, &format!("{sick} GPU 1"), "failure", "serial SIM-0-1");
        assert_case(&cases, &format!("{short} GPU 1"), "failure", "lists 1 of the 2");
        assert_case(&cases, &silent.to_string(), "failure", "missing-worker");
    }
}

#[test]
fn a_worker_with_fewer_gpus_than_its_peers_fails_a_check() {
    let (folder, workers) = (tempfile::tempdir().unwrap(), [worker(4, &[]), worker(3, &[])]);
    let [whole, short] = workers.each_ref().map(|worker| worker.address());
    let line = format!("check --level passive --workers {whole},{short} --out o");
    assert!(stressctl(folder.path(), &line).expect(1).stdout.contains("\nbad hosts: 127.0.0.1\n"));
    assert_case(&cases(folder.path()), &format!("{short} GPU 3"), "failure", "missing-gpu");
}

#[test]
fn idle_gpus_are_skipped_and_a_failure_of_the_whole_run_has_a_case() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(8, &[]));
    let line =
        "--rate 2 --arrivals constant --copies 1 --duration 2s --require infer.count>1000 --out o";
    let stdout = stressctl(folder.path(), &format!("{line} --workers {}", worker.address()))
        .expect(1)
        .stdout;
    assert!(
        stdout.ends_with(&format!("\nhosts with untested GPUs: 127.0.0.1\n{SIMULATED}")),
        "{stdout}"
    );
    let cases = cases(folder.path());
    assert_case(&cases, &format!("{} GPU 7", worker.address()), "skipped", "no measured work");
    assert_case(&cases, "the run as a whole", "failure", "requirement");
    assert_eq!(
        fs::read_to_string(folder.path().join("o/bad-gpus.csv")).unwrap().lines().count(),
        1
    );
}

#[test]
fn workers_that_keep_a_run_from_starting_are_named_and_leave_the_folder_free() {
    let (folder, silent) =
        (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let silent = silent.local_addr().unwrap().to_string();
    let check = |at: &str| {
        stressctl(folder.path(), &format!("check --level passive --out o --workers {at}"))
    };
    let stderr = check(&format!("{silent} --connect-timeout 200ms")).expect(3).stderr;
    assert!(stderr.ends_with("\nbad hosts: 127.0.0.1\n"), "{stderr}");
    assert_case(&cases(folder.path()), &silent, "failure", "cannot reach it");

    let worker = worker(1, &[]);
    assert!(!check(&worker.address().to_string()).expect(0).stdout.contains("hosts"));
    assert_eq!(cases(folder.path()), [[&format!("{} GPU 0", worker.address()), "passed", ""]]);
}

#[test]
fn a_run_that_cannot_start_never_leaves_a_passing_junit_file_or_takes_another_tools() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(1, &[]));
    let check =
        |flags: &str| stressctl(folder.path(), &format!("check --level passive --out o {flags}"));
    let sound = format!("--workers {}", worker.address());
    let junit = folder.path().join("o/junit.xml");
    fs::create_dir(folder.path().join("o")).unwrap();
    fs::write(&junit, "<testsuites name=\"pytest\"/>").unwrap();
    assert_has(&check(&sound).expect(2).stderr, &["junit.xml", "--overwrite"]);
    assert!(fs::read_to_string(&junit).unwrap().contains("pytest"));

    for (flags, status, cause) in [
        ("--workers 127.0.0.1:1 --connect-timeout 100ms", 3, "cannot reach it"),
        ("--floors absent", 2, "could not start: --floors"),
        ("--retest absent", 2, "could not start: --retest"),
    ] {
        check(&format!("{sound} --overwrite")).expect(0);
        check(&format!("{flags} --overwrite")).expect(status);
        let [[_, outcome, message]] = &cases(folder.path())[..] else { panic!("one case") };
        assert!(outcome == "failure" && message.contains(cause), "{message}");
        assert_eq!(read_json(folder.path().join("o/summary.json"))["verdict"], "pass");
    }
}

#[test]
fn the_one_card_to_replace_comes_first_and_has_a_page_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let mut fleet = Vec::from_iter((0..9).map(|_| worker(8, &["remap-pending"])));
    fleet.push(worker(8, &["remap-failed:gpu=7"]));
    let all = Vec::from_iter(fleet.iter().map(|worker| worker.address().to_string()));
    let check = |workers: &[String]| {
        let line =
            format!("check --level passive --out o --overwrite --workers {}", workers.join(","));
        stressctl(folder.path(), &line)
    };
    let stdout = check(&all).expect(1).stdout;
    assert!(stdout.lines().all(|line| line.chars().count() <= 100), "{stdout}");
    assert!(stdout.starts_with("replace    1 GPU\nreset-gpu  72 GPUs\n"), "{stdout}");
    let card = format!("{} GPU 7 (serial SIM-0-7, bus 0000:17:00.0)", all[9]);
    assert!(stdout.split("FAILURE").nth(1).unwrap().contains(&card), "{stdout}");
    let read = |name| fs::read_to_string(folder.path().join("o").join(name)).unwrap();
    assert_has(
        &read("bad-gpus.txt"),
        &[&format!("\n\nreplace: 1\n  {card}: ecc\n\nreset-gpu: 72\n")],
    );

    let page = read("cards/SIM-0-7.html");
    assert_has(
        &page,
        &["could not be remapped", "remap_failed", "stressctl check --level passive<"],
    );
    assert!(!page.contains("SIM-0-6") && !page.contains(&all[0]));
    let pages = || fs::read_dir(folder.path().join("o/cards")).unwrap().count();
    assert_eq!(pages(), 73, "cards that share a serial each have a page");
    check(&all[9..]).expect(1);
    assert_eq!(pages(), 1);
}

#[test]
fn one_machine_under_two_names_is_refused() {
    let (folder, worker) = (tempfile::tempdir().unwrap(), worker(2, &[]));
    let port = worker.address().port();
    let line = format!("check --level passive --workers 127.0.0.1:{port},localhost:{port}");
    assert_has(&stressctl(folder.path(), &line).expect(2).stderr, &["are one machine"]);
}

#[test]
fn a_mistyped_flag_in_the_prolog_drains_only_a_node_that_is_bad_without_it() {
    let folder = tempfile::tempdir().unwrap();
    let script = |name: &str, body: String| {
        fs::write(folder.path().join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(folder.path().join(name), PermissionsExt::from_mode(0o755)).unwrap();
    };
    // The prolog puts the system's programs first, so a function stands in for Slurm's.
    let prolog = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/slurm/prolog.sh");
    let line = format!("scontrol() {{ echo \"$@\"; }}; logger() {{ cat >&2; }}; . '{prolog}'");
    let reason = "Reason=stressctl: ecc: GPU 1 (serial SIM-0-1, bus 0000:11:00.0): a bad row of its memory could not be remapped\n";
    for (faults, status, said) in [(&[][..], 0, ""), (&["remap-failed:gpu=1"], 1, reason)] {
        let worker = worker(2, faults);
        script("program", format!("exec '{PROGRAM}' \"$@\" --workers {}", worker.address()));
        let mut shell = assert_cmd::Command::new("sh");
        shell.args(["-c", &line]).env("STRESSCTL", folder.path().join("program"));
        let ran =
            shell.env("STRESSCTL_FLAGS", "--expect-gpu 8").timeout(PATIENCE).assert().code(status);
        let [stdout, stderr] = [&ran.get_output().stdout, &ran.get_output().stderr]
            .map(|it| String::from_utf8_lossy(it));
        assert!(stdout.ends_with(said) && stdout.is_empty() == said.is_empty(), "{stdout}");
        assert_has(&stderr, &["STRESSCTL_FLAGS is ignored", "--expect-gpu"]);
    }
}
