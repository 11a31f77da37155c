//! The flags for LLM servers.

use std::{path::PathBuf, str::FromStr};

use clap::Args;
use serde::{Serialize, Serializer};
use stress_controller::http::{Llm, RequestKind};
use stress_launch::Failure;

use super::{
    servers::read_up_to,
    values::{Share, Spelled},
};

/// ShareGPT's usual file has some 650.
const MAX_PROMPTS_MIB: u64 = 2048;

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "LLM servers (vLLM, SGLang, llama.cpp, Ollama)")]
#[serde(rename_all = "kebab-case")]
pub struct LlmFlags {
    /// chat, completions or embeddings [default: chat]
    #[arg(long, value_name = "KIND")]
    pub endpoint: Option<Spelled<RequestKind>>,
    /// About how long each seeded prompt is, or a range to draw from, as in 100..2000 [default: 128]
    #[arg(long, value_name = "N")]
    pub prompt_tokens: Option<Length>,
    /// How long an answer to ask for, or a range [default: 64, or what a request in --prompts says]
    #[arg(long, value_name = "N")]
    pub output_tokens: Option<Length>,
    /// Hold conversations of N turns that carry the server's answers; all plays those in --prompts
    /// to their ends [default: 1]
    #[arg(long, value_name = "N|all")]
    pub turns: Option<Turns>,
    /// Begin all seeded prompts with the same N of their tokens, for a prefix cache to find
    #[arg(long, value_name = "N")]
    pub prefix_tokens: Option<u32>,
    /// Send these prompts in turn: one a line, OpenAI's JSONL, or ShareGPT
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    /// Set this JSON object's keys in every request; null takes a key out, and {"n": 2} asks
    /// for two answers
    #[arg(long, value_name = "JSON")]
    #[serde(serialize_with = "super::values::without_strings")]
    pub extra_body: Option<String>,
    /// Drop this share of the streams part-way, as users do
    #[arg(long, value_name = "SHARE")]
    pub abandon: Option<Share>,
    /// Load and unload the LoRA adapter that vLLM or SGLang finds at PATH; may be repeated
    #[arg(long, value_name = "NAME=PATH", conflicts_with = "all_models")]
    pub adapter: Vec<String>,
}

impl LlmFlags {
    /// Each one's name and path.
    pub fn adapters(&self) -> Result<Vec<(&str, &str)>, Failure> {
        let mut adapters = Vec::new();
        for given in &self.adapter {
            let parts =
                given.split_once('=').filter(|(name, path)| !name.is_empty() && !path.is_empty());
            let refuse = |problem| Failure::bad_input(format!("--adapter {given:?}: {problem}"));
            let (name, path) = parts.ok_or_else(|| refuse("expected NAME=PATH"))?;
            if adapters.iter().any(|&(other, _)| other == name) {
                return Err(refuse("that name is given twice"));
            }
            adapters.push((name, path));
        }
        Ok(adapters)
    }

    pub fn kind(&self) -> RequestKind {
        self.endpoint.as_ref().map(|kind| kind.0).unwrap_or_default()
    }

    pub fn llm(&self) -> Result<Llm, Failure> {
        let mut llm = Llm::default().kind(self.kind());
        llm = self.prompt_tokens.iter().fold(llm, |llm, it| llm.prompt_tokens_in(it.0..=it.1));
        llm = self.output_tokens.iter().fold(llm, |llm, it| llm.output_tokens_in(it.0..=it.1));
        llm = match self.turns {
            Some(Turns(Some(count))) => llm.turns(count),
            Some(Turns(None)) => llm.all_turns(),
            None => llm,
        };
        llm = self.prefix_tokens.into_iter().fold(llm, Llm::prefix_tokens);
        llm = self.abandon.iter().fold(llm, |llm, share| llm.abandon(share.0));
        llm = self.extra_body.iter().try_fold(llm, |llm, json| llm.extra_body(json))?;
        llm = self.adapters()?.into_iter().fold(llm, |llm, (name, path)| llm.adapter(name, path));
        self.prompts.iter().try_fold(llm, |llm, path| {
            let prompts = read_up_to(path, MAX_PROMPTS_MIB)
                .and_then(|text| llm.prompts(&text).map_err(Failure::bad_input));
            prompts.map_err(|failure| failure.about(format!("--prompts: {path:?}")))
        })
    }

    pub fn given(&self) -> [(&'static str, bool); 9] {
        [
            ("endpoint", self.endpoint.is_some()),
            ("prompt-tokens", self.prompt_tokens.is_some()),
            ("output-tokens", self.output_tokens.is_some()),
            ("prefix-tokens", self.prefix_tokens.is_some()),
            ("turns", self.turns.is_some()),
            ("prompts", self.prompts.is_some()),
            ("extra-body", self.extra_body.is_some()),
            ("abandon", self.abandon.is_some()),
            ("adapter", !self.adapter.is_empty()),
        ]
    }
}

/// The least and the most tokens: `N`, or `LEAST..MOST`.
#[derive(Clone, Copy, Debug)]
pub struct Length(u32, u32);

impl FromStr for Length {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        let both = least.trim().parse().ok().zip(most.trim().parse().ok());
        both.map(|(least, most)| Self(least, most))
            .ok_or("expected a number of tokens, or a range such as 100..2000")
    }
}

impl Serialize for Length {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self(least, most) if least == most => least.serialize(serializer),
            Self(least, most) => format!("{least}..{most}").serialize(serializer),
        }
    }
}

/// `None` is all.
#[derive(Clone, Copy, Debug)]
pub struct Turns(Option<u32>);

impl FromStr for Turns {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count = (!text.trim().eq_ignore_ascii_case("all")).then(|| text.trim().parse());
        count.transpose().map(Self).map_err(|_| "expected a number of turns, or all")
    }
}

impl Serialize for Turns {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(count) => count.serialize(serializer),
            None => "all".serialize(serializer),
        }
    }
}
