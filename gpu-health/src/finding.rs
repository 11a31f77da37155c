//! What went wrong, where, and what was tested.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{Kind, NextAction, Test};

/// A finding's `blame` where the fault may lie with another node.
pub(crate) const UNDECIDED: &str = "undecided";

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
    /// The InfiniBand or RoCE port of that worker's machine, if it is about one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// The model that shows it best, if it shows in one.
    pub model: Option<String>,
    /// The figures behind it. Keys end in their unit, and times count from the first connection attempt.
    pub evidence: BTreeMap<String, Figure>,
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
pub enum Figure {
    Integer(i64),
    Number(f64),
    Text(String),
}

impl std::fmt::Display for Figure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

impl Finding {
    /// A check goes on to set `evidence`, `model`, `remedy` and `action` as it sees fit. The kind, the
    /// severity and the GPU are filled in for it.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            kind: Kind::Custom,
            severity: Severity::Failure,
            worker: None,
            gpu: None,
            port: None,
            model: None,
            evidence: BTreeMap::new(),
            message: message.into(),
            remedy: String::new(),
            action: None,
        }
    }

    /// Sets what to try next.
    pub fn remedy(self, remedy: &str) -> Self {
        Self { remedy: remedy.into(), ..self }
    }

    /// Sets what to do.
    pub fn action(self, action: NextAction) -> Self {
        Self { action: Some(action), ..self }
    }

    /// Names the model that shows it.
    pub fn model(self, path: impl Into<String>) -> Self {
        Self { model: Some(path.into()), ..self }
    }

    /// Names a worker, and one of its GPUs or none.
    pub fn at(self, worker: &str, gpu: Option<u32>) -> Self {
        Self { worker: Some(worker.into()), gpu, ..self }
    }

    /// Adds a whole number to its evidence.
    pub fn count(self, key: &str, value: impl TryInto<i64>) -> Self {
        self.with(key, Figure::Integer(value.try_into().unwrap_or(i64::MAX)))
    }

    /// Adds a number to its evidence, to four decimals.
    pub fn number(self, key: &str, value: f64) -> Self {
        self.with(key, Figure::Number((value * 1e4).round() / 1e4))
    }

    /// Adds text to its evidence.
    pub fn text(self, key: &str, value: impl Into<String>) -> Self {
        self.with(key, Figure::Text(value.into()))
    }

    fn with(mut self, key: &str, figure: Figure) -> Self {
        self.evidence.insert(key.into(), figure);
        self
    }

    /// Makes it a warning, unless the user said otherwise of its kind.
    pub(crate) fn minor(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    /// Whether its evidence has this text under this key.
    pub fn says(&self, key: &str, text: &str) -> bool {
        matches!(self.evidence.get(key), Some(Figure::Text(given)) if given == text)
    }

    /// Whether it is about a node's ports, setup or joint work, and so about none of its cards.
    pub fn is_of_node(&self) -> bool {
        let test = self.model.as_deref().and_then(Test::of_model);
        let is_of_setup = ["iommu", "gpudirect", "rdma"].iter().any(|it| self.says("cause", it));
        (self.worker.is_some() && self.gpu.is_none())
            && (self.port.is_some() || is_of_setup || test.is_some_and(Test::is_collective))
    }

    /// How many times worse than it should be a time is; 0 if it is not about one.
    pub(crate) fn ratio(&self) -> f64 {
        if let Some(&Figure::Number(ratio)) = self.evidence.get("ratio") { ratio } else { 0.0 }
    }

    /// What tells two findings of one kind and place apart.
    pub fn cause(&self) -> Option<String> {
        let keys = ["status", "cause", "requirement"];
        keys.iter().find_map(|key| self.evidence.get(*key)).map(Figure::to_string)
    }
}

/// What a check can say of one GPU.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Conclusion {
    /// It saw enough that it would have found the fault, and did not.
    Passed,
    /// It found these.
    Found(Vec<Finding>),
    /// It saw too little. The text says why, and what would mend that.
    NotTested(Cow<'static, str>),
    /// Like `NotTested`, where a health check must not pass without it.
    Incomplete(Cow<'static, str>),
    /// This GPU cannot have the fault.
    NotApplicable,
}

impl Conclusion {
    /// Finding nothing is a pass only if the check saw enough.
    pub fn of(
        findings: impl IntoIterator<Item = Finding>,
        saw_enough: bool,
        why_not: &'static str,
    ) -> Self {
        let otherwise = if saw_enough { Self::Passed } else { Self::NotTested(why_not.into()) };
        Self::found_or(findings, otherwise)
    }

    /// Like [`of`](Self::of), for what a health check must not pass without.
    pub fn required(
        findings: impl IntoIterator<Item = Finding>,
        saw_enough: bool,
        why_not: &'static str,
    ) -> Self {
        let otherwise = if saw_enough { Self::Passed } else { Self::Incomplete(why_not.into()) };
        Self::found_or(findings, otherwise)
    }

    /// `otherwise` holds if there are no findings.
    pub fn found_or(findings: impl IntoIterator<Item = Finding>, otherwise: Self) -> Self {
        let findings = Vec::from_iter(findings);
        if findings.is_empty() { otherwise } else { Self::Found(findings) }
    }
}
