//! What an LLM server is asked.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    sync::{Arc, atomic::AtomicU64},
};

use serde_json::{Map, Value};

use super::prompts::{self, Prompt};
use crate::types::{ConfigError, Lengths, MAX_TOKENS};

pub(super) const USUAL_PROMPT_TOKENS: u32 = 128;
pub(super) const USUAL_OUTPUT_TOKENS: u32 = 64;

/// Which route an LLM server's Infers take. It parses from and prints as its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RequestKind {
    /// `/v1/chat/completions`, streamed.
    #[default]
    Chat,
    /// `/v1/completions`, streamed.
    Completions,
    /// `/v1/embeddings`.
    Embeddings,
}

impl RequestKind {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
        }
    }
}

impl FromStr for RequestKind {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let mut all = [Self::Chat, Self::Completions, Self::Embeddings].into_iter();
        all.find(|kind| kind.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| ConfigError::new("endpoint", "expected chat, completions or embeddings"))
    }
}

impl fmt::Display for RequestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What an LLM server is asked, for [`Servers::with_llm`](crate::http::Servers::with_llm).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Llm {
    pub(super) kind: RequestKind,
    pub(super) lengths: Lengths,
    pub(super) prefix_tokens: u32,
    pub(super) prompts: Arc<[Prompt]>,
    pub(super) extra_body: Map<String, Value>,
    pub(super) abandoned_share: f64,
    /// Each one's path on the server, by its name.
    pub(super) adapters: BTreeMap<String, String>,
    /// Clones share it, so that no probe of a search repeats another's prompts.
    pub(super) sent: Arc<AtomicU64>,
}

impl Llm {
    /// Chat by default.
    pub fn kind(mut self, kind: RequestKind) -> Self {
        self.kind = kind;
        self
    }

    /// About how long a seeded prompt is: 128 by default.
    pub fn prompt_tokens(mut self, count: u32) -> Self {
        self.lengths.prompt = Some(count);
        self
    }

    /// How long an answer is asked for: 64 by default, or what a prompt's own request says.
    pub fn output_tokens(mut self, count: u32) -> Self {
        self.lengths.output = Some(count);
        self
    }

    /// Gives all seeded prompts this many tokens in common at their start: none by default.
    pub fn prefix_tokens(mut self, count: u32) -> Self {
        self.prefix_tokens = count;
        self
    }

    /// Prompts to send in turn, in place of seeded ones: a line each, OpenAI's JSONL, or ShareGPT.
    pub fn prompts(mut self, text: &str) -> Result<Self, ConfigError> {
        self.prompts = prompts::parse(text)?.into();
        Ok(self)
    }

    /// A JSON object whose keys are set in every request. A key that is `null` is taken out.
    pub fn extra_body(mut self, json: &str) -> Result<Self, ConfigError> {
        let bad = |problem: String| ConfigError::new("extra-body", problem);
        self.extra_body = serde_json::from_str(json)
            .map_err(|error| bad(format!("expected a JSON object: {error}")))?;
        match ["model", "stream", "n"].into_iter().find(|&key| self.extra_body.contains_key(key)) {
            Some(key) => Err(bad(format!("{key:?} cannot be changed"))),
            None => Ok(self),
        }
    }

    /// Drops this share of the streams part-way, as users do: from 0 up to but not including 1.
    pub fn abandon(mut self, share: f64) -> Self {
        self.abandoned_share = share;
        self
    }

    /// Says where vLLM or SGLang finds the run's model of this name, which is a LoRA adapter. One
    /// that is loaded already does not need it.
    pub fn adapter(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        self.adapters.insert(name.into(), path.into());
        self
    }

    pub(super) fn streams(&self) -> bool {
        self.kind != RequestKind::Embeddings
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let Lengths { prompt, output } = self.lengths;
        let is_unfit = |count: Option<u32>| count.is_some_and(|it| !(1..=MAX_TOKENS).contains(&it));
        let (range, has_file) =
            (format!("it must be from 1 to {MAX_TOKENS}"), !self.prompts.is_empty());
        let (seeded_only, streams_only) = (
            "it is for seeded prompts, and cannot go with --prompts",
            "embeddings are not streamed",
        );
        let problems = [
            ("prompt-tokens", is_unfit(prompt), &*range),
            ("output-tokens", is_unfit(output), &range),
            ("prompt-tokens", has_file && prompt.is_some(), seeded_only),
            ("prefix-tokens", has_file && self.prefix_tokens > 0, seeded_only),
            (
                "prefix-tokens",
                self.prefix_tokens >= prompt.unwrap_or(USUAL_PROMPT_TOKENS),
                "it is a part of each prompt, so it must be under --prompt-tokens",
            ),
            ("abandon", !(0.0..1.0).contains(&self.abandoned_share), "it must be under 100%"),
            ("abandon", !self.streams() && self.abandoned_share > 0.0, streams_only),
            ("output-tokens", !self.streams() && output.is_some(), streams_only),
        ];
        let first = problems.into_iter().find(|&(_, applies, _)| applies);
        first.map_or(Ok(()), |(setting, _, problem)| Err(ConfigError::new(setting, problem)))
    }
}
