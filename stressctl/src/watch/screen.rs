//! Takes the terminal for the live view, and gives it back.
//!
//! It reads no keys and leaves the cursor showing, so even SIGKILL leaves a terminal that works.

use std::{
    fs::File,
    io::{self, IsTerminal, Seek, Write},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use ::console::Term;
use signal_hook::{
    consts::{SIGINT, SIGQUIT, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::emulate_default_handler,
};
use stress_launch::Failure;

use super::{board::SharedBoard, view};
use crate::signals::hangup;

const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?1049l\x1b[?25h";
const TICK: Duration = Duration::from_millis(50);
const FRAME: Duration = Duration::from_millis(500);
/// A terminal that takes no output must not hold up the exit.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Drawn {
    is_closing: AtomicBool,
    is_closed: AtomicBool,
}

/// The live view. It ends on [`close`](Self::close), or on a signal that ends the run.
#[derive(Clone)]
pub struct Screen(Arc<Drawn>);

impl Screen {
    pub fn open(board: SharedBoard) -> Result<Self, Failure> {
        let screen = Self(Arc::default());
        let shown = screen.clone();
        let heard =
            [SIGINT, SIGTERM, SIGQUIT, SIGTSTP].into_iter().chain(hangup().map(|it| it as i32));
        let opened = Signals::new(heard).and_then(|signals| {
            let taken = Taken::take()?;
            thread::Builder::new()
                .name("live".into())
                .spawn(move || shown.run(taken, &board, signals))
        });
        let cannot =
            |error| Failure::could_not_start(format!("cannot show the live view: {error}"));
        opened.map(|_| screen).map_err(cannot)
    }

    pub fn close(&self) {
        let (began, was_asked) = (Instant::now(), self.0.is_closing.swap(true, Ordering::AcqRel));
        while !was_asked && !self.0.is_closed.load(Ordering::Acquire) && began.elapsed() < TIMEOUT {
            thread::sleep(TICK / 5);
        }
    }

    fn run(&self, taken: Taken, board: &SharedBoard, mut signals: Signals) {
        let (mut taken, mut is_interrupted, mut drawn) = (Some(taken), false, None);
        while !is_interrupted && !self.0.is_closing.load(Ordering::Acquire) {
            let size = Term::stdout().size();
            match drawn {
                // After Ctrl-Z it comes back with `fg`, and not with `bg`.
                _ if taken.is_none() => {
                    taken = is_in_foreground().then(Taken::take).and_then(Result::ok)
                }
                Some((at, drawn_size)) if drawn_size == size && Instant::now() < at + FRAME => {}
                _ => {
                    draw(board, size);
                    drawn = Some((Instant::now(), size));
                }
            }
            thread::sleep(TICK);
            for signal in signals.pending() {
                taken = None;
                is_interrupted |= !act_as_usual(signal);
            }
        }
        drop(taken);
        self.0.is_closed.store(true, Ordering::Release);
        for signal in signals.forever() {
            act_as_usual(signal);
        }
    }
}

/// Stops or quits, if the signal is for that. The run itself handles the others.
fn act_as_usual(signal: i32) -> bool {
    matches!(signal, SIGTSTP | SIGQUIT) && emulate_default_handler(signal).is_ok()
}

fn is_in_foreground() -> bool {
    let me = procfs::process::Process::myself().and_then(|me| me.stat());
    me.is_ok_and(|me| me.tpgid == me.pgrp)
}

fn draw(board: &SharedBoard, (rows, columns): (u16, u16)) {
    // Erasing after the last column would erase that too.
    let width = usize::from(columns).saturating_sub(1);
    let lines = view::render(&board.read(), Instant::now(), width, rows.into());
    show(&format!("\x1b[?25l\x1b[H{}\x1b[J\x1b[?25h", lines.join("\x1b[K\r\n")));
}

fn show(text: &str) {
    let mut stdout = io::stdout().lock();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}

/// The terminal's second screen. What goes to stderr meanwhile, a panic's message too, would be
/// drawn over, so it is held in a file and printed afterwards.
struct Taken {
    stderr_and_held: Option<(OwnedFd, File)>,
}

impl Taken {
    fn take() -> io::Result<Self> {
        let mut stderr_and_held = None;
        if io::stderr().is_terminal() {
            let (stderr, held) =
                (io::stderr().as_fd().try_clone_to_owned()?, tempfile::tempfile()?);
            point_stderr_at(&held)?;
            stderr_and_held = Some((stderr, held));
        }
        show(ENTER);
        Ok(Self { stderr_and_held })
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        show(LEAVE);
        if let Some((stderr, mut held)) = self.stderr_and_held.take() {
            let mut out = io::stderr().lock();
            let _ = point_stderr_at(&stderr)
                .and_then(|()| held.rewind())
                .and_then(|()| io::copy(&mut held, &mut out));
        }
    }
}

#[allow(unsafe_code)]
fn point_stderr_at(file: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: both are open, and `dup2` swaps in one step, so stderr is never closed for anyone.
    let outcome = unsafe { nix::libc::dup2(file.as_raw_fd(), nix::libc::STDERR_FILENO) };
    Ok(nix::errno::Errno::result(outcome).map(drop)?)
}
