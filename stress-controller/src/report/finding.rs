//! What went wrong, where, and what was tested.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{kind::Kind, next_action::NextAction};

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
    /// The same for a program. Only older stored runs lack it.
    pub action: Option<NextAction>,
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
    /// It tested every GPU to which it applies, and found nothing.
    Passed,
    /// It found something, though another kind's finding may be the one that explains it.
    Found,
    /// It found nothing, but left some GPU untested or applies to none. [`Coverage`] says why.
    NotTested,
}

/// How much of the fleet one kind of check tested.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The GPUs that it tested.
    pub tested: u64,
    /// The GPUs to which it applies.
    pub of: u64,
    /// Why it left any out, and what would mend that.
    pub why: Option<String>,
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

impl Finding {
    /// For a [`Detector`](crate::findings::Detector) of your own, which may go on to set `evidence`,
    /// `model`, `remedy` and `action`. The controller fills in the kind, the severity and the GPU.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            kind: Kind::Custom,
            severity: Severity::Failure,
            worker: None,
            gpu: None,
            model: None,
            evidence: BTreeMap::new(),
            message: message.into(),
            remedy: String::new(),
            action: None,
        }
    }

    pub(crate) fn remedy(mut self, remedy: &str) -> Self {
        self.remedy = remedy.into();
        self
    }

    pub(crate) fn action(mut self, action: NextAction) -> Self {
        self.action = Some(action);
        self
    }

    /// Whether its evidence has this text under this key.
    pub(crate) fn says(&self, key: &str, text: &str) -> bool {
        matches!(self.evidence.get(key), Some(Evidence::Text(given)) if given == text)
    }

    /// How many times worse than it should be a time is; 0 if it is not about one.
    pub(crate) fn ratio(&self) -> f64 {
        if let Some(&Evidence::Number(ratio)) = self.evidence.get("ratio") { ratio } else { 0.0 }
    }

    pub(crate) fn count(mut self, key: &str, value: impl TryInto<i64>) -> Self {
        self.evidence.insert(key.into(), Evidence::Integer(value.try_into().unwrap_or(i64::MAX)));
        self
    }

    pub(crate) fn number(mut self, key: &str, value: f64) -> Self {
        self.evidence.insert(key.into(), Evidence::Number((value * 1e4).round() / 1e4));
        self
    }

    pub(crate) fn text(mut self, key: &str, value: impl Into<String>) -> Self {
        self.evidence.insert(key.into(), Evidence::Text(value.into()));
        self
    }

    pub(crate) fn model(mut self, path: &str) -> Self {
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
