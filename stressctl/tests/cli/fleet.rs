//! Secrets, `--retest` and the flags for nodes, as far as they need no other machine.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use serde_json::json;

use crate::{support::*, trial_support::*};

const SECRET: &str = "9f1c6b0e5d7a43c28e6f0b1d2a3c4e5f";
const BRIEF: &str = "--warmup 0s --copies 4 --cycles 3";

/// A simulated worker that holds the file `secret`, and ends when this is dropped.
struct Guarded {
    _process: Child,
    address: String,
}

impl Guarded {
    fn start(folder: &Path) -> Self {
        fs::write(folder.join("secret"), format!("{SECRET}\n")).unwrap();
        let mut command = Command::new(PROGRAM);
        command.args(["worker-sim", "--port=0", "--until-stdin-closes", "--secret-file=secret"]);
        command.current_dir(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { _process: process, address: line.rsplit(' ').next().unwrap().into() }
    }
}

#[test]
fn each_way_of_not_sharing_a_secret_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (guarded, open) = (Guarded::start(folder.path()), worker(1, &[]));
    fs::write(folder.path().join("other"), SECRET.to_uppercase()).unwrap();
    fs::write(folder.path().join("short"), "hunter2").unwrap();
    let (guarded, open) = (&guarded.address, open.address());
    for (flags, status, complaint) in [
        (format!("--workers {guarded}"), 3, "asks for a secret"),
        (format!("--workers {guarded} --secret-file other"), 3, "holds another secret"),
        (format!("--workers {open} --secret-file secret"), 3, "may lack --secret-file"),
        (format!("--workers {guarded} --secret-file short"), 2, "from 16 to"),
        (format!("--workers {guarded} --secret-file absent"), 2, "No such file"),
        (format!("--workers http://{open} --secret-file secret"), 2, "for Clockwork workers"),
        ("--secret-file secret".into(), 2, "it needs --workers"),
    ] {
        let ran = stressctl(folder.path(), &flags);
        assert_has(&ran.expect(status).stderr, &[complaint]);
    }
    let refused = stressctl(folder.path(), "worker-sim --port 0 --secret-file short").expect(2);
    assert_has(&refused.stderr, &["--secret-file: a secret has"]);
}

/// Passes one direction of a connection on, and returns all that it carried.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut seen, mut chunk) = (Vec::new(), [0; 1 << 16]);
    while let Ok(count @ 1..) = from.read(&mut chunk) {
        seen.extend(&chunk[..count]);
        let _ = to.write_all(&chunk[..count]);
    }
    let _ = to.shutdown(std::net::Shutdown::Write);
    seen
}

#[test]
fn a_run_passes_among_strangers_and_neither_wire_nor_results_show_its_secret() {
    let folder = tempfile::tempdir().unwrap();
    let guarded = Guarded::start(folder.path());
    // More than the connections that a worker serves: silent ones, and ones that begin and stall.
    let strangers = (0..100).map(|number| {
        let mut stranger = TcpStream::connect(&guarded.address)?;
        stranger.write_all([&b""[..], &[22, 3, 1, 2], &[0; 48]][number % 3]).map(|()| stranger)
    });
    let _strangers = strangers.collect::<io::Result<Vec<_>>>().unwrap();

    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--workers {} --secret-file secret --verify", tap.local_addr().unwrap());
    let worker = guarded.address.clone();
    let tapping = thread::spawn(move || {
        let (near, far) = (tap.accept().unwrap().0, TcpStream::connect(worker).unwrap());
        thread::scope(|scope| {
            let back = scope.spawn(|| relay(&far, &near));
            [relay(&near, &far), back.join().unwrap()].concat()
        })
    });
    stressctl(folder.path(), &format!("{flags} {BRIEF} --out o")).expect(0);
    let wire = String::from_utf8_lossy(&tapping.join().unwrap()).into_owned();
    assert!(wire.len() > 600_000 && !wire.contains(SECRET) && !wire.contains("resnet"));
    let summary = fs::read_to_string(folder.path().join("o/summary.json")).unwrap();
    assert!(summary.contains("\"secret-file\": \"secret\"") && !summary.contains(SECRET));
}

#[test]
fn a_trial_makes_a_secret_that_only_its_owner_can_see() {
    let lab = Lab::new(&[&simulated(1), LONG_CASE]);
    lab.run("start", "--detach").expect(0);
    lab.await_first_interval();
    assert_eq!(lab.file("secret").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let secret = fs::read_to_string(lab.file("secret")).unwrap();
    let processes = lab.processes();
    assert!(processes.len() >= 4);
    for (pid, part) in processes.iter().flat_map(|pid| [(pid, "cmdline"), (pid, "environ")]) {
        let shown = fs::read(format!("/proc/{pid}/{part}")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&shown).contains(secret.trim()));
    }
    let address = lab.json("workers/w/0.ready.json")["address"].clone();
    let flags = format!("--workers {}", address.as_str().unwrap());
    assert_has(&stressctl(lab.path(), &flags).expect(3).stderr, &["asks for a secret"]);
    assert!(!lab.run("logs", "").expect(0).stdout.contains(secret.trim()));

    let plan = |flags| lab.run("start", &format!("--dry-run {flags}")).expect(0).stdout;
    assert!(plan("").contains("--secret-file") && !plan("--no-secret").contains("--secret-file"));
}

#[test]
fn a_retest_takes_the_bad_the_short_and_the_missing_workers() {
    let folder = tempfile::tempdir().unwrap();
    let fleet = [worker(4, &[]), worker(4, &[]), worker(4, &["xid:gpu=1"]), worker(3, &[])];
    let refusing = Guarded::start(folder.path());
    let mut all = Vec::from_iter(fleet.iter().map(|worker| worker.address().to_string()));
    all.push(refusing.address.clone());
    let check = |flags: &str| {
        stressctl(folder.path(), &format!("check --level passive --ignore-worker-errors {flags}"))
    };
    check(&format!("--workers {} --out first", all.join(","))).expect(1);
    // No peer is left that has all its cards and passed.
    check("--retest first --out second").expect(1);
    let second = read_json(folder.path().join("second/summary.json"));
    assert_eq!(second["settings"]["workers"], json!(all[2..]));
    let findings = second["findings"].as_array().unwrap();
    let short = findings.iter().find(|finding| finding["kind"] == "missing-gpu").unwrap();
    assert_eq!((&short["worker"], &short["severity"]), (&json!(all[3]), &json!("failure")));

    check(&format!("--workers {} --out sound", all[..2].join(","))).expect(0);
    let idle = check("--retest sound").expect(0);
    assert!(idle.stderr.contains("nothing to test again") && idle.stdout.is_empty());
    assert_has(&check("--retest absent").expect(2).stderr, &["--retest: "]);

    // A run that was killed has vouched for nobody.
    fs::remove_file(folder.path().join("sound/summary.json")).unwrap();
    stressctl(folder.path(), &format!("--retest sound {BRIEF} --out whole")).expect(0);
    let whole = read_json(folder.path().join("whole/summary.json"));
    assert_eq!(whole["settings"]["workers"], json!(all[..2]));
}

#[test]
fn a_private_experiment_is_copied_only_to_private_files() {
    let lab = Lab::new(&[&simulated(1), "env = { TOKEN = 'hunter2' }\n", BRIEF_CASE]);
    let experiment = lab.path().join("experiments/e.toml");
    fs::set_permissions(experiment, fs::Permissions::from_mode(0o600)).unwrap();
    lab.run("start", "").expect(0);
    let (mut paths, mut copies) = (vec![lab.file("")], 0);
    while let Some(path) = paths.pop() {
        paths.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        if fs::read_to_string(&path).is_ok_and(|text| text.contains("hunter2")) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
            copies += 1;
        }
    }
    assert_eq!(copies, 2);
}

#[test]
fn a_run_that_was_cut_short_is_retested_whole() {
    let lab = Lab::new(&[&simulated(2), LONG_CASE]);
    lab.run("start", "--detach").expect(0);
    lab.await_first_interval();
    lab.run("stop", "").expect(0);
    assert_eq!(stress_launch::retest::Retest::read(&lab.file(""), false).unwrap().workers.len(), 2);
    let run = "runs/e/t/results/0-run";
    assert!(!fs::read_to_string(lab.file("results/0-run/gpus.csv")).unwrap().contains(",pass,"));
    assert_has(
        &stressctl(lab.path(), &format!("compare {run} {run}")).expect(1).stdout,
        &["it was cut short"],
    );
}

#[test]
fn flags_for_nodes_that_would_be_ignored_are_refused() {
    let lab = Lab::new(&["[[workers]]\nkind = 'cuda'\nnodes = 'a'\npartition = 'p'\n", BRIEF_CASE]);
    for (line, complaint) in [
        ("check --nodes a", "need --mode ssh or --mode slurm"),
        ("check --mode ssh", "it needs --nodes"),
        ("check --mode ssh --nodes a:22", "is not a node"),
        ("check --mode ssh --nodes a[2-1]", "it counts down"),
        ("check --mode ssh --nodes a --workers b", "cannot be used with"),
        ("check --mode ssh --nodes a --partition p", "need --mode slurm"),
        ("check --mode ssh --nodes a --allow missing-worker", "cannot pass"),
        ("check --mode slurm --nodes a --srun high", "as one word"),
        ("start e --nodes a", "--nodes needs --mode"),
        ("start smoke --mode ssh", "needs --nodes"),
        ("start e --mode ssh --count 2", "would share the GPUs or port of a"),
    ] {
        assert_has(&stressctl(lab.path(), line).expect(2).stderr, &[complaint]);
    }
    let notes = lab.run("start", "--dry-run").expect(0).stderr;
    assert_has(&notes, &["runs here without its partition, nodes"]);
}
