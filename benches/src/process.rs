//! Starts the release build of `stressctl`, and reads what a process costs.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    ops::Range,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{LazyLock, OnceLock},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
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

/// A command for the earlier `stressctl` that `BASELINE` names, to take turns with.
pub fn baseline() -> Option<Command> {
    std::env::var_os("BASELINE").map(Command::new)
}

/// Those that the benchmark began with, which in a container need not count from 0.
static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed = sched_getaffinity(Pid::from_raw(0)).expect("a thread has cores");
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
});

/// How many cores there are to pin to.
pub fn cores() -> usize {
    CORES.len()
}

/// Keeps this thread, and the threads and processes that it starts, on one core.
pub fn pin(core: usize) {
    pin_to(core..core + 1);
}

/// The same, on several.
pub fn pin_to(cores: Range<usize>) {
    let mut set = CpuSet::new();
    for &core in CORES.get(cores).expect("the benchmarks need two cores") {
        set.set(core).expect("it came from such a set");
    }
    sched_setaffinity(Pid::from_raw(0), &set).expect("they are allowed");
}

/// A process that is ended when this is dropped.
pub struct Running(pub Child);

impl Running {
    /// Starts `stressctl` against these workers, for at most ten minutes.
    pub fn controller(workers: &[SocketAddr], flags: &[&str]) -> Self {
        Self::controller_from(stressctl(), workers, flags)
    }

    /// The same, of any build.
    pub fn controller_from(mut command: Command, workers: &[SocketAddr], flags: &[&str]) -> Self {
        let workers: Vec<_> = workers.iter().map(SocketAddr::to_string).collect();
        command.args(["--duration", "10m", "--workers", &workers.join(",")]).args(flags);
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("stressctl starts"))
    }

    /// Starts simulated workers, and gives their addresses.
    pub fn simulator(workers: usize, gpus: u32) -> (Self, Vec<SocketAddr>) {
        Self::simulator_from(stressctl(), workers, gpus, &[])
    }

    /// The same, of any build.
    pub fn simulator_from(
        mut command: Command,
        workers: usize,
        gpus: u32,
        flags: &[&str],
    ) -> (Self, Vec<SocketAddr>) {
        command.args(["worker-sim", "--listen", "127.0.0.1:0", "--until-stdin-closes"]).args(flags);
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

    /// Panics if it has ended, so that a refused flag cannot pass for a rate of 0.
    pub fn assert_running(&mut self) {
        let ended = self.0.try_wait().expect("it is our child");
        assert_eq!(ended, None, "stressctl ended early");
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
