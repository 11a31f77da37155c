//! The secret that a launcher makes for its own workers.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use clockwork_io::Secret;
use serde::{Deserialize, Serialize};

use super::store;
use crate::Failure;

/// Where a supervisor finds the secret, which it hands to its worker on standard input.
#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    /// Only ever sent through ssh.
    Text(String),
    File(PathBuf),
}

impl Source {
    pub fn text(&self) -> io::Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => fs::read_to_string(path).map_err(|error| {
                let place = "which must be in a folder that the nodes share";
                io::Error::other(format!("cannot read the secret in {path:?}, {place}: {error}"))
            }),
        }
    }
}

/// Makes a new secret, in a file that nobody else could read at any moment.
pub fn create(path: &Path) -> Result<(), Failure> {
    let file = fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| writeln!(file, "{}", Secret::invent()?));
    written.map_err(|error| store::cannot("write", path, error))
}
