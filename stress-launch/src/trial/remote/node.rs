//! `trial-node`: the far end, which runs one worker for as long as it hears from the launcher.

use std::{
    fs::File,
    io::{self, BufRead, Read, Write},
    os::fd::AsFd,
    path::Path,
    sync::mpsc::{self, Receiver, TryRecvError},
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{ENDED, LISTENING, MARK, WANTS_ORDER};
use crate::{
    Failure, Status,
    trial::{
        network::Host,
        order::{self, Order, Owner},
    },
};

/// A launcher whose machine or network fails closes nothing.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const LONGEST_ORDER: u64 = 16 << 20;

struct Launcher {
    heartbeats: Receiver<()>,
    last_heard: Instant,
    stop: CancellationToken,
}

pub fn run(stop: CancellationToken) -> Result<Status, Failure> {
    tell(WANTS_ORDER);
    let mut line = String::new();
    io::stdin().lock().take(LONGEST_ORDER).read_line(&mut line).map_err(Failure::bad_input)?;
    let mut order: Order = serde_json::from_str(&line).map_err(Failure::bad_input)?;
    let own = std::env::current_exe().map_err(order::cannot_start)?.display().to_string();
    order
        .words
        .iter_mut()
        .filter(|word| **word == order.program)
        .for_each(|it| it.clone_from(&own));
    if !Path::new(&order.folder).is_dir() {
        order.folder = ".".into();
    }

    let (heard, heartbeats) = mpsc::sync_channel(1);
    order::read_lines(io::stdin(), move |_| heard.try_send(()).unwrap_or_default());
    let mut launcher = Launcher { heartbeats, last_heard: Instant::now(), stop };
    let log = File::from(io::stderr().as_fd().try_clone_to_owned().map_err(order::cannot_start)?);
    let ended = order.run(&Host::own(order.mode).by_number(), &log, &mut launcher);
    tell(&format!("{ENDED}{}", ended.unwrap_or_else(|failure| failure.message)));
    Ok(Status::Passed)
}

/// In one write, and with no complaint if the launcher has gone.
fn tell(message: &str) {
    let _ = io::stdout().write_all(format!("{MARK}{message}\n").as_bytes());
}

impl Owner for Launcher {
    fn wants_it_stopped(&mut self) -> bool {
        match self.heartbeats.try_recv() {
            Ok(()) => self.last_heard = Instant::now(),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return true,
        }
        self.stop.is_cancelled() || self.last_heard.elapsed() >= LONGEST_SILENCE
    }

    fn listening(&mut self, address: String, _: u32) -> Result<(), Failure> {
        tell(&format!("{LISTENING}{address}"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_that_is_silent_or_gone_wants_its_worker_stopped() {
        let (heard, heartbeats) = mpsc::sync_channel(1);
        let (last_heard, stop) = (Instant::now() - LONGEST_SILENCE, CancellationToken::new());
        let mut launcher = Launcher { heartbeats, last_heard, stop };
        assert!(launcher.wants_it_stopped());
        heard.send(()).unwrap();
        assert!(!launcher.wants_it_stopped() && !launcher.wants_it_stopped());
        drop(heard);
        assert!(launcher.wants_it_stopped());
    }
}
