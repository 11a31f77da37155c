use std::io;

/// A setting cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: String,
}

impl ConfigError {
    pub(crate) fn new(setting: &'static str, problem: impl Into<String>) -> Self {
        Self { setting, problem: problem.into() }
    }

    /// The setting to change, spelled like `stressctl`'s flag without its dashes: `max-loads`.
    pub fn setting(&self) -> &str {
        self.setting
    }
}

/// A run could not begin. Whatever goes wrong after that is a finding.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// Workers did not answer within the connect timeout.
    #[error("{}", unreachable(workers))]
    #[non_exhaustive]
    Unreachable {
        /// Each one's address, and the last thing that went wrong with it.
        workers: Vec<(String, String)>,
    },
    /// A worker answered, but cannot run the models as asked.
    #[error("worker {worker} {reason}")]
    #[non_exhaustive]
    Refused {
        /// Its address.
        worker: String,
        /// What it refused or lacks.
        reason: String,
    },
    /// Two workers have the same card.
    #[error("{} and {} are one machine: both have the card {uuid}", workers[0], workers[1])]
    #[non_exhaustive]
    SameCard {
        /// Their addresses.
        workers: [String; 2],
        /// The card's UUID.
        uuid: String,
    },
    /// The system refused the controller a timer, a thread or enough open files.
    #[error("{0}")]
    System(io::Error),
}

fn unreachable(workers: &[(String, String)]) -> String {
    const NAMED: usize = 10;
    let mut lines: Vec<_> = workers
        .iter()
        .take(NAMED)
        .map(|(worker, cause)| format!("cannot reach worker {worker}: {cause}"))
        .collect();
    if workers.len() > NAMED {
        lines.push(format!("and {} more", workers.len() - NAMED));
    }
    lines.join("\n")
}
