//! Trials and checks on the cluster of `scripts/with-slurm.sh`. `.ci/steps/50-slurm.sh` runs them.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{support::*, trial_support::*};

const SLURM: &str = "--mode slurm";
const CHECK: &str = "check --level passive --mode slurm";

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
fn controllers_on_three_nodes_share_the_workers_and_are_merged() {
    let apart = "controllers = 3\n[controller]\npartition = 'fleet'\nexclusive = true\n";
    let lab = lab(&[apart, &simulated(4), BRIEF_CASE, BRIEF_CASE]);
    lab.run("start", SLURM).expect(0);
    for case in ["results/0-run", "results/1-run"] {
        let gpus = |run: &str| {
            lab.json(&format!("{case}/{run}/summary.json"))["gpus"].as_array().unwrap().len()
        };
        assert_eq!([".", "shares/0", "shares/1", "shares/2"].map(gpus), [4, 2, 1, 1]);
    }
    assert_has(&lab.run("logs", "--only controller/2").expect(0).stdout, &["2 is on gpu"]);
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn controllers_are_all_drained_by_stop_or_by_the_loss_of_one() {
    for signal in [None, Some("KILL")] {
        let lab = lab(&["controllers = 3\n", &simulated(3), LONG_CASE]);
        let launcher = lab.launch("--mode slurm --ignore-worker-errors");
        lab.await_shares(3);
        assert_has(&lab.run("status", "").expect(0).stdout, &["controller/2"]);
        match signal {
            Some(it) => slurm(&format!("scancel --batch --signal={it} {}_2", job(".controllers."))),
            None => lab.run("stop", "").expect(0).stdout,
        };
        let reason = signal.map_or("it was stopped", |_| "controller 2 lost its job");
        assert_has(&launcher.finish().expect(1).stderr, &[reason]);
        lab.assert_drained();
        assert_eq!(lab.json("results/0-run/summary.json")["verdict"], "fail");
        assert_nothing_is_left(&lab);
    }
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn controllers_that_never_come_keep_the_trial_from_starting() {
    let two = "start-timeout = '10s'\ncontrollers = 2\n";
    let one_node = "[controller]\npartition = 'fleet'\nnodes = 'gpu1'\nexclusive = true\n";
    let lab = lab(&[two, one_node, &simulated(2), BRIEF_CASE]);
    let stderr = lab.run("start", SLURM).expect(3).stderr;
    assert_has(&stderr, &["controller 1 never came in 10s; its job is PENDING"]);
    assert_nothing_is_left(&lab);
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

fn await_idle_fleet() {
    wait_for("an empty queue", || slurm("squeue --noheader").is_empty());
    wait_for("idle nodes", || slurm("sinfo --noheader --partition=fleet --format=%T") == "idle");
}

/// Keeps other jobs off a node until it is cancelled.
fn occupy(node: &str) -> String {
    let options = format!("--parsable --partition=fleet --nodelist={node} --output=/dev/null");
    let job = slurm(&format!("sbatch {options} --wrap=sleep\t600"));
    wait_for("the job", || slurm(&format!("squeue --noheader --format=%T -j{job}")) == "RUNNING");
    job
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_check_tests_exactly_its_nodes_and_names_those_left_out() {
    let lab = lab(&[""]);
    // The first check of a node copies the program, which the time limit below is not about.
    stressctl(lab.path(), &format!("{CHECK} --nodes gpu1")).expect(0);
    let other = occupy("gpu2");
    let flags = "--nodes gpu[1-2],absent1,unknown --start-timeout 15s --out intake";
    let intake = stressctl(lab.path(), &format!("{CHECK} {flags}"));
    slurm(&format!("scancel {other}"));
    assert_has(
        &intake.expect(1).stderr,
        &[
            "gpu2 is left out: its worker never came in 15s: its job is PENDING (",
            "absent1 is left out: Slurm has it as down",
            "unknown is left out: Slurm has no such node",
        ],
    );
    let summary = read_json(lab.path().join("intake/summary.json"));
    assert_eq!(statuses(&summary), "gpu1 pass, gpu1 pass");
    await_idle_fleet();

    // Slurm says that it has two cards.
    let mut retest = assert_cmd::Command::new(PROGRAM);
    retest.args(["check", "--level=passive", "--retest=intake", "--out=again"]);
    retest.env("STAND_IN_GPUS", "1").current_dir(lab.path()).timeout(PATIENCE).assert().code(1);
    assert_eq!(
        blamed(&read_json(lab.path().join("again/summary.json"))),
        "missing-worker absent1, missing-worker unknown, missing-gpu gpu2"
    );
    await_idle_fleet();
    assert_nothing_is_left(&lab);
    assert_eq!(fs::read_dir(lab.path()).unwrap().count(), 3, "a secret is left");
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_killed_check_leaves_no_job_running_or_waiting() {
    let lab = lab(&[""]);
    let other = occupy("gpu2");
    let launcher = lab.spawn(&format!("{CHECK} --nodes gpu[1-2]"));
    wait_for("the reason", || launcher.stderr().contains("1 node(s):\n  gpu2: its job is PENDING"));
    assert_has(&slurm("scontrol show step"), &["NodeList=gpu1", "CPUs=2 ", "gres:gpu:2"]);
    launcher.send(Signal::SIGKILL);
    wait_for("its jobs to end", || slurm("squeue --noheader --format=%i") == other);
    slurm(&format!("scancel {other}"));
    await_idle_fleet();
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_wait_for_a_busy_node_does_not_count_against_the_time_limit() {
    let lab = lab(&[
        "time-limit = '8s'\n[controller]\npartition = 'main'\n",
        &simulated(1),
        "cpus = 2\n",
        BRIEF_CASE,
    ]);
    let other = occupy("gpu3");
    fs::write(lab.path().join("hostfile"), "gpu1 slots=2\ngpu3 slots=2\n").unwrap();
    let launcher = lab.launch("--mode slurm --partition fleet --nodes @hostfile");
    wait_for("the first worker", || lab.file("workers/w/0.ready.json").exists());
    std::thread::sleep(std::time::Duration::from_secs(8));
    assert_eq!(lab.json("state.json")["phase"], "waiting-for-workers");
    slurm(&format!("scancel {other}"));
    launcher.finish().expect(0);
    let listed = fs::read_to_string(lab.file("results/0-run/workers.txt")).unwrap();
    assert!(listed.starts_with("gpu1:") && listed.contains("\ngpu3:"), "{listed}");
    assert_eq!(
        lab.json("results/0-run/summary.json")["settings"]["workers"],
        json!(["gpu1", "gpu3"])
    );
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn a_users_sbatch_variables_neither_lose_jobs_nor_change_them() {
    let lab = lab(&[&simulated(1), BRIEF_CASE]);
    let start = |clusters| {
        let mut command = assert_cmd::Command::new(PROGRAM);
        command.args(["start", "e", "--mode=slurm"]).env("SBATCH_CLUSTERS", clusters);
        command.envs([("SBATCH_EXPORT", "NONE"), ("SBATCH_GRES", "gpu:99"), ("SBATCH_WAIT", "1")]);
        command.current_dir(lab.path()).timeout(PATIENCE).assert()
    };
    let refusal = start("elsewhere").code(2).get_output().stderr.clone();
    assert_has(&String::from_utf8_lossy(&refusal), &["unset SBATCH_CLUSTERS"]);
    start("stressctl-test").success();
    assert_nothing_is_left(&lab);
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn the_prolog_and_the_epilog_drain_a_node_with_the_reason() {
    let lab = lab(&[""]);
    let (program, fault) = (node_file("gpu3/stressctl"), node_file("gpu3/gpu1.remap-failed"));
    std::os::unix::fs::symlink(PROGRAM, &program).unwrap();
    let job = |script: &str| {
        let mut srun = Command::new("srun");
        srun.args(["--partition=fleet", "--nodelist=gpu3", "sh", "-c", script]);
        srun.current_dir(lab.path()).status().unwrap().success()
    };
    let assert_drained = || {
        let node = || slurm("sinfo --noheader --partition=fleet --nodes=gpu3 --format=%T,%E");
        wait_for("the drain", || node().starts_with("drained"));
        assert_has(
            &node(),
            &[",stressctl: ecc: GPU 1 (serial STAND-IN-1, bus 0000:02:00.0): a bad row"],
        );
    };
    assert!(job("true"));
    await_idle_fleet();

    assert!(job("echo 1 > /mnt/gpu1.remap-failed"));
    assert_drained();
    slurm("scontrol update NodeName=gpu3 State=RESUME");
    fs::write(node_file("gpu3/no-epilog"), "").unwrap();
    assert!(!job("touch ran") && !lab.path().join("ran").exists());
    assert_drained();

    [program, fault].iter().try_for_each(fs::remove_file).unwrap();
    slurm("scontrol update NodeName=gpu3 State=RESUME");
    await_idle_fleet();
}

#[test]
#[ignore = "needs scripts/with-slurm.sh"]
fn the_nightly_check_drains_an_idle_node_that_fails_and_leaves_a_busy_one() {
    let lab = lab(&[""]);
    let faults = ["gpu1", "gpu2"].map(|node| node_file(&format!("{node}/gpu1.remap-failed")));
    faults.iter().try_for_each(|fault| fs::write(fault, "1")).unwrap();
    let other = occupy("gpu2");
    let programs = std::path::Path::new(PROGRAM).parent().unwrap().display();
    let mut nightly = assert_cmd::Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../deploy/slurm/nightly.sh"
    ));
    nightly.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
    let ran =
        nightly.arg("fleet").arg(lab.path()).arg("--level=passive").timeout(PATIENCE).assert();
    let drained = slurm("sinfo --noheader --Node --partition=fleet --states=drain --format=%N,%E");
    faults.iter().try_for_each(fs::remove_file).unwrap();
    slurm(&format!("scancel {other}"));
    ran.code(1);
    assert!(
        drained.starts_with("gpu1,stressctl: ecc, in ") && drained.lines().count() == 1,
        "{drained}"
    );
    assert!(lab.path().join("history.html").exists());
    slurm("scontrol update NodeName=gpu1 State=RESUME");
    await_idle_fleet();
}
