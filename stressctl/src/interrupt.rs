//! Ctrl-C, SIGTERM and SIGHUP: the first drains the run, and a second exits at once.

use nix::sys::signal::Signal;
use stress_launch::{Failure, Status};
use tokio_util::sync::CancellationToken;

use crate::{signals, terminal::say};

/// Call it once. The token can then stop any number of runs, one after another.
pub fn install() -> Result<CancellationToken, Failure> {
    let interrupt = CancellationToken::new();
    let shared = interrupt.clone();
    let drain = move || {
        shared.cancel();
        say("\nstopping once outstanding actions end; interrupt again to exit at once".into());
    };
    let exit = || signal_hook::low_level::exit(Status::Failed as i32);
    let heard = [Signal::SIGINT, Signal::SIGTERM].into_iter().chain(signals::hangup());
    signals::on_interrupts(heard, drain, exit).map(|()| interrupt)
}
