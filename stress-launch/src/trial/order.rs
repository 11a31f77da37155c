//! Runs one worker on this machine: starts it, learns its address, and takes it down.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::{
    network::{self, Host},
    process::{self, TICK},
    secret,
    store::Mode,
};
use crate::{Failure, text::shell_line};

/// Between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(5);
/// A thousand supervisors on one machine should not disturb what is being measured.
pub const IDLE_TICK: Duration = Duration::from_millis(250);
pub const TOLD_TO_STOP: &str = "was told to stop";
const LONGEST_LINE: u64 = 4096;

/// All that is needed to run one worker, on any machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub mode: Mode,
    /// The word that means this program, which has another path on another machine.
    pub program: String,
    /// With `{host}`, `{port}`, `{address}` and `{index}` still in them.
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub folder: String,
    pub index: u32,
    pub port: Port,
    pub secret: Option<secret::Source>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Port {
    Fixed(u16),
    /// The worker is told a free one.
    Given,
    /// The worker prints `listening on ADDRESS`.
    Announced,
}

/// Whoever wants the worker run.
pub trait Owner {
    /// Asked several times a second.
    fn wants_it_stopped(&mut self) -> bool;

    /// How far a worker on another machine has come, before it listens.
    fn starting(&mut self, _state: &'static str) {}

    /// `pid` leads the process group of the worker, or of the program that reaches it.
    fn listening(&mut self, address: String, pid: u32) -> Result<(), Failure>;
}

pub fn cannot_start(problem: impl std::fmt::Display) -> Failure {
    Failure::could_not_start(format!("could not start: {problem}"))
}

/// Calls `each` with every line, on a thread of its own.
pub fn read_lines(from: impl Read + Send + 'static, mut each: impl FnMut(&[u8]) + Send + 'static) {
    let _ = thread::Builder::new().spawn(move || {
        let (mut reader, mut line) = (BufReader::new(from), Vec::new());
        while let Ok(1..) = reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
            each(&line);
            line.clear();
        }
    });
}

impl Order {
    /// Returns how the worker ended.
    pub fn run(&self, host: &Host, log: &File, owner: &mut impl Owner) -> Result<String, Failure> {
        let port = self.port(host).map_err(cannot_start)?;
        let mut worker = self.spawn(host, port.unwrap_or(0), log).map_err(cannot_start)?;
        let announced = copy_output(&mut worker, log);
        let outcome = watch(&mut worker, owner, || match port {
            Some(port) => network::is_listening(port).then(|| host.address(port)),
            None => announced.try_recv().ok().map(|at| host.public_form(&at)),
        });
        process::end_group(&mut worker, GRACE);
        // The channel closes once the worker's last words are in the log.
        while announced.recv_timeout(IDLE_TICK).is_ok() {}
        outcome
    }

    /// `None` if the worker picks its own.
    fn port(&self, host: &Host) -> io::Result<Option<u16>> {
        match self.port {
            // Whatever holds it would be taken for this worker.
            Port::Fixed(port) if network::is_listening(port) => {
                Err(io::Error::other(format!("port {port} is in use")))
            }
            Port::Fixed(port) => Ok(Some(port)),
            Port::Given => host
                .free_port()
                .map(Some)
                .map_err(|error| io::Error::other(format!("no free port: {error}"))),
            Port::Announced => Ok(None),
        }
    }

    fn spawn(&self, host: &Host, port: u16, mut log: &File) -> io::Result<Child> {
        let fill = |word: &String| {
            word.replace("{address}", &SocketAddr::new(host.ip, port).to_string())
                .replace("{host}", &host.ip.to_string())
                .replace("{port}", &port.to_string())
                .replace("{index}", &self.index.to_string())
        };
        let words: Vec<_> = self.words.iter().map(fill).collect();
        let _ = writeln!(log, "stressctl: on {}: {}", process::host_name(), shell_line(&words));

        let (program, args) = words.split_first().ok_or(io::Error::other("it has no command"))?;
        let mut command = Command::new(program);
        command.args(args).current_dir(&self.folder).envs(self.env.clone());
        process::isolate(&mut command, Some(Signal::SIGKILL));
        if let Some(secret) = &self.secret {
            let (reader, mut writer) = io::pipe()?;
            writeln!(writer, "{}", secret.text()?.trim())?;
            command.stdin(reader);
        }
        let spawned = command.stdout(Stdio::piped()).stderr(log.try_clone()?).spawn();
        spawned.map_err(|error| io::Error::other(format!("{program:?}: {error}")))
    }
}

/// Copies to the log, and passes on the address from a `listening on` line.
fn copy_output(worker: &mut Child, log: &File) -> Receiver<String> {
    let (sender, receiver) = mpsc::sync_channel(1);
    let mut log = log.try_clone().ok();
    read_lines(worker.stdout.take().expect("it is piped"), move |line| {
        let _ = log.as_mut().map(|log| log.write_all(line));
        if let Some(address) = line.strip_prefix(b"listening on ") {
            let _ = sender.try_send(String::from_utf8_lossy(address).trim().into());
        }
    });
    receiver
}

fn watch(
    worker: &mut Child,
    owner: &mut impl Owner,
    address: impl Fn() -> Option<String>,
) -> Result<String, Failure> {
    let mut is_listening = false;
    while !owner.wants_it_stopped() {
        if let Some(status) = worker.try_wait().map_err(Failure::failed)? {
            // Slurm signals the worker and its supervisor in no fixed order.
            if process::wait_until(TICK, TICK, || owner.wants_it_stopped()) {
                break;
            }
            return Ok(process::describe_exit(status));
        }
        if !is_listening && let Some(address) = address() {
            owner.listening(address, worker.id())?;
            is_listening = true;
        }
        thread::sleep(if is_listening { IDLE_TICK } else { TICK });
    }
    Ok(TOLD_TO_STOP.into())
}
