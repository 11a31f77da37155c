//! What went wrong, where, and what to try next. Every policy's run gets these.

mod bottleneck;
mod clocks;
mod conclusion;
mod incidents;
mod judge;
mod kind;
mod requirement;
mod series;
#[cfg(feature = "http")]
pub(crate) mod servers;
mod settings;
mod timings;
mod trend;
mod verifier;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use self::{
    conclusion::{Names, RunFacts},
    incidents::{Cause, Place},
    judge::{Judge, WINDOW},
    verifier::SEEDED_INPUTS,
};
pub use self::{
    kind::Kind,
    requirement::Requirement,
    settings::{Thresholds, Verify},
};

/// One cause of trouble in one place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was found.
    pub kind: Kind,
    /// Whether it fails the run.
    pub severity: Severity,
    /// The worker's address as it was spelled, unless it is about the whole run.
    pub worker: Option<String>,
    /// The GPU's number on that worker, unless it is about the whole worker.
    pub gpu: Option<u32>,
    /// The model that shows it best, if it shows in one.
    pub model: Option<String>,
    /// The figures behind it. Keys end in their unit, and times count from the first connection attempt.
    pub evidence: BTreeMap<String, Evidence>,
    /// What was seen, for a person.
    pub message: String,
    /// What to try next.
    pub remedy: String,
}

/// Whether a finding fails the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Severity {
    /// It does not.
    Warning,
    /// It does.
    Failure,
}

/// What became of one kind of check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    /// It ran, and found nothing.
    Passed,
    /// It found something, though another kind's finding may be the one that explains it.
    Found,
    /// The run gave it nothing to go on.
    NotTested,
}

/// One figure behind a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Evidence {
    Integer(i64),
    Number(f64),
    Text(String),
}

impl std::fmt::Display for Evidence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

/// Builders for the detectors. [`Names::finding`] makes the finding itself.
impl Finding {
    fn count(mut self, key: &str, value: impl TryInto<i64>) -> Self {
        self.evidence.insert(key.into(), Evidence::Integer(value.try_into().unwrap_or(i64::MAX)));
        self
    }

    fn number(mut self, key: &str, value: f64) -> Self {
        self.evidence.insert(key.into(), Evidence::Number((value * 1e4).round() / 1e4));
        self
    }

    fn text(mut self, key: &str, value: impl Into<String>) -> Self {
        self.evidence.insert(key.into(), Evidence::Text(value.into()));
        self
    }

    fn model(mut self, path: &str) -> Self {
        self.model = Some(path.into());
        self
    }

    /// What tells two findings of one kind and place apart.
    pub(crate) fn cause(&self) -> Option<String> {
        ["status", "cause", "requirement"]
            .iter()
            .find_map(|key| self.evidence.get(*key))
            .map(Evidence::to_string)
    }
}
