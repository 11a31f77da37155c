//! How the program ends.

use std::{fmt::Display, process::ExitCode};

use stress_controller::{ConfigError, StartError};

use crate::output::console;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    CouldNotStart = 3,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// An error that ends the program.
#[derive(Debug)]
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

    pub fn report(self) -> Status {
        console::say(format!("error: {}", self.message));
        self.status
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
            _ => "",
        };
        Self::could_not_start(format!("{error}{hint}"))
    }
}
