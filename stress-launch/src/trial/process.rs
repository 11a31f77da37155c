//! Processes on this machine: naming them safely, and tying them to a parent.

use std::{
    fs::File,
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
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

use crate::Failure;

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
        let stat = procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()?;
        let boot_id = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let is_alive = !matches!(stat.state, 'Z' | 'X');
        is_alive.then(|| Self { host: host_name(), pid, boot_id, start_ticks: stat.starttime })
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

pub fn has_exited(child: &mut Child) -> bool {
    !matches!(child.try_wait(), Ok(None))
}

/// Ends a child that leads a process group, and all in that group.
pub fn end_group(leader: &mut Child, grace: Duration) -> Option<ExitStatus> {
    signal_group(leader.id(), Signal::SIGTERM);
    wait_until(grace, TICK, || has_exited(leader));
    signal_group(leader.id(), Signal::SIGKILL);
    leader.wait().ok()
}

/// Puts the child in a session of its own, out of a terminal's reach, and has the kernel send it
/// `death_signal` when the calling thread ends, however it ends.
#[allow(unsafe_code)]
pub fn isolate(command: &mut Command, death_signal: Option<Signal>) {
    let parent = unistd::getpid();
    let prepare = move || {
        unistd::setsid()?;
        prctl::set_pdeathsig(death_signal)?;
        // The parent may have died before the line above.
        let is_orphan = death_signal.is_some() && unistd::getppid() != parent;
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
