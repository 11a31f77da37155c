//! What an LLM server is asked.

use std::{
    collections::BTreeMap,
    fmt,
    ops::RangeInclusive,
    str::FromStr,
    sync::{Arc, atomic::AtomicU64},
};

use serde_json::{Map, Value};

use super::{
    conversation::ALL_TURNS,
    prompts::{self, Prompt, PromptFile},
};
use crate::types::{ConfigError, MAX_TOKENS, TracePrompt, printable};

pub(super) const USUAL_PROMPT_TOKENS: u32 = 128;
pub(super) const USUAL_OUTPUT_TOKENS: u32 = 64;
const MAX_TURNS: u16 = 1000;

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
    pub(super) prompt_tokens: Option<RangeInclusive<u32>>,
    pub(super) output_tokens: Option<RangeInclusive<u32>>,
    pub(super) prefix_tokens: u32,
    pub(super) file: Arc<PromptFile>,
    pub(super) trace_prompts: Arc<[TracePrompt]>,
    turns: Option<u16>,
    pub(super) extra_body: Map<String, Value>,
    pub(super) abandoned_share: f64,
    /// Each one's path on the server, by its name.
    pub(super) adapters: BTreeMap<String, String>,
    /// Clones share these, so that no probe of a search repeats another's prompts.
    pub(super) requests_sent: Arc<AtomicU64>,
    pub(super) prompts_taken: Arc<AtomicU64>,
}

impl Llm {
    /// Chat by default.
    pub fn kind(mut self, kind: RequestKind) -> Self {
        self.kind = kind;
        self
    }

    /// About how long a seeded prompt is: 128 by default.
    pub fn prompt_tokens(self, count: u32) -> Self {
        self.prompt_tokens_in(count..=count)
    }

    /// The same, drawn evenly from a range for each request.
    pub fn prompt_tokens_in(mut self, range: RangeInclusive<u32>) -> Self {
        self.prompt_tokens = Some(range);
        self
    }

    /// How long an answer is asked for: 64 by default, or what a prompt's own request says.
    pub fn output_tokens(self, count: u32) -> Self {
        self.output_tokens_in(count..=count)
    }

    /// The same, drawn evenly from a range for each request.
    pub fn output_tokens_in(mut self, range: RangeInclusive<u32>) -> Self {
        self.output_tokens = Some(range);
        self
    }

    /// Makes each request a turn in a conversation of this many, from 1 to 1,000, which carries the
    /// server's own answers. One that [`prompts`](Self::prompts) gives may end sooner.
    pub fn turns(mut self, count: u32) -> Self {
        self.turns = Some(count.min(u32::from(MAX_TURNS) + 1) as u16);
        self
    }

    /// The same, to the end of each conversation that [`prompts`](Self::prompts) gives.
    pub fn all_turns(mut self) -> Self {
        self.turns = Some(ALL_TURNS);
        self
    }

    /// Gives all seeded prompts this many tokens in common at their start: none by default.
    pub fn prefix_tokens(mut self, count: u32) -> Self {
        self.prefix_tokens = count;
        self
    }

    /// Prompts to send in turn, in place of seeded ones: a line each, OpenAI's JSONL, or ShareGPT.
    pub fn prompts(mut self, text: &str) -> Result<Self, ConfigError> {
        self.file = prompts::parse(text)?.into();
        Ok(self)
    }

    /// A JSON object whose keys are set in every request. A key that is `null` is taken out.
    pub fn extra_body(mut self, json: &str) -> Result<Self, ConfigError> {
        let bad = |problem: String| ConfigError::new("extra-body", problem);
        self.extra_body = serde_json::from_str(json)
            .map_err(|error| bad(format!("expected a JSON object: {error}")))?;
        prompts::choices(&self.extra_body).map_err(bad)?;
        match ["model", "stream"].into_iter().find(|&key| self.extra_body.contains_key(key)) {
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

    pub(super) fn most_turns(&self) -> u16 {
        self.turns.unwrap_or(1)
    }

    pub(crate) fn set_trace_prompts(&mut self, prompts: Vec<TracePrompt>) {
        self.trace_prompts = prompts.into();
    }

    /// What the file of prompts holds that is not used.
    pub(super) fn notes(&self) -> Vec<String> {
        let PromptFile { prompts, unused_lengths } = &*self.file;
        let unused =
            |key: &String| format!("the length {:?} in --prompts is ignored", printable(key, 60));
        let mut notes = Vec::from_iter(unused_lengths.iter().map(unused));
        if self.output_tokens.is_some() && prompts.iter().any(|it| it.max_tokens.is_some()) {
            notes.push(
                "the lengths in --prompts are ignored, since --output-tokens is given".into(),
            );
        }
        let has_more = |it: &Prompt| it.later_turns.as_ref().is_some_and(|later| !later.is_empty());
        if self.turns.is_none() && prompts.iter().any(has_more) {
            notes.push(
                "only each conversation's first turn is sent; --turns all sends the rest".into(),
            );
        }
        notes
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let (prompt, output, turns) = (&self.prompt_tokens, &self.output_tokens, self.most_turns());
        let is_unfit = |range: &Option<RangeInclusive<u32>>| {
            range
                .as_ref()
                .is_some_and(|it| *it.start() == 0 || it.is_empty() || *it.end() > MAX_TOKENS)
        };
        let range =
            format!("it must be from 1 to {MAX_TOKENS}, and a range must begin with its least");
        let (has_file, has_traced) =
            (!self.file.prompts.is_empty(), !self.trace_prompts.is_empty());
        let has_scripts = self.file.prompts.iter().any(Prompt::has_later_turns);
        let traced = "the trace gives its own prompts; pass --text-column '' to leave them out";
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
                self.prefix_tokens >= prompt.as_ref().map_or(USUAL_PROMPT_TOKENS, |it| *it.start()),
                "it is a part of each prompt, so it must be under --prompt-tokens",
            ),
            ("prefix-tokens", has_traced && self.prefix_tokens > 0, traced),
            ("turns", has_traced && turns > 1, traced),
            (
                "turns",
                turns != ALL_TURNS && !(1..=MAX_TURNS).contains(&turns),
                "it must be from 1 to 1000, or all",
            ),
            (
                "turns",
                turns == ALL_TURNS && !has_scripts,
                "all needs --prompts with conversations of several turns",
            ),
            ("turns", !self.streams() && turns > 1, "embeddings have no answers to carry forward"),
            ("abandon", !(0.0..1.0).contains(&self.abandoned_share), "it must be under 100%"),
            ("abandon", !self.streams() && self.abandoned_share > 0.0, streams_only),
            ("output-tokens", !self.streams() && output.is_some(), streams_only),
        ];
        let first = problems.into_iter().find(|&(_, applies, _)| applies);
        first.map_or(Ok(()), |(setting, _, problem)| Err(ConfigError::new(setting, problem)))
    }
}
