//! The system's `ssh`, which knows the user's keys, agents and jump hosts.

use std::{
    hash::{BuildHasher, RandomState},
    net::{SocketAddr, TcpStream},
    process::Command,
    sync::{Once, mpsc},
    time::Duration,
};

use super::{MARK, Session};
use crate::{
    Failure,
    messages::say,
    trial::{
        network::Host,
        order::{self, IDLE_TICK, Owner},
        process::{self, TICK},
        store::Mode,
    },
};

/// Nobody could answer a hundred prompts at once, and a node that is gone must be noticed.
const OPTIONS: [&str; 4] =
    ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"];
const DIRECT_LIMIT: Duration = Duration::from_secs(3);

pub fn command(options: &[&str], node: &str, remote_command: &str) -> Command {
    let mut command = Command::new("ssh");
    command.args(OPTIONS).args(options).args(["--", node, remote_command]);
    command
}

/// Whether an sshd hung up before it said anything, as a jump host does to some of those who come
/// while 10 others are logging in (`MaxStartups`).
pub fn was_turned_away(last_words: &str) -> bool {
    ["Connection closed by ", "Connection reset by ", "kex_exchange_identification"]
        .iter()
        .any(|words| last_words.starts_with(words))
}

/// Random, so that those who were turned away together do not come back together.
pub fn retry_pauses() -> impl Iterator<Item = Duration> {
    let longest_ms = [500, 1000, 2000, 4000, 8000, 8000, 8000, 8000];
    longest_ms
        .into_iter()
        .map(|ms: u64| Duration::from_millis(RandomState::new().hash_one(ms) % ms))
}

/// A port here that leads to a worker behind a jump host or a firewall, until this is dropped.
pub struct Tunnel {
    pub entrance: SocketAddr,
    session: Session,
}

impl Tunnel {
    /// `None` if the worker can be reached as it is.
    pub fn if_needed(
        node: &str,
        address: &str,
        owner: &mut impl Owner,
    ) -> Result<Option<Self>, Failure> {
        let worker: SocketAddr = address.parse().map_err(order::cannot_start)?;
        // The node's loopback is not ours, unless the node is this machine.
        if !worker.ip().is_loopback() && TcpStream::connect_timeout(&worker, DIRECT_LIMIT).is_ok() {
            return Ok(None);
        }
        let mut last_words = String::new();
        for pause in retry_pauses() {
            let mut tunnel = Self::dig(node, worker)?;
            if tunnel.opens(owner) {
                static NOTE: Once = Once::new();
                NOTE.call_once(|| say(format!("note: {node} cannot be reached directly, so it and any like it are reached through ssh")));
                return Ok(Some(tunnel));
            }
            last_words = std::mem::take(&mut tunnel.session.last_words);
            if process::wait_until(pause, TICK, || owner.wants_it_stopped()) {
                break;
            }
        }
        Err(Failure::could_not_start(format!(
            "cannot be reached at {worker}, nor through a forwarded port: {last_words}"
        )))
    }

    fn dig(node: &str, worker: SocketAddr) -> Result<Self, Failure> {
        let here = Host::own(Mode::Local);
        let entrance = SocketAddr::new(here.ip, here.free_port().map_err(order::cannot_start)?);
        // Were another node's tunnel to take the port first, that node would be tested twice.
        let options = ["-oExitOnForwardFailure=yes", &format!("-L{entrance}:{worker}")];
        let wait = format!("echo {MARK}open; cat");
        Ok(Self { entrance, session: Session::open(command(&options, node, &wait))? })
    }

    fn opens(&mut self, owner: &mut impl Owner) -> bool {
        while !owner.wants_it_stopped() {
            match self.session.lines.recv_timeout(IDLE_TICK) {
                Ok(line) if self.session.hear(&line, None).is_some() => {
                    // ssh complains of each connection that fails, and must not block on that.
                    self.session.lines = mpsc::channel().1;
                    return true;
                }
                Err(_) if process::has_exited(&mut self.session.child) => break,
                _ => {}
            }
        }
        false
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.session.close(true, None);
    }
}
