//! `stressctl check`. Its schedule and verdicts are tested in virtual time, with the library.

use std::fs;

use crate::support::*;

#[test]
fn a_passive_check_gives_a_row_for_each_gpu_and_stores_the_evidence() {
    let (folder, sound, sick) =
        (tempfile::tempdir().unwrap(), worker(2, &[]), worker(2, &["xid:gpu=1"]));
    let check = |worker: &worker_sim::Server, more: &str| {
        stressctl(
            folder.path(),
            &format!("check --level passive --workers {} {more}", worker.address()),
        )
    };
    let stdout = check(&sound, "").expect(0).stdout;
    assert!(stdout.ends_with(&format!("\nverdict: PASS\n{SIMULATED}")), "{stdout}");
    let stdout = check(&sick, "--out o").expect(1).stdout;
    let row = |serial| stdout.lines().find(|line| line.contains(serial)).unwrap();
    assert!(
        row("SIM-0-0").contains("pass") && row("SIM-0-1").ends_with("FAIL     reboot"),
        "{stdout}"
    );

    assert_eq!(read_json(folder.path().join("o/summary.json"))["findings"][0]["action"], "reboot");
    let read = |name| fs::read_to_string(folder.path().join("o").join(name)).unwrap();
    assert!(read("gpus.csv").lines().nth(2).unwrap().contains(",reboot,570.0,88.00.02,"));
    let report = read("report.html");
    let evidence = report.split_once("Evidence, card by card").unwrap().1;
    for expected in ["SIM-0-1", "570.0", "88.00.02", "Xid 79", "reboot"] {
        assert!(evidence.contains(expected), "{expected}");
    }
    check(&sick, "--config o/summary.json").expect(1);
}

#[test]
fn a_check_shows_its_steps_its_rates_and_its_charts() {
    let folder = tempfile::tempdir().unwrap();
    let worker = worker(1, &["wrong-result:test=bf16"]);
    let arguments = format!("check --duration 10s --out o --workers {}", worker.address());
    let Ran { stdout, stderr, .. } = stressctl(folder.path(), &arguments).expect(1);
    assert!(stderr.contains("burn/memory") && stderr.contains("model churn"), "{stderr}");
    for expected in ["bf16: SM 17", "replace", "nvlink was skipped on 1 GPU: there is no other GPU"]
    {
        assert!(stdout.contains(expected), "{stdout}");
    }
    let report = fs::read_to_string(folder.path().join("o/report.html")).unwrap();
    for expected in ["\nClock\n", "\nPower\n", "\nTemperature\n", "against its floor", "\nmemory\n"]
    {
        assert!(report.contains(expected), "{expected}");
    }
    assert!(!report.contains("Infer") && report.contains("href=\"cards/SIM-0-0.html\""));
}

#[test]
fn bad_flags_and_floors_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("test"), r#"[{"names": ["A"], "floors": {"fp4": 1}}]"#).unwrap();
    fs::write(folder.path().join("zero"), r#"[{"names": ["A"], "floors": {"fp8": 0}}]"#).unwrap();
    for (arguments, expected) in [
        ("--level deep", "passive, quick, standard or long"),
        ("--duration 1s", "at least 10s"),
        ("--level passive --duration 1m", "has no duration"),
        ("--floors absent", "cannot read"),
        ("--floors test", "fp4"),
        ("--floors zero", "must be over 0"),
        ("--workers http://127.0.0.1:1", "inference server"),
    ] {
        let stderr = stressctl(folder.path(), &format!("check {arguments}")).expect(2).stderr;
        assert!(stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn with_no_gpu_it_says_so_once_and_tests_nothing() {
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    let output = command.arg("check").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(3), 1), "{stderr}");
    assert!(output.stdout.is_empty());
}
