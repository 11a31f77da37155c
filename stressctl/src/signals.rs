//! Signal handling.

use std::{
    io,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use signal_hook::iterator::Signals;
use stress_launch::Failure;
use tokio_util::sync::CancellationToken;

/// One request can arrive as two signals: `timeout` sends one to the process and one to its group.
const HUMAN_MOMENT: Duration = Duration::from_millis(500);

/// Calls `first` on the first of these signals, and `again` when a person sends another.
pub fn on_interrupts(
    signals: impl IntoIterator<Item = Signal>,
    first: impl FnOnce() + Send + 'static,
    again: impl Fn() + Send + 'static,
) -> Result<(), Failure> {
    let mut signals =
        Signals::new(signals.into_iter().map(|it| it as i32)).map_err(cannot_handle)?;
    let listen = move || {
        let mut incoming = signals.forever();
        incoming.next();
        first();
        let heard = Instant::now();
        // A terminal that closes during the drain is nobody's wish to cut it short.
        let repeats = incoming.filter(|&signal| signal != Signal::SIGHUP as i32);
        repeats.filter(|_| heard.elapsed() >= HUMAN_MOMENT).for_each(|_| again());
    };
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(listen)
        .map(drop)
        .map_err(cannot_handle)
}

/// SIGHUP, unless this process was told to ignore it, as by `nohup`.
pub fn hangup() -> Option<Signal> {
    let ignored = procfs::process::Process::myself().and_then(|me| me.status()).ok()?.sigign;
    (ignored & (1 << (Signal::SIGHUP as i32 - 1)) == 0).then_some(Signal::SIGHUP)
}

/// A token that the first of these signals cancels.
pub fn token(signals: &[Signal]) -> Result<CancellationToken, Failure> {
    let token = CancellationToken::new();
    let cancelled = token.clone();
    on_interrupts(signals.iter().copied(), move || cancelled.cancel(), || ()).map(|()| token)
}

fn cannot_handle(error: io::Error) -> Failure {
    Failure::could_not_start(format!("cannot handle signals: {error}"))
}
