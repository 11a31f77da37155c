//! Errors, and the exit status that each calls for.

use std::fmt::Display;

use stress_controller::{ConfigError, StartError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    CouldNotStart = 3,
}

/// An error that ends the program.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn bad_input(message: impl Display) -> Self {
        Self { status: Status::BadInput, message: message.to_string() }
    }

    pub fn could_not_start(message: impl Display) -> Self {
        Self { status: Status::CouldNotStart, message: message.to_string() }
    }

    pub fn failed(message: impl Display) -> Self {
        Self { status: Status::Failed, message: message.to_string() }
    }

    /// Says first what the error is about, such as a flag or a line of a file.
    pub fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::bad_input(format!("--{}: {error}", error.setting()))
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        let hint = match error {
            StartError::Unreachable { .. } => {
                "\n--connect-timeout waits longer, and --ignore-worker-errors starts with the workers that do answer"
            }
            StartError::SameCard { .. } => return Self::bad_input(error),
            _ => "",
        };
        Self::could_not_start(format!("{error}{hint}"))
    }
}
