//! Starts the release build of `stressctl`, and reads what a process costs.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::OnceLock,
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

/// A command for the release build, which is brought up to date first.
pub fn stressctl() -> Command {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    Command::new(BINARY.get_or_init(|| {
        // Another build, to compare with.
        if let Some(binary) = std::env::var_os("STRESSCTL") {
            return binary.into();
        }
        let built = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--release", "-p", "stressctl"])
            .status();
        assert!(built.expect("cargo runs").success());
        let this = std::env::current_exe().expect("a benchmark has a path");
        this.parent()
            .and_then(Path::parent)
            .expect("it is in target/release/deps")
            .join("stressctl")
    }))
}

/// Keeps this thread, and the threads and processes that it starts, on one core.
pub fn pin(core: usize) {
    let mut cores = CpuSet::new();
    cores
        .set(core)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &cores))
        .expect("the benchmarks need two cores");
}

/// A process that is ended when this is dropped.
pub struct Running(pub Child);

impl Running {
    /// Starts `stressctl` against these workers, for at most ten minutes.
    pub fn controller(workers: &[SocketAddr], flags: &[&str]) -> Self {
        let workers: Vec<_> = workers.iter().map(SocketAddr::to_string).collect();
        let mut command = stressctl();
        command.args(["--duration", "10m", "--workers", &workers.join(",")]).args(flags);
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("stressctl starts"))
    }

    /// Starts simulated workers, and gives their addresses.
    pub fn simulator(workers: usize, gpus: u32) -> (Self, Vec<SocketAddr>) {
        let mut command = stressctl();
        command.args(["worker-sim", "--listen", "127.0.0.1:0", "--until-stdin-closes"]);
        command.args(["--workers", &workers.to_string(), "--gpus", &gpus.to_string()]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("stressctl starts");
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines().take(workers);
        let addresses = lines.map(|line| {
            line.expect("it prints")
                .rsplit(' ')
                .next()
                .and_then(|last| last.parse().ok())
                .expect("an address")
        });
        (Self(child), addresses.collect())
    }

    /// The CPU time of all its threads.
    pub fn cpu_seconds(&self) -> f64 {
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", self.0.id())).expect("it is running");
        threads.flatten().map(|thread| cpu_seconds(&thread.path())).sum()
    }

    /// Its resident memory now.
    pub fn resident_mib(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))
            .expect("it is running");
        first_number(status.split_once("VmRSS:").expect("it is running").1) / 1024.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The CPU time of the thread whose folder under `/proc` this is.
pub fn cpu_seconds(thread: &Path) -> f64 {
    std::fs::read_to_string(thread.join("schedstat")).map_or(0.0, |text| first_number(&text) / 1e9)
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().and_then(|word| word.parse().ok()).expect("a number")
}
