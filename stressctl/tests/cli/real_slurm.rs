//! Trials on the cluster of `scripts/with-slurm.sh`. `.ci/steps/50-slurm.sh` runs them.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{support::send, trial_support::*};

const SLURM: &str = "--mode slurm";

fn slurm(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Refuses any cluster but the script's, since these tests cancel and signal jobs.
fn lab(parts: &[&str]) -> Lab {
    assert_has(&slurm("scontrol show config"), &["= stressctl-test"]);
    Lab::new(parts)
}

#[track_caller]
fn assert_nothing_is_left(lab: &Lab) {
    assert_eq!(slurm("squeue --noheader"), "");
    assert_eq!(lab.processes(), [0; 0]);
}

fn job(name_part: &str) -> String {
    let jobs = slurm("squeue --noheader --format=%F,%j");
    jobs.lines().find(|job| job.contains(name_part)).unwrap().split(',').next().unwrap().into()
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn sixteen_workers_pass_on_the_nodes_own_address() {
    let lab = lab(&[&simulated(16), BRIEF_CASE, BRIEF_CASE]);
    lab.run("start", SLURM).expect(0);
    let gpus = lab.json("results/1-run/summary.json")["gpus"].as_array().unwrap().clone();
    assert_eq!(gpus.len(), 16);
    assert!(gpus.iter().all(|gpu| gpu["worker"].as_str().unwrap().starts_with("192.0.2.1:")));
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_worker_killed_in_mid_run_ends_the_trial() {
    let lab = lab(&[&simulated(4), LONG_CASE]);
    let launcher = lab.launch(SLURM);
    lab.await_first_interval();
    send(lab.worker_pid(2), Signal::SIGKILL);
    assert_has(&launcher.finish().expect(1).stderr, &["worker w/2 was killed by SIGKILL"]);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_job_that_dies_without_a_word_is_noticed_and_can_be_done_without() {
    let lab = lab(&[&simulated(3), LONG_CASE]);
    let launcher = lab.launch("--mode slurm --ignore-worker-errors");
    lab.await_first_interval();
    send(pid(&lab.json("workers/w/2.ready.json")["keeper"]["pid"]), Signal::SIGKILL);
    wait_for("the loss", || lab.json("state.json")["lost"][0]["index"] == 2);
    let status = lab.run("status", "").expect(0).stdout;
    assert_has(&status, &["t of e: running", "w/0-1", "lost: w/2 lost its job", "FAILED"]);
    launcher.send(Signal::SIGINT);
    launcher.finish().expect(1);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn stop_drains_first_and_spares_other_jobs_after_the_launcher_has_died() {
    let lab = lab(&[&simulated(4), LONG_CASE]);
    let bystander = slurm("sbatch --parsable --partition=closed --output=/dev/null --wrap=true");
    let launcher = lab.launch(SLURM);
    lab.await_first_interval();
    launcher.send(Signal::SIGKILL);
    launcher.finish();
    assert_has(
        &lab.run("status", "").expect(0).stdout,
        &["t of e: running", "w/0-3", "is RUNNING"],
    );
    assert_has(&lab.run("logs", "").expect(0).stdout, &["==> w/3 <==", "4 GPUs ready"]);
    assert_has(&lab.run("stop", "").expect(0).stdout, &["trial verdict: FAIL: it was stopped"]);
    lab.assert_drained();
    assert_eq!(slurm("squeue --noheader --format=%i"), bystander);
    slurm(&format!("scancel {bystander}"));
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn the_time_limit_ends_a_trial() {
    let lab = lab(&["time-limit = '8s'\n", &simulated(2), LONG_CASE]);
    assert_has(&lab.run("start", SLURM).expect(1).stderr, &["time limit of 8s"]);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn cancelling_the_controllers_job_still_drains_and_cleans_up() {
    let lab = lab(&[&simulated(2), LONG_CASE]);
    let launcher = lab.launch(SLURM);
    lab.await_first_interval();
    slurm(&format!("scancel {}", job(".controller.")));
    assert_has(&launcher.finish().expect(1).stderr, &["cancelled"]);
    lab.assert_drained();
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn workers_end_themselves_when_an_unwatched_controller_is_killed() {
    let lab = lab(&[&simulated(3), LONG_CASE]);
    lab.run("start", "--mode slurm --detach").expect(0);
    lab.await_first_interval();
    slurm(&format!("scancel --batch --signal=KILL {}", job(".controller.")));
    wait_for("an empty queue", || slurm("squeue --noheader").is_empty());
    assert_has(
        &lab.run("status", "").expect(0).stdout,
        &["FAIL: the controller ended without a verdict"],
    );
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn pending_jobs_say_why_and_ctrl_c_cancels_two_arrays_of_them() {
    let lab = lab(&[&simulated(1002), BRIEF_CASE]);
    let launcher = lab.launch("--mode slurm --partition closed");
    wait_for("the reason", || launcher.stderr().contains("1002 worker(s) PENDING (PartitionDown)"));
    assert_has(
        &lab.run("status", "").expect(0).stdout,
        &["w/0-999", "w/1000-1001", "(PartitionDown)"],
    );
    launcher.send(Signal::SIGINT);
    launcher.finish().expect(1);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_second_arrays_workers_are_numbered_from_1000() {
    let lab = lab(&[&simulated(1002), "sbatch = ['--hold']\n", BRIEF_CASE]);
    lab.run("start", "--mode slurm --detach").expect(0);
    slurm(&format!("scontrol release {}", job(".w.1000.")));
    wait_for("worker 1001", || lab.file("workers/w/1001.ready.json").exists());
    lab.run("stop", "").expect(0);
    // The first is the worker's line, and the second is Slurm's.
    let log = lab.run("logs", "--only w/1001").expect(0).stdout;
    assert_has(&log, &["listening on", "CANCELLED"]);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn gpus_are_shared_out_and_a_worker_left_without_one_is_named() {
    let group = scripted(3, &format!("echo \"cards $CUDA_VISIBLE_DEVICES.\"; {BECOME_WORKER}"));
    let node = slurm("hostname -s");
    let needs = format!(
        "gpus = 2\ngpu-type = 'standin'\ncpus = 2\nmemory = '1G'\nfeatures = 'fast'\nnodes = ['{node}', 'absent1']\n"
    );
    let lab = lab(&["start-timeout = '15s'\n", &group, &needs, BRIEF_CASE]);
    let ran = lab.run("start", SLURM).expect(3);
    assert_has(&ran.stderr, &["worker w/2 never came in 15s; its job is PENDING ("]);
    assert_has(&lab.run("logs", "--only w").expect(0).stdout, &["cards 0,1.", "cards 2,3."]);
    assert_has(&slurm("scontrol show job"), &["ExcNodeList=absent2"]);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_failed_submission_cancels_the_jobs_before_it() {
    let refused = "[[workers]]\nkind = 'cuda'\npartition = 'nowhere'\n";
    let lab = lab(&[&simulated(2), refused, BRIEF_CASE]);
    assert_has(&lab.run("start", SLURM).expect(3).stderr, &["sbatch failed", "nowhere"]);
    assert_eq!(lab.json("state.json")["verdict"], json!("could-not-start"));
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn kept_workers_stay_until_stop() {
    let lab = lab(&[&simulated(2), BRIEF_CASE, "expect-gpus = 2\n"]);
    lab.run("start", "--mode slurm --keep-on-failure").expect(1);
    assert_eq!(slurm("squeue --noheader --format=%T"), "RUNNING\nRUNNING\nRUNNING");
    lab.run("stop", "").expect(0);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn names_paths_and_values_stay_text() {
    let lab = lab(&[""]);
    for out in ["o u,t%A$x", "back\\slash%A"] {
        assert_text_stays_text("slurm", out);
    }
    assert_nothing_is_left(&lab);
}
