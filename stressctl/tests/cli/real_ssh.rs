//! Checks and trials on the machines of `scripts/with-sshd.sh`. `.ci/steps/50-ssh.sh` runs them.

use std::{fs, os::unix::fs::MetadataExt};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{support::*, trial_support::*};

const CHECK: &str = "check --level passive --mode ssh";

/// In the script's process namespace, every `ssh` and every copy of this program is a test's.
fn await_idle_nodes() {
    let is_ours = |entry: fs::DirEntry| {
        let name = fs::read_to_string(entry.path().join("comm")).unwrap_or_default();
        name == "ssh\n" || name.starts_with("stressctl")
    };
    wait_for("idle nodes", || !fs::read_dir("/proc").unwrap().flatten().any(is_ours));
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn an_intake_names_every_node_that_is_not_sound_and_a_retest_takes_just_those() {
    let lab = Lab::new(&[""]);
    let (fault, driver) =
        (node_file("gpu2/gpu1.remap-failed"), node_file("gpu3/libnvidia-ml.so.1"));
    fs::write(&fault, "1").unwrap();
    fs::rename(&driver, node_file("gpu3/unloaded")).unwrap();
    let intake =
        stressctl(lab.path(), &format!("{CHECK} --nodes root@gpu[1-4],inner --out intake"));
    fs::rename(node_file("gpu3/unloaded"), &driver).unwrap();
    fs::remove_file(fault).unwrap();
    assert_has(
        &intake.expect(1).stderr,
        &["gpu3 is left out", "no NVIDIA driver", "gpu4 is left out", "No route to host"],
    );
    let summary = read_json(lab.path().join("intake/summary.json"));
    assert_eq!(
        statuses(&summary),
        "gpu1 pass, gpu1 pass, gpu2 pass, gpu2 fail, inner pass, inner pass"
    );
    assert_eq!(blamed(&summary), "missing-worker gpu3, missing-worker gpu4, ecc gpu2");

    let copies = || {
        let files = fs::read_dir(node_file("gpu2/.cache/stressctl")).unwrap().flatten();
        Vec::from_iter(files.map(|file| file.metadata().map(|it| (it.ino(), it.ctime())).unwrap()))
    };
    let before = copies();
    stressctl(lab.path(), &format!("{CHECK} --retest intake --out again")).expect(1);
    let summary = read_json(lab.path().join("again/summary.json"));
    assert_eq!(summary["settings"]["nodes"], json!(["root@gpu2", "root@gpu3", "root@gpu4"]));
    let whole = ["gpu1", "gpu2", "gpu3", "inner"].map(|node| format!("{node} pass, {node} pass"));
    assert_eq!(statuses(&summary), whole.join(", "));
    assert_eq!(blamed(&summary), "missing-worker gpu4");
    assert_eq!((before.len(), &before), (1, &copies()));

    let last = stressctl(lab.path(), "check --level passive --retest again --out last").expect(3);
    assert_has(
        &fs::read_to_string(lab.path().join("last/junit.xml")).unwrap(),
        &["<failure", "gpu4"],
    );
    assert_has(&last.stderr, &["gpu4 is left out", "nothing was tested"]);
    await_idle_nodes();
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn every_address_of_a_name_is_checked() {
    let lab = Lab::new(&[""]);
    stressctl(lab.path(), &format!("{CHECK} --nodes dns:fleet --out o")).expect(0);
    let summary = read_json(lab.path().join("o/summary.json"));
    assert_eq!(summary["settings"]["nodes"], json!(["192.0.2.11", "192.0.2.12", "192.0.2.13"]));
    assert_eq!(summary["gpus"].as_array().unwrap().len(), 6);
    await_idle_nodes();
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn a_node_that_hangs_is_given_up_on_and_a_killed_check_leaves_nothing() {
    let (lab, aside) = (Lab::new(&[""]), node_file("gpu2/unloaded"));
    let driver = node_file("gpu2/libnvidia-ml.so.1");
    stressctl(lab.path(), &format!("{CHECK} --nodes gpu2,inner")).expect(0);
    fs::rename(&driver, &aside).unwrap();
    // Opening it waits for a writer, as a call to a hung driver would.
    assert!(std::process::Command::new("mkfifo").arg(&driver).status().unwrap().success());

    let late = stressctl(lab.path(), &format!("{CHECK} --nodes gpu2 --start-timeout 3s"));
    let launcher = lab.spawn(&format!("{CHECK} --nodes gpu2,inner"));
    wait_for("the other node", || {
        launcher.stderr().contains("1 node(s):\n  gpu2: opening its GPUs")
    });
    launcher.send(Signal::SIGKILL);
    launcher.finish();
    await_idle_nodes();
    fs::rename(aside, driver).unwrap();
    assert_has(&late.expect(3).stderr, &["gpu2 is left out: its worker never came in 3s"]);
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn a_trial_runs_behind_a_jump_host_and_on_a_node_that_turns_logins_away() {
    let sweep = "[[cases]]\nkind = 'sweep cpu'\ncounts = 2\nactions = 20\nfixed-actions = 20\nspan = '100ms'\nrepeat = 1\n";
    let crowd = simulated(3).replace("'w'", "'crowd'");
    let lab = Lab::new(&[
        &simulated(1),
        "nodes = 'inner'\n",
        &crowd,
        "nodes = 'gpu3'\n",
        BRIEF_CASE,
        sweep,
    ]);
    lab.run("start", "--mode ssh").expect(0);
    let named = statuses(&lab.json("results/0-run/summary.json"));
    assert!(named.starts_with("inner ") && named.matches("gpu3:").count() == 3, "{named}");
    assert_has(&lab.run("logs", "--only w/0").expect(0).stdout, &["stressctl: on inner: /mnt/"]);
    await_idle_nodes();
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn a_trial_leaves_nothing_whichever_of_its_processes_is_killed() {
    for victim in ["launcher", "keeper", "ssh"] {
        let lab = Lab::new(&[&simulated(1), LONG_CASE]);
        let launcher = lab.launch("--mode ssh --nodes gpu1,inner");
        lab.await_first_interval();
        match victim {
            "launcher" => launcher.send(Signal::SIGKILL),
            "keeper" => {
                send(pid(&lab.json("workers/w/1.ready.json")["keeper"]["pid"]), Signal::SIGKILL)
            }
            _ => send(lab.worker_pid(1), Signal::SIGKILL),
        }
        let ran = launcher.finish();
        assert!(victim == "launcher" || ran.expect(1).stderr.contains("worker w/1 on inner "));
        await_idle_nodes();
    }
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn a_node_that_a_trial_lost_is_retested() {
    let case = "[[cases]]\nkind = 'check'\nlevel = 'passive'\n";
    let lab = Lab::new(&["[[workers]]\nkind = 'cuda'\nargs = '--passive'\n", case]);
    let ran = lab.run("start", "--mode ssh --nodes gpu1,gpu4 --ignore-worker-errors").expect(1);
    assert_has(&ran.stdout, &["lost: cuda/1 on gpu4 could not start: ssh: connect"]);
    for folder in ["runs/e/t", "runs/e/t/results/0-check"] {
        let again = stressctl(lab.path(), &format!("check --retest {folder}")).expect(3);
        assert_has(&again.stderr, &["on 1 node(s)", "gpu4 is left out"]);
    }
    await_idle_nodes();
}

#[test]
#[ignore = "needs scripts/with-sshd.sh"]
fn two_controllers_hold_their_nodes_to_each_other() {
    let case = "[[cases]]\nkind = 'check'\nlevel = 'passive'\n";
    let lab =
        Lab::new(&["controllers = 2\n[[workers]]\nkind = 'cuda'\nargs = '--passive'\n", case]);
    lab.run("start", "--mode ssh --nodes gpu1,inner").expect(0);
    let [share, merged] =
        ["shares/1", "."].map(|it| lab.json(&format!("results/0-check/{it}/summary.json")));
    assert_eq!(statuses(&share), "inner pass, inner pass");
    assert_eq!(statuses(&merged), "gpu1 pass, gpu1 pass, inner pass, inner pass");
    assert_eq!([&share, &merged].map(|it| &it["checks"]["missing-gpu"]), ["not-tested", "passed"]);
    await_idle_nodes();
}
