//! One GPU's process, as the supervisor holds it.

use std::{
    env,
    io::{self, BufReader},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::messages::{self, Assignment, ROLE_VARIABLE};

/// For a process to end. One that is stuck in the driver may never.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// It is killed when this is dropped.
pub struct Process {
    child: Child,
    pub socket: BufReader<UnixStream>,
}

impl Process {
    /// Must be called by the main thread: a child dies when the thread that started it ends.
    pub fn spawn(assignment: &Assignment, nearest_cpus: &[usize]) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(ROLE_VARIABLE, &assignment.uuid)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let process = Self { child, socket: BufReader::new(ours) };
        // Before the assignment, so before it has started a thread or pinned any memory.
        process.keep_to(nearest_cpus);
        process.send(assignment);
        Ok(process)
    }

    /// Linux gives a process memory from the node that it runs on. Any limit that the worker was
    /// started under still holds, and if that allows none of `cpus`, nothing changes.
    fn keep_to(&self, cpus: &[usize]) {
        use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
        let process = nix::unistd::Pid::from_raw(self.id() as i32);
        let Ok(allowed) = sched_getaffinity(process) else { return };
        let mut chosen = CpuSet::new();
        for &cpu in cpus.iter().filter(|&&cpu| allowed.is_set(cpu) == Ok(true)) {
            let _ = chosen.set(cpu);
        }
        let _ = sched_setaffinity(process, &chosen);
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// If it has died, that shows when it is next heard.
    pub fn send(&self, message: &impl BorshSerialize) {
        let _ = messages::send(self.socket.get_ref(), message);
    }

    /// Its next message, or why there is none.
    pub fn receive<T: BorshDeserialize>(&mut self, time_limit: Duration) -> Result<T, String> {
        let socket = &mut self.socket;
        let timed = socket.get_ref().set_read_timeout(Some(time_limit));
        let heard = timed.and_then(|()| T::deserialize_reader(socket));
        match socket.get_ref().set_read_timeout(None).and(heard) {
            Ok(message) => Ok(message),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(format!("it hung: nothing happened in {time_limit:?}"))
            }
            Err(_) => Err(self.await_end()),
        }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    /// Says how it ended.
    pub fn await_end(&mut self) -> String {
        let began = Instant::now();
        while began.elapsed() < EXIT_TIMEOUT {
            if let Ok(Some(status)) = self.child.try_wait() {
                return format!("its process ended with {status}");
            }
            thread::sleep(Duration::from_millis(5));
        }
        "its process stopped answering".into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
