//! The worker for this machine's GPUs, which is this program again.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::SocketAddr,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use clockwork_io::Secret;
use stress_controller::{Endpoint, policies::Level};
use stress_launch::{Failure, Status, trial::host_name};

/// Eight cards without a persistent driver can take a minute to come up.
const START_LIMIT: Duration = Duration::from_secs(180);
/// A passive check must not hold up the job that waits for it.
const PASSIVE_START_LIMIT: Duration = Duration::from_secs(30);
const EXIT_LIMIT: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 1000;

/// What makes this program the worker of a check, on any machine.
pub fn arguments(level: Level, includes_busy: bool, nccl: Option<&str>) -> Vec<String> {
    let mode = if level == Level::Passive { "--passive" } else { "--checksums" };
    // A check sends no larger batch, and each size takes time to profile.
    let mut words = vec!["worker-cuda", mode, "--max-batch=1"];
    words.extend((!includes_busy).then_some("--leave-busy"));
    words.into_iter().map(String::from).chain(nccl.map(|path| format!("--nccl={path}"))).collect()
}

/// What results call it: this machine's name.
pub fn name() -> Endpoint {
    host_name().parse().or_else(|_| "localhost".parse()).expect("localhost is a host")
}

/// It ends when this is dropped, or when this process dies and so closes its standard input.
pub struct OwnWorker(Child);

impl OwnWorker {
    /// `None` if it could not start and has said why, as when there is no GPU. The secret keeps
    /// this machine's other users out.
    pub fn start(
        level: Level,
        arguments: &[String],
    ) -> Result<Option<(Self, SocketAddr, Secret)>, Failure> {
        let limit = if level == Level::Passive { PASSIVE_START_LIMIT } else { START_LIMIT };
        let text = Secret::invent().map_err(cannot_start)?;
        let secret = Secret::new(text.as_bytes()).map_err(cannot_start)?;
        let mut command = Command::new(std::env::current_exe().map_err(cannot_start)?);
        command.args(arguments);
        command.args(["--listen=127.0.0.1:0", "--until-stdin-closes", "--secret-file=-"]);
        Ok(Self::spawn(command, &text, limit)?.map(|(worker, address)| (worker, address, secret)))
    }

    fn spawn(
        mut command: Command,
        secret: &str,
        limit: Duration,
    ) -> Result<Option<(Self, SocketAddr)>, Failure> {
        // In a group of its own, so that it outlasts Ctrl-C while the run drains.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut worker = Self(command.spawn().map_err(cannot_start)?);
        // One that has ended already is found out below.
        let _ = writeln!(worker.0.stdin.as_ref().expect("it is piped"), "{secret}");
        let mut stdout = BufReader::new(worker.0.stdout.take().expect("it is piped"));
        let (sender, first_line) = mpsc::sync_channel(1);
        let read = move || {
            let mut line = String::new();
            let _ = stdout.by_ref().take(MAX_LINE_BYTES).read_line(&mut line);
            let _ = sender.send(line);
            let _ = io::copy(&mut stdout, &mut io::sink());
        };
        thread::Builder::new().spawn(read).map_err(cannot_start)?;

        let line = first_line.recv_timeout(limit).map_err(|_| {
            cannot_start(format!("it did not come up in {limit:?}; a GPU or its driver may hang"))
        })?;
        if let Some(address) =
            line.strip_prefix("listening on ").and_then(|it| it.trim().parse().ok())
        {
            return Ok(Some((worker, address)));
        }
        match worker.end() {
            Some(exit) if exit.code() == Some(Status::CouldNotStart as i32) => Ok(None),
            Some(exit) if line.is_empty() => Err(cannot_start(format!("it ended with {exit}"))),
            _ => Err(cannot_start(format!("it printed {line:?} in place of its address"))),
        }
    }

    /// One that is stuck in the driver cannot be killed, so it is not waited for after that.
    fn end(&mut self) -> Option<ExitStatus> {
        drop(self.0.stdin.take());
        let began = Instant::now();
        while began.elapsed() < EXIT_LIMIT {
            match self.0.try_wait() {
                Ok(None) => thread::sleep(Duration::from_millis(10)),
                ended => return ended.ok().flatten(),
            }
        }
        let _ = self.0.kill();
        None
    }
}

impl Drop for OwnWorker {
    fn drop(&mut self) {
        self.end();
    }
}

fn cannot_start(cause: impl std::fmt::Display) -> Failure {
    Failure::could_not_start(format!("cannot start this machine's worker: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spawn(script: &str) -> Result<Option<(OwnWorker, SocketAddr)>, Failure> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        OwnWorker::spawn(command, "", START_LIMIT)
    }

    #[test]
    fn it_gives_its_address_and_ends_when_its_input_closes() {
        let (mut worker, address) = spawn("echo listening on 127.0.0.1:7; cat").unwrap().unwrap();
        assert_eq!((address.port(), worker.end().unwrap().code()), (7, Some(0)));
    }

    #[test]
    fn only_a_worker_that_could_not_start_has_the_last_word() {
        assert!(spawn("exit 3").unwrap().is_none());
        for (script, expected) in [("exit 9", "exit status: 9"), ("echo hello; cat", "hello")] {
            let Failure { status, message } = spawn(script).err().unwrap();
            assert!(status == Status::CouldNotStart && message.contains(expected), "{message}");
        }
    }
}
