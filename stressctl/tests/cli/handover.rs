//! What a run leaves for whoever mends the fleet: `junit.xml`, `bad-gpus.csv` and the bad hosts.

use std::{fs, net::TcpListener, path::Path};

use crate::{
    support::{stressctl, worker},
    trial_support::assert_has,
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
            stdout.contains(&card) && stdout.ends_with("\nbad hosts: 127.0.0.[2-4]\n"),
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
    assert!(stdout.ends_with("\nhosts with untested GPUs: 127.0.0.1\n"), "{stdout}");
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
