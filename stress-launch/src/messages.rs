//! What the launcher has to tell the user. The program decides where it goes.

use std::{io, sync::OnceLock};

/// Each takes one line.
pub struct Handler {
    /// What was asked for, such as a trial's state. It fails once nobody is reading.
    pub output: fn(&str) -> io::Result<()>,
    /// Progress and notes.
    pub note: fn(String),
}

static HANDLER: OnceLock<Handler> = OnceLock::new();

/// Only the first call counts. Until then, messages are dropped.
pub fn set_handler(handler: Handler) {
    HANDLER.get_or_init(|| handler);
}

pub(crate) fn try_print(line: &str) -> io::Result<()> {
    HANDLER.get().map_or(Ok(()), |handler| (handler.output)(line))
}

/// A failure is no reason to leave a trial unattended.
pub(crate) fn print(line: impl AsRef<str>) {
    let _ = try_print(line.as_ref());
}

pub(crate) fn say(line: String) {
    HANDLER.get().inspect(|handler| (handler.note)(line));
}
