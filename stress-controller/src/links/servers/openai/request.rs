//! Writes each request.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::{Map, Value, json};

use super::{
    catalog::Flavour,
    options::{Llm, RequestKind, USUAL_OUTPUT_TOKENS, USUAL_PROMPT_TOKENS},
    prompts::Prompt,
    words,
};
use crate::{
    links::servers::http::client::HttpError,
    types::{FIXED_PROMPTS, Job, Lengths, MAX_TOKENS},
};

/// Open-ended, so that models that differ at all answer differently.
const FIXED: [&str; FIXED_PROMPTS] = [
    "Who are you, and what are you best at?",
    "Begin a story about a lighthouse keeper.",
    "Give me advice on keeping records in a database.",
    "What should I cook tonight, and why?",
];
const FIXED_OUTPUT_TOKENS: u32 = 16;
const LIMIT_KEYS: [&str; 2] = ["max_completion_tokens", "max_tokens"];
/// With any of these an answer may rightly end early, whatever `ignore_eos` says.
const ENDING_KEYS: [&str; 4] = ["stop", "stop_token_ids", "response_format", "tools"];

/// A server's prefix cache outlives a run, so without a seed of the user's no two runs begin alike.
static FRESH: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

pub(super) struct Request {
    pub body: Bytes,
    /// Only those that the server is held to.
    pub asked: Lengths,
    /// Nothing in it lets the answer end sooner.
    pub is_held: bool,
    pub max_tokens: u32,
    pub inputs: usize,
    /// It is dropped after this many chunks.
    pub abandon_after: Option<u32>,
    /// Its prompt is one of the user's that has been sent before.
    pub is_repeat: bool,
}

impl Llm {
    pub(super) fn request(&self, model: &str, job: &Job, seed: u64) -> Result<Request, HttpError> {
        let given = job.ask.as_ref().map(|ask| ask.lengths).unwrap_or_default();
        let tokens = given.prompt.or(self.lengths.prompt).unwrap_or(USUAL_PROMPT_TOKENS);
        let first = self.sent.fetch_add(job.batch.into(), Relaxed);
        let offset =
            if seed == 0 { *FRESH } else { twox_hash::XxHash3_64::oneshot(&seed.to_le_bytes()) };
        let is_seeded = job.input.is_none() && self.prompts.is_empty();
        let prompt = |turn: u64| match self.prompts.len() as u64 {
            _ if let Some(input) = &job.input => own_prompt(input),
            0 => {
                let number = turn.wrapping_add(offset) as u32;
                Ok(Prompt::plain(&words::prompt(seed, number, tokens, self.prefix_tokens)))
            }
            count => Ok(self.prompts[(turn % count) as usize].clone()),
        };
        let prompts =
            (first..first + u64::from(job.batch)).map(prompt).collect::<Result<Vec<_>, _>>()?;

        // The user's own prompts get answers of their natural length, unless one is asked for.
        let exact =
            given.output.or(self.lengths.output).or(is_seeded.then_some(USUAL_OUTPUT_TOKENS));
        let max_tokens = exact.or(prompts[0].max_tokens).unwrap_or(USUAL_OUTPUT_TOKENS);
        let (inputs, mut body) = (prompts.len(), self.body(model, prompts, max_tokens));
        if exact.is_some() && self.streams() {
            body.entry("ignore_eos").or_insert(true.into());
        }
        let is_given = |key: &str| body.get(key).is_some_and(|value| !value.is_null());
        let is_held = body.get("ignore_eos") == Some(&Value::Bool(true))
            && !ENDING_KEYS.into_iter().any(is_given);
        // `--extra-body` may have changed it.
        let limit = LIMIT_KEYS.iter().find_map(|&key| body.get(key)?.as_u64());
        let limit = limit.map(|count| count.clamp(1, MAX_TOKENS.into()) as u32);
        let (exact, max_tokens) = (exact.and(limit), limit.unwrap_or(max_tokens));
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed ^ first);
        let is_abandoned = max_tokens > 1 && random.random_bool(self.abandoned_share);
        Ok(Request {
            body: encode(body),
            asked: Lengths {
                prompt: is_seeded.then(|| tokens.saturating_mul(job.batch)),
                output: exact.filter(|_| self.streams()),
            },
            is_held: is_held && exact.is_some(),
            max_tokens,
            inputs,
            abandon_after: is_abandoned.then(|| random.random_range(1..max_tokens)),
            is_repeat: job.input.is_none() && (1..=first).contains(&(self.prompts.len() as u64)),
        })
    }

    /// One of those that `--verify` asks.
    pub(super) fn fixed_request(&self, model: &str, which: usize, flavour: Flavour) -> Request {
        let mut body = self.body(model, vec![Prompt::plain(FIXED[which])], FIXED_OUTPUT_TOKENS);
        let mut greedy = vec![("temperature", json!(0)), ("seed", json!(1))];
        // What llama.cpp has cached changes its rounding.
        greedy.extend(flavour.is_llama_cpp().then_some(("cache_prompt", json!(false))));
        if self.streams() {
            body.extend(greedy.into_iter().map(|(key, value)| (key.into(), value)));
        }
        Request {
            body: encode(body),
            asked: Lengths::default(),
            is_held: false,
            max_tokens: FIXED_OUTPUT_TOKENS,
            inputs: 1,
            abandon_after: None,
            is_repeat: false,
        }
    }

    fn body(&self, model: &str, mut prompts: Vec<Prompt>, max_tokens: u32) -> Map<String, Value> {
        let mut body = std::mem::take(&mut prompts[0].settings);
        body.insert("model".into(), model.into());
        let (key, text) = match self.kind {
            RequestKind::Chat => ("messages", prompts.remove(0).messages.into()),
            RequestKind::Completions => ("prompt", prompts[0].text().into()),
            RequestKind::Embeddings => ("input", prompts.iter().map(Prompt::text).collect()),
        };
        body.insert(key.into(), text);
        if self.streams() {
            // Ollama does not know the newer name, max_completion_tokens.
            body.insert("max_tokens".into(), max_tokens.into());
            body.insert("stream".into(), true.into());
            body.insert("stream_options".into(), json!({"include_usage": true}));
        }
        body.extend(self.extra_body.clone());
        body
    }
}

fn encode(mut body: Map<String, Value>) -> Bytes {
    body.retain(|_, value| !value.is_null());
    Value::from(body).to_string().into()
}

fn own_prompt(json: &[u8]) -> Result<Prompt, HttpError> {
    let prompt = Prompt::from_json(&String::from_utf8_lossy(json));
    (prompt.and_then(|prompt| prompt.ok_or("it is empty".into())))
        .map_err(|problem| HttpError::Unfit(format!("its input is no request: {problem}")))
}
