//! Processes on this machine: naming them safely, tying them to a parent, and hearing signals.

use std::{
    fs::{self, File},
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        prctl,
        signal::{self, Signal},
    },
    unistd::{self, Pid, User},
};
use serde::{Deserialize, Serialize};

use crate::exit::Failure;

pub const TICK: Duration = Duration::from_millis(50);

/// A process, told apart from any later one with its id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub host: String,
    pub pid: u32,
    boot_id: String,
    start_ticks: u64,
}

impl Process {
    /// `None` once it has exited.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // Fields 3 and 22 of proc_pid_stat(5). The name before them may hold anything.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
        let start_ticks = fields.nth(18)?.parse().ok()?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Some(Self { host: host_name(), pid, boot_id: boot_id.trim().into(), start_ticks })
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    /// Fails only if it is alive and not ours to signal.
    pub fn signal(&self, signal: Signal) -> Result<(), Failure> {
        match self.is_alive().then(|| signal::kill(Pid::from_raw(self.pid as i32), signal)) {
            Some(Err(error)) if self.is_alive() => {
                Err(Failure::failed(format!("cannot signal process {}: {error}", self.pid)))
            }
            _ => Ok(()),
        }
    }
}

/// Signals a process that is ours and has not been waited for.
pub fn signal_child(pid: u32, signal: Signal) {
    let _ = signal::kill(Pid::from_raw(pid as i32), signal);
}

pub fn signal_group(leader: u32, signal: Signal) {
    let _ = signal::killpg(Pid::from_raw(leader as i32), signal);
}

/// Puts the child in a session of its own, out of a terminal's reach, and has the kernel send it
/// `last_word` when the calling thread ends, however it ends.
#[allow(unsafe_code)]
pub fn isolate(command: &mut Command, last_word: Option<Signal>) {
    let parent = unistd::getpid();
    let prepare = move || {
        unistd::setsid()?;
        prctl::set_pdeathsig(last_word)?;
        // The parent may have died before the line above.
        let is_orphan = last_word.is_some() && unistd::getppid() != parent;
        if is_orphan { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    };
    // SAFETY: between fork and exec, `prepare` makes three system calls and does not allocate.
    unsafe { command.stdin(Stdio::null()).pre_exec(prepare) };
}

/// Undoes [`isolate`]'s tie, from the child's main thread.
pub fn outlive_parent() {
    let _ = prctl::set_pdeathsig(None);
}

pub fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

pub fn log_to(command: &mut Command, path: &Path) -> io::Result<()> {
    let log = append_to(path)?;
    command.stdout(log.try_clone()?).stderr(log);
    Ok(())
}

pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(|number| Signal::try_from(number).ok())) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(signal)) => format!("was killed by {signal}"),
        (None, None) => "was killed".into(),
    }
}

/// Whether one of some signals has come.
pub struct Heard(Arc<AtomicBool>);

impl Heard {
    pub fn listen(signals: &[Signal]) -> Result<Self, Failure> {
        let flag = Arc::default();
        for &signal in signals {
            signal_hook::flag::register(signal as i32, Arc::clone(&flag)).map_err(|error| {
                Failure::could_not_start(format!("cannot handle signals: {error}"))
            })?;
        }
        Ok(Self(flag))
    }

    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// Asks after each `pause`, until the answer is yes or `limit` has passed.
pub fn wait_until(limit: Duration, pause: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !is_done() {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(pause);
    }
    true
}

pub fn host_name() -> String {
    unistd::gethostname().map_or("localhost".into(), |name| name.to_string_lossy().into())
}

pub fn user_name() -> String {
    let uid = unistd::getuid();
    User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_reuses_an_id_is_not_signalled() {
        let me = Process::of(std::process::id()).unwrap();
        let earlier = Process { start_ticks: me.start_ticks - 1, ..me.clone() };
        assert!(me.is_alive() && !earlier.is_alive());
        earlier.signal(Signal::SIGKILL).unwrap();
    }
}
