//! Carries out the orders of the tests that join cards, each in a process that it can kill.

mod log;

use std::{
    env,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use gpu_health::collective::{MESSAGE_BYTES, Message, Order, Reply};
use parking_lot::Mutex;

use self::log::Log;
use crate::messages::{self, Preparation, RANKS_VARIABLE};

/// For a process to close its connections, and then again to die.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The driver may list a process for a moment after it has ended.
const LISTED_FOR: Duration = Duration::from_secs(2);
/// The slowest node of a group may take its whole limit to get ready.
const WAITS_FOR_LIMITS: u32 = 3;

/// How many of these processes there are, and when the last ended.
static PROCESSES: Mutex<(u32, Option<Instant>)> = Mutex::new((0, None));

/// Whether one of them may be on the cards, where it would be taken for another program.
pub fn has_ranks() -> bool {
    let (running, ended) = *PROCESSES.lock();
    running > 0 || ended.is_some_and(|at| at.elapsed() < LISTED_FOR)
}

/// An order that came for that GPU's lane.
pub struct Task {
    pub gpu: usize,
    pub order: Order,
    /// For [`Order::Prepare`], its cards' numbers and UUIDs.
    pub cards: Vec<(u32, String)>,
}

/// Serves until the sender has gone. A process dies with the thread that started it.
pub fn serve(library: PathBuf, tasks: Receiver<Task>, reply: impl Fn(usize, Reply)) {
    let mut prepared: Option<(Ranks, Instant)> = None;
    loop {
        let next = match &prepared {
            Some((_, until)) => tasks.recv_deadline(*until),
            None => tasks.recv().or(Err(RecvTimeoutError::Disconnected)),
        };
        let (earlier, Task { gpu, order, cards }) = match (prepared.take(), next) {
            (earlier, Ok(task)) => (earlier, task),
            (_, Err(RecvTimeoutError::Timeout)) => continue,
            (_, Err(RecvTimeoutError::Disconnected)) => return,
        };
        let answer = match (&order, earlier) {
            (&Order::Prepare { makes_id, limit_ms, .. }, earlier) => {
                drop(earlier);
                let (library, limit) =
                    (library.to_string_lossy().into(), Duration::from_millis(limit_ms));
                match Ranks::start(&Preparation { library, cards, makes_id }) {
                    Ok(mut ranks) => {
                        let answer = ranks.receive(limit);
                        let until = Instant::now() + WAITS_FOR_LIMITS * limit;
                        prepared = matches!(answer, Reply::Ready(_)).then_some((ranks, until));
                        answer
                    }
                    Err(error) => {
                        Reply::Failed(format!("cannot start a process for NCCL: {error}"))
                    }
                }
            }
            (&Order::Run { limit_ms, .. }, Some((mut ranks, _))) => {
                // If it has died, that shows in its reply.
                let _ = ranks.socket.write_all(&order.encode());
                ranks.receive(Duration::from_millis(limit_ms))
            }
            (Order::Run { .. }, None) => {
                Reply::Unable("it waited too long for the other nodes".into())
            }
        };
        reply(gpu, answer);
    }
}

/// The process of `ranks.rs`. It is killed when this is dropped.
struct Ranks {
    child: Child,
    socket: UnixStream,
    /// Comes when the process has ended.
    log: Receiver<Log>,
}

impl Ranks {
    fn start(preparation: &Preparation) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(RANKS_VARIABLE, "1").envs(log::SETTINGS);
        let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).spawn()?;
        PROCESSES.lock().0 += 1;
        let (output, (sender, log)) =
            (child.stdout.take().expect("it is piped"), crossbeam_channel::bounded(1));
        let ranks = Self { child, socket, log };
        thread::Builder::new()
            .name("nccl-log".into())
            .spawn(move || drop(sender.send(Log::read(output))))?;
        messages::send(&ranks.socket, preparation).map(|()| ranks)
    }

    /// Any reply but `Ready` ends the process.
    fn receive(&mut self, limit: Duration) -> Reply {
        let mut bytes = [0; MESSAGE_BYTES];
        let timed = self.socket.set_read_timeout(Some(limit.max(Duration::from_millis(1))));
        let reply = match timed.and_then(|()| self.socket.read_exact(&mut bytes)) {
            Ok(()) => Reply::decode(&bytes).unwrap_or_else(Reply::Failed),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = self.child.kill();
                Reply::Failed(format!("it hung, and was ended after {} s", limit.as_secs()))
            }
            Err(_) => Reply::Failed("NCCL's process crashed".into()),
        };
        if matches!(reply, Reply::Ready(_)) {
            return reply;
        }
        let log = self.log.recv_timeout(EXIT_TIMEOUT).or_else(|_| {
            let _ = self.child.kill();
            self.log.recv_timeout(EXIT_TIMEOUT)
        });
        log.unwrap_or_default().complete(reply)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        let (_, began) = (self.child.kill(), Instant::now());
        // One that is stuck in the driver may never end.
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(5));
        }
        let processes = &mut *PROCESSES.lock();
        *processes = (processes.0 - 1, Some(Instant::now()));
    }
}
