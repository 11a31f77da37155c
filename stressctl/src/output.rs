//! Where a run's reports go.

pub mod action_log;
pub mod claim;
pub mod console;
pub mod gpus_csv;
pub mod json_lines;
pub mod run_dir;

use std::{
    fmt::Display,
    path::Path,
    sync::{Arc, OnceLock},
};

use crate::exit::Failure;

/// The version of everything that is stored.
pub const FORMAT: u32 = 1;

/// Keeps the first failure to store results. The run goes on, and then does not exit with 0.
#[derive(Clone, Default)]
pub struct WriteErrors(Arc<OnceLock<String>>);

impl WriteErrors {
    pub fn check(&self, path: &Path, outcome: Result<(), impl Display>) {
        if let Err(error) = outcome {
            self.0.get_or_init(|| {
                tracing::error!("cannot write {path:?}: {error}");
                format!("the results are not whole: cannot write {path:?}: {error}")
            });
        }
    }

    pub fn into_result(self) -> Result<(), Failure> {
        self.0.get().map_or(Ok(()), |message| Err(Failure::failed(message)))
    }
}
