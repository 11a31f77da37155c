//! What can go wrong, before a run and during one.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use stress_controller::print::printable;

/// Results cannot be stored or read, or a setting cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// A file is missing or damaged, or is in a later format.
    #[error("cannot read {path:?}: {}", printable(&cause.to_string(), 500))]
    #[non_exhaustive]
    Read { path: PathBuf, cause: io::Error },
    /// A file or folder cannot be written.
    #[error("cannot write {path:?}: {cause}")]
    #[non_exhaustive]
    Write { path: PathBuf, cause: io::Error },
    /// Earlier results would be replaced.
    #[error("{path:?} holds an earlier run's results")]
    #[non_exhaustive]
    AlreadyThere { path: PathBuf },
    /// Stored runs do not make one fleet's run.
    #[error("these runs cannot be merged: {problem}")]
    #[non_exhaustive]
    Unmergeable { problem: String },
    /// `setting` is spelled like `stressctl`'s flag without its dashes: `max-rate`.
    #[error("{setting} {problem}")]
    #[non_exhaustive]
    Setting { setting: &'static str, problem: String },
}

impl Error {
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        |cause| Self::Read { path: path.into(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        |cause| Self::Write { path: path.into(), cause }
    }
}

/// Keeps an observer's first failure to write, since the run goes on after one.
#[derive(Clone, Debug, Default)]
pub struct WriteErrors(Arc<Mutex<Option<Error>>>);

impl WriteErrors {
    /// Logs and keeps a failure, if it is the first.
    pub fn keep(&self, written: Result<(), Error>) {
        if let Err(error) = written
            && let first @ None = &mut *self.0.lock()
        {
            tracing::error!("{error}");
            *first = Some(error);
        }
    }

    /// Takes that failure. Ask once the run is over.
    pub fn into_result(self) -> Result<(), Error> {
        self.0.lock().take().map_or(Ok(()), Err)
    }
}
