//! Standard output and standard error. Neither may hold up a run.

use std::{
    io::{self, Write},
    sync::{OnceLock, mpsc},
    time::Duration,
};

use stress_launch::{Failure, text::printable};

const STDERR_TIMEOUT: Duration = Duration::from_secs(1);

static FIRST_STDOUT_ERROR: OnceLock<String> = OnceLock::new();

/// Standard output, which keeps its first error for [`check_stdout`].
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut stdout = io::stdout().lock();
        let written = stdout.write_all(bytes).and_then(|()| stdout.flush());
        // A reader that closes its pipe, as `head` does, has all that it wants.
        if let Some(error) =
            written.as_ref().err().filter(|e| e.kind() != io::ErrorKind::BrokenPipe)
        {
            FIRST_STDOUT_ERROR.get_or_init(|| format!("cannot write to stdout: {error}"));
        }
        written.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Fails if some of the output was lost.
pub fn check_stdout() -> Result<(), Failure> {
    FIRST_STDOUT_ERROR.get().map_or(Ok(()), |error| Err(Failure::failed(error)))
}

/// Prints a line on stdout. A failure is no reason to stop measuring.
pub fn print(text: impl AsRef<str>) {
    let _ = try_print(text.as_ref());
}

pub fn try_print(text: &str) -> io::Result<()> {
    Stdout.write_all((printable(text) + "\n").as_bytes())
}

/// Prints a line on stderr, and gives up if stderr is closed or nobody reads it.
pub fn say(line: String) {
    let (done, finished) = mpsc::sync_channel(1);
    let writer = std::thread::Builder::new()
        .spawn(move || done.send(io::stderr().write_all((line + "\n").as_bytes())));
    if writer.is_ok() {
        let _ = finished.recv_timeout(STDERR_TIMEOUT);
    }
}
