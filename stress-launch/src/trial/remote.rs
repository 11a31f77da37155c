//! Runs one worker on another machine, through the standard input and output of `ssh` or `srun`.
//!
//! A shell there asks for this program if it lacks it (`binary`), and becomes `trial-node` (`node`).
//! That asks for its [`Order`] and runs it for as long as empty lines keep coming.

pub mod binary;
pub mod node;
pub mod srun;
mod ssh;

use std::{
    fs::File,
    io::{self, Write},
    process::{Child, ChildStdin, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;

use self::binary::Binary;
use super::{
    order::{self, GRACE, IDLE_TICK, Order, Owner, TOLD_TO_STOP},
    process::{self, TICK},
};
use crate::{Failure, text::shell_line};

/// Tells a node's own lines from those of login scripts and workers.
const MARK: &str = "stressctl-node: ";
const WANTS_PROGRAM: &str = "send the program";
const WANTS_ORDER: &str = "send the order";
const LISTENING: &str = "reach it at ";
const ENDED: &str = "the worker ";
const HEARTBEAT: Duration = Duration::from_secs(5);
/// For the node to take its worker down.
const PARTING: Duration = GRACE.saturating_mul(2);

pub enum Transport {
    /// To this host.
    Ssh(String),
    /// With these options.
    Srun(Vec<String>),
}

pub struct Remote<'a> {
    pub transport: Transport,
    pub binary: &'a Binary,
    pub order: &'a Order,
    pub log: Option<&'a File>,
}

/// What a node is sent, besides heartbeats.
enum Message {
    Program(File),
    Order(Vec<u8>),
}

/// One run of `ssh` or `srun`.
struct Session {
    child: Child,
    /// Standard output and standard error together.
    lines: Receiver<String>,
    /// Dropping it closes standard input.
    messages: Option<SyncSender<Message>>,
    has_order: bool,
    is_listening: bool,
    ended: Option<String>,
    last_words: String,
}

impl Remote<'_> {
    /// Returns how the worker ended. It ends with the calling thread, however that ends.
    pub fn run(&self, owner: &mut impl Owner) -> Result<String, Failure> {
        let mut pauses = ssh::retry_pauses();
        loop {
            let mut session = Session::open(self.command())?;
            let mut tunnel = None;
            let was_stopped = self.follow(&mut session, &mut tunnel, owner);
            drop(tunnel);
            let was_turned_away = !session.has_order && ssh::was_turned_away(&session.last_words);
            let cause = session.close(*was_stopped.as_ref().unwrap_or(&true), self.log);
            match pauses.next().filter(|_| was_turned_away) {
                Some(pause) if !process::wait_until(pause, TICK, || owner.wants_it_stopped()) => {}
                _ => return was_stopped.map(|_| cause),
            }
        }
    }

    fn command(&self) -> Command {
        let script = self.binary.script();
        match &self.transport {
            // The user's login shell reads this. Every kind of shell leaves such a quote alone.
            Transport::Ssh(node) => ssh::command(&[], node, &format!("sh -c '{script}'")),
            Transport::Srun(options) => srun::command(options, &script),
        }
    }

    /// Until the session ends, or its owner wants that. Returns whether it was the owner.
    fn follow(
        &self,
        session: &mut Session,
        tunnel: &mut Option<ssh::Tunnel>,
        owner: &mut impl Owner,
    ) -> Result<bool, Failure> {
        while !owner.wants_it_stopped() {
            let line = match session.lines.recv_timeout(IDLE_TICK) {
                Ok(line) => line,
                // A shared connection's master may hold the pipe open after ssh has gone.
                Err(RecvTimeoutError::Timeout) if !process::has_exited(&mut session.child) => {
                    continue;
                }
                Err(_) => return Ok(false),
            };
            let Some(message) = session.hear(&line, self.log) else { continue };
            if message == WANTS_PROGRAM {
                owner.starting("copying the program");
                session.send(Message::Program(self.binary.open().map_err(order::cannot_start)?));
            } else if message == WANTS_ORDER {
                let order = serde_json::to_vec(self.order).map_err(order::cannot_start)?;
                session.send(Message::Order(order));
                session.has_order = true;
                owner.starting("opening its GPUs");
            } else if let Some(mut address) = message.strip_prefix(LISTENING).map(String::from) {
                // A look could use up the one connection that some other program takes.
                if let Transport::Ssh(node) = &self.transport
                    && self.order.words.first() == Some(&self.order.program)
                {
                    *tunnel = ssh::Tunnel::if_needed(node, &address, owner)?;
                    address = tunnel.as_ref().map_or(address, |it| it.entrance.to_string());
                }
                session.is_listening = true;
                owner.listening(address, session.child.id())?;
            }
        }
        Ok(true)
    }
}

impl Session {
    fn open(mut command: Command) -> Result<Self, Failure> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy().into_owned()).collect();
        tracing::debug!("{}", shell_line(&words));
        let cannot = |error| order::cannot_start(format!("{}: {error}", words[0]));
        let (output, input) = io::pipe().map_err(cannot)?;
        process::isolate(&mut command, Some(Signal::SIGTERM));
        command.stdin(Stdio::piped()).stdout(input.try_clone().map_err(cannot)?).stderr(input);
        let mut child = command.spawn().map_err(cannot)?;

        let (heard, lines) = mpsc::sync_channel(64);
        order::read_lines(output, move |line| {
            drop(heard.send(String::from_utf8_lossy(line).into()))
        });
        let (messages, unsent) = mpsc::sync_channel(2);
        let stdin = child.stdin.take().expect("it is piped");
        thread::Builder::new().spawn(move || feed(stdin, &unsent)).map_err(cannot)?;
        Ok(Self {
            child,
            lines,
            messages: Some(messages),
            has_order: false,
            is_listening: false,
            ended: None,
            last_words: String::new(),
        })
    }

    fn send(&self, message: Message) {
        let _ = self.messages.as_ref().map(|messages| messages.try_send(message));
    }

    /// Returns what the node itself says. Anything else goes to the log.
    fn hear<'a>(&mut self, line: &'a str, log: Option<&File>) -> Option<&'a str> {
        let Some((_, message)) = line.trim_end().split_once(MARK) else {
            let _ = log.map(|mut log| log.write_all(line.as_bytes()));
            let is_routine =
                ["stressctl: on ", "listening on "].iter().any(|it| line.starts_with(it));
            if is_routine || !line.trim().is_empty() {
                self.last_words = if is_routine { String::new() } else { line.trim().into() };
            }
            return None;
        };
        self.ended = message.strip_prefix(ENDED).map(String::from).or(self.ended.take());
        Some(message)
    }

    /// Returns how the worker ended.
    fn close(&mut self, was_stopped: bool, log: Option<&File>) -> String {
        let waited_at = self.last_words.clone();
        self.messages = None;
        let time_limit = if self.has_order || !was_stopped { PARTING } else { Duration::ZERO };
        process::wait_until(time_limit, TICK, || {
            while let Ok(line) = self.lines.try_recv() {
                self.hear(&line, log);
            }
            process::has_exited(&mut self.child)
        });
        let exit = process::end_group(&mut self.child, GRACE);
        while let Ok(line) = self.lines.recv_timeout(TICK) {
            self.hear(&line, log);
        }
        let (cause, words) = match self.ended.take() {
            _ if was_stopped && self.is_listening => return TOLD_TO_STOP.into(),
            _ if was_stopped => (TOLD_TO_STOP.into(), &waited_at),
            Some(cause) => (cause, &self.last_words),
            None if self.has_order => ("lost its connection".into(), &self.last_words),
            None if let Some(cause) = binary::too_old_a_glibc(&self.last_words) => return cause,
            None if !self.last_words.is_empty() => ("could not start".into(), &self.last_words),
            None => {
                let exit = exit.map(process::describe_exit).unwrap_or_default();
                return format!("could not start: the node's shell {exit}");
            }
        };
        if words.is_empty() {
            cause
        } else {
            format!("{cause}: {}", words.trim_start_matches("error: "))
        }
    }
}

/// On a thread of its own, since a node may stop reading. Heartbeats begin after the order.
fn feed(mut stdin: ChildStdin, messages: &Receiver<Message>) -> io::Result<()> {
    let mut beat = &b""[..];
    loop {
        match messages.recv_timeout(HEARTBEAT) {
            Ok(Message::Program(mut file)) => drop(io::copy(&mut file, &mut stdin)?),
            Ok(Message::Order(json)) => {
                beat = b"\n";
                stdin.write_all(&[&json, beat].concat())?;
            }
            Err(RecvTimeoutError::Timeout) => stdin.write_all(beat)?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
