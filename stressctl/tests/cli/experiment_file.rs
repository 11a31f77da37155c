//! Finding and reading experiments, and trials that were stored in format 1.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{support::stressctl, trial_support::*};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

#[test]
fn a_mistake_is_refused_with_its_line_before_anything_starts() {
    // The lab writes lines 1 and 2, the group is lines 3 to 6, and `[[cases]]` follows it.
    for (in_group, in_case, line, complaint) in [
        ("gpu_type = 'a'\n", "", 7, "the nearest valid key is \"gpu-type\""),
        ("memory = 16\n", "", 7, "with its unit"),
        ("gpus = 0\n", "", 7, "from 1 to"),
        ("sbatch = ['--qos', 'high']\n", "", 7, "as one word"),
        ("sbatch = ['-Jmine']\n", "", 7, "tracking the job"),
        ("args = ['--fault', 'sloww']\n", "", 7, "sloww"),
        ("args = '--workers 3'\n", "", 7, "set count"),
        ("port = 80\n", "", 7, "kind = \"command\""),
        ("[[workers]]\ncount = 2\n", "", 7, "kind is missing"),
        ("[[workers]]\nkind = 'cuda'\nname = 'w'\n", "", 9, "two groups"),
        ("[[workers]]\nkind = 'command'\ncommand = 'a'\nprotocol = 'http'\n", "", 10, "same"),
        ("[[worker]]\n", "", 7, "the nearest valid key is \"workers\""),
        ("count = 2\n", "", 7, "duplicate key"),
        ("", "\nduraton = '1s'", 9, "the nearest valid key is \"duration\""),
        ("", "duration = 10", 8, "with its unit"),
        ("", "batch = 2\ncopies = 0", 9, "at least 1"),
        ("", "copies = [1, 2]", 8, "not a list"),
        ("", "verify = 'yes'", 8, "true or false"),
        ("", "no-infer = true\nno-churn = true", 8, "cannot be used with"),
        ("", "fail-on = ['slow']", 8, "slow-gpu"),
        ("", "workers = ['a']", 8, "the trial does"),
        ("", "kind = 'sweep cpu'\nspam = 1", 9, "the nearest valid key is \"span\""),
        ("", "kind = 'sweep fanout'\ncounts = [1, 2]", 9, "asks for 2 workers"),
        ("", "kind = 'search'", 7, "needs an --slo"),
        ("", "kind = 'search'\nslo = '1s'\nprobe-cap = '5s'", 10, "100 SLOs"),
        ("", "trace = 'absent.csv'", 8, "absent.csv"),
        ("", "kind = 'start'", 8, "expected one of"),
    ] {
        let lab = Lab::new(&[&simulated(1), in_group, "[[cases]]\n", in_case]);
        let place = format!("experiments/e.toml, line {line}: ");
        assert_has(&lab.run("start", "").expect(2).stderr, &[&place, complaint]);
        assert!(!lab.path().join("runs").exists());
    }
}

#[test]
fn flags_that_cannot_work_are_refused_before_anything_starts() {
    let lab = Lab::new(&[&simulated(1), BRIEF_CASE]);
    for (flags, complaint) in [
        ("e --skip 1", "no case 1"),
        ("e --skip 0", "leaves no case"),
        ("e --trial ../x", "name a folder"),
        ("e --partition gpu", "--mode slurm"),
        ("smok", "the nearest is \"smoke\""),
        ("absent.toml", "cannot read"),
    ] {
        assert_has(
            &stressctl(lab.path(), &format!("start {flags}")).expect(2).stderr,
            &[complaint],
        );
    }
    assert!(!lab.path().join("runs").exists());
}

#[test]
fn find_lists_both_places_and_shows_a_file_that_can_be_started() {
    let lab = Lab::new(&["description = 'mine'\n", &simulated(1), BRIEF_CASE]);
    fs::write(lab.path().join("experiments/broken.toml"), "format = 2").unwrap();
    let all = stressctl(lab.path(), "find .").expect(0).stdout;
    assert_has(&all, &["burn-in", "smoke", "experiments/e.toml  mine", "format 1, not 2"]);
    assert_eq!(all.matches("not valid").count(), 1);
    assert_eq!(stressctl(lab.path(), "find ^sm.*e$").expect(0).stdout.lines().count(), 1);
    stressctl(lab.path(), "find nothing").expect(1);
    stressctl(lab.path(), "find (").expect(2);

    let copy = stressctl(lab.path(), "find burn --show").expect(0).stdout;
    fs::write(lab.path().join("copy.toml"), format!("\u{feff}{}", copy.replace('\n', "\r\n")))
        .unwrap();
    let plan = stressctl(lab.path(), "start copy.toml --mode slurm --dry-run --count 50").expect(0);
    assert_has(&plan.stdout, &["--array=0-49", "--exclusive", "--checksums"]);
    assert_has(&plan.stdout, &["stressctl check --level=long", "--ignore-worker-errors"]);
}

#[test]
fn every_key_of_format_1_reaches_the_dry_run() {
    let (lab, file) = (Lab::new(&[""]), format!("{FIXTURES}/experiment.toml"));
    let dry_run = |flags: &[&str]| {
        let words = [&["start", &file, "--mode=slurm", "--dry-run"], flags].concat();
        stressctl_words(lab.path(), &words).expect(0).stdout
    };
    let needs = "--gres=gpu:h100:4 --partition=gpu --cpus-per-task=8 --mem=64G --exclusive \
                 '--constraint=ib&nvme' --nodelist=node7 '--exclude=node[1-3],node9' --qos=high";
    let plan = dry_run(&[]);
    assert_has(
        &plan,
        &[
            "--time=128 --partition=cpu --cpus-per-task=2 --mem=4G",
            &format!("--time=128 --dependency=after:CONTROLLER --array=0-999 {needs}"),
            &format!("--array=0-199 {needs}"),
            "env 'GREETING=a b; $c' srun",
            "--container-image=worker.sqsh --container-mounts=/models:/models",
            "--container-env=GREETING,CUDA_VISIBLE_DEVICES",
            "worker-cuda '--listen={address}' --checksums",
            "serve --name 'worker {index}'",
            "worker-sim --gpus=2",
            "--model=resnet50_v2 --model=resnet18_v2 --copies=10 --verify",
            "'--require=infer.e2e.p99<15ms' --format=jsonl --ignore-worker-errors",
        ],
    );
    assert_eq!((plan.matches("\nsbatch ").count(), plan.matches("--gres").count()), (5, 2));

    let plan = dry_run(&["--partition=other", "--image=new", "--log-level=debug"]);
    assert_has(&plan, &["--partition=cpu", "--container-image=new", "--log-level=debug"]);
    assert!(!plan.contains("--partition=gpu") && !plan.contains("worker.sqsh"));
    assert!(!lab.path().join("runs").exists());
}

/// `status` of the stored trial, which was running on Slurm, with `squeue` printing these states.
fn status_of_stored_trial(controller: &str, workers: [&str; 2]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let trial = crate::support::read_json(format!("{FIXTURES}/runs/e/t/trial.json"));
    let id = trial["id"].as_str().unwrap();
    let listing = format!(
        "e.controller.{id}|1|N/A|{controller}\ne.w.0.{id}|2|0|{}\ne.w.0.{id}|2|1|{}\n",
        workers[0], workers[1]
    );
    let squeue = folder.path().join("squeue");
    // Written by a child, since a file that this process holds open could not be run.
    let write = std::process::Command::new("sh")
        .args(["-c", "printf '#!/bin/sh\\ncat <<END\\n%sEND\\n' \"$1\" > \"$0\""])
        .args([squeue.to_str().unwrap(), &listing])
        .status();
    assert!(write.unwrap().success());
    fs::set_permissions(squeue, fs::Permissions::from_mode(0o755)).unwrap();
    let out = format!("--out={FIXTURES}/runs");
    stressctl_words(folder.path(), &["status", "e", "--trial=t", &out]).expect(0).stdout
}

#[test]
fn a_stored_local_trial_is_read_on_another_machine() {
    let status = stressctl(FIXTURES.as_ref(), "status e --trial local").expect(0).stdout;
    assert_has(&status, &["local of e: ended", "not run", "trial verdict: FAIL: it was stopped"]);
}

#[test]
fn a_stored_trial_is_read_and_each_way_that_a_job_ends_is_known() {
    let running = "RUNNING|n1|None";
    let status = status_of_stored_trial(running, [running, "PENDING||ReqNodeNotAvail, Reserved"]);
    assert_has(&status, &["t of e: running", "listening; job 2 is RUNNING", "case 0  run  PASS"]);
    assert_has(
        &status,
        &["PENDING (ReqNodeNotAvail, Reserved)", "lost: w/1 was killed by SIGKILL"],
    );

    for state in ["TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"] {
        let ended = format!("{state}|n1|None");
        let status = status_of_stored_trial(&ended, [&ended, running]);
        let verdict = format!("FAIL: the controller ended without a verdict; its job is {state} (");
        assert_has(&status, &[&verdict, &format!("ended; job 2 is {state} ("), "jobs are left"]);
    }
    assert_has(
        &status_of_stored_trial("NOVEL|n1|None", [running; 2]),
        &["t of e: running", "NOVEL"],
    );
}
