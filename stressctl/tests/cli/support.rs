//! What the command-line tests share.

use std::{path::Path, time::Duration};

use nix::{sys::signal::Signal, unistd::Pid};
use serde_json::Value;
use worker_sim::{Server, Simulator};

/// Far beyond any test's needs: it only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }
}

/// Runs `stressctl` in `folder`, with arguments that are split at spaces.
pub fn stressctl(folder: &Path, arguments: &str) -> Ran {
    stressctl_with_log(folder, "", arguments)
}

/// The same, with this value of `RUST_LOG`.
pub fn stressctl_with_log(folder: &Path, rust_log: &str, arguments: &str) -> Ran {
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    command.current_dir(folder).args(arguments.split_whitespace()).env("RUST_LOG", rust_log);
    let output = command.timeout(PATIENCE).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub fn worker(gpus: u32, faults: &[&str]) -> Server {
    let builder = faults.iter().fold(Simulator::builder().gpus(gpus), |builder, fault| {
        builder.fault(fault.parse().unwrap())
    });
    builder.build().unwrap().listen("127.0.0.1:0").unwrap()
}

pub fn send(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// What a verdict of simulated cards ends with.
pub const SIMULATED: &str =
    "this verdict is of simulated cards, and says nothing of real hardware\n";
