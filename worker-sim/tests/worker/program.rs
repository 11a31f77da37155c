//! The `worker-sim` program's own flags.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

fn worker_sim(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker-sim"));
    command.args(["--port", "0", "--until-stdin-closes"]).args(flags.split_whitespace());
    command
}

#[test]
fn only_threads_that_have_a_worker_are_started() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for (flags, serving) in [
        ("", 1),
        ("--threads 8 --workers 3", 3),
        ("--threads 3 --workers 8", 3),
        ("--workers 4", cores.min(4)),
        ("--threads auto --workers 4", cores.min(4)),
    ] {
        let mut child =
            worker_sim(flags).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("listening on "), "{line}");
        let threads = std::fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().count();
        // Waiting closes its standard input.
        assert!(child.wait().unwrap().success());
        assert_eq!(threads, 1 + serving, "{flags}");
    }
}

#[test]
fn a_bad_count_of_threads_is_a_bad_flag() {
    for count in ["0", "1025", "many", "99999999999"] {
        let output = worker_sim(&format!("--threads {count}")).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{error}");
        assert!(error.contains("threads") && error.contains("from 1 to 1024"), "{error}");
    }
}
