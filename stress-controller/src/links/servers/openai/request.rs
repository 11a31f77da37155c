//! Writes each request.

use std::{
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde_json::{Map, Value, json};

use super::{
    catalog::Flavour,
    conversation::Conversation,
    options::{Llm, RequestKind, USUAL_OUTPUT_TOKENS, USUAL_PROMPT_TOKENS},
    prompts::{self, Prompt},
    words,
};
use crate::{
    links::servers::http::client::HttpError,
    types::{FIXED_PROMPTS, Job, Lengths, MAX_TOKENS, TracePrompt},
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
    /// Over all its choices.
    pub max_tokens: u32,
    pub choices: u32,
    pub inputs: usize,
    /// It is dropped after this many chunks.
    pub abandon_after: Option<u32>,
    /// Its prompt is one of the user's that has been sent before.
    pub is_repeat: bool,
    /// With this request as its last turn, in a run of conversations.
    pub conversation: Option<Box<Conversation>>,
}

#[derive(PartialEq)]
enum Origin {
    Seeded,
    Users,
    /// One of the user's that has been sent before.
    Repeated,
}

impl Llm {
    /// The next turn of the `earlier` conversation, if there is one.
    pub(super) fn request(
        &self,
        model: &str,
        job: &Job,
        seed: u64,
        earlier: Option<Conversation>,
    ) -> Result<Request, HttpError> {
        let given = job.ask.as_ref().map(|ask| ask.content).unwrap_or_default();
        let number = self.requests_sent.fetch_add(job.batch.into(), Relaxed);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed ^ number);
        let [drawn_prompt, drawn_output] = [&self.prompt_tokens, &self.output_tokens]
            .map(|range| Some(draw(range.clone()?, &mut random)));
        let tokens = given.lengths.prompt.or(drawn_prompt).unwrap_or(USUAL_PROMPT_TOKENS);
        let is_first = earlier.is_none();
        let (mut is_seeded, mut is_repeat) = (false, false);
        let mut next = || {
            let (prompt, origin) = self.next_prompt(job, given.prompt, seed, tokens, is_first)?;
            is_seeded = origin == Origin::Seeded;
            is_repeat |= origin == Origin::Repeated;
            Ok(prompt)
        };
        let conversation = match earlier {
            Some(earlier) => Some(earlier.go_on(&mut next)?),
            None if self.most_turns() > 1 => Some(Conversation::begin(next()?)),
            None => None,
        };
        let prompts = match &conversation {
            Some(conversation) => vec![conversation.so_far.clone()],
            None => (0..job.batch).map(|_| next()).collect::<Result<_, HttpError>>()?,
        };

        // The user's own prompts get answers of their natural length, unless one is asked for.
        let own = prompts[0].max_tokens;
        let exact = (given.lengths.output.or(drawn_output))
            .or(own.filter(|_| prompts[0].is_exact))
            .or(is_seeded.then_some(USUAL_OUTPUT_TOKENS));
        let max_tokens = exact.or(own).unwrap_or(USUAL_OUTPUT_TOKENS);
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
        let choices = prompts::choices(&body).map_err(HttpError::Unfit)?;
        let (exact, max_tokens) = (exact.and(limit), limit.unwrap_or(max_tokens) * choices);
        let is_abandoned = max_tokens > 1 && random.random_bool(self.abandoned_share);
        Ok(Request {
            body: encode(body),
            asked: Lengths {
                prompt: (is_seeded && is_first).then(|| tokens.saturating_mul(job.batch)),
                output: exact.map(|_| max_tokens).filter(|_| self.streams()),
            },
            is_held: is_held && exact.is_some(),
            max_tokens,
            choices,
            inputs,
            abandon_after: is_abandoned.then(|| random.random_range(1..max_tokens)),
            is_repeat,
            conversation: conversation.map(Box::new),
        })
    }

    /// A seeded one has `tokens`, and the shared prefix if it `is_first` in its conversation.
    fn next_prompt(
        &self,
        job: &Job,
        in_trace: Option<u32>,
        seed: u64,
        tokens: u32,
        is_first: bool,
    ) -> Result<(Prompt, Origin), HttpError> {
        if let Some(input) = &job.input {
            return Ok((own_prompt(&String::from_utf8_lossy(input))?, Origin::Users));
        }
        let taken = self.prompts_taken.fetch_add(1, Relaxed);
        let offset =
            if seed == 0 { *FRESH } else { twox_hash::XxHash3_64::oneshot(&seed.to_le_bytes()) };
        let number = taken.wrapping_add(offset) as u32;
        let seeded = |text: String| (Prompt::plain(&text), Origin::Seeded);
        let users = |prompt, lap| (prompt, if lap > 0 { Origin::Repeated } else { Origin::Users });
        Ok(match in_trace.and_then(|number| in_laps(&self.trace_prompts, number.into())) {
            Some((TracePrompt::Text(text), lap)) => users(Prompt::plain(text), lap),
            Some((TracePrompt::Messages(list), lap)) => {
                users(own_prompt(&format!(r#"{{"messages": {list}}}"#))?, lap)
            }
            Some((&TracePrompt::Blocks { ref ids, tokens: each }, lap)) => {
                seeded(words::blocks(offset.wrapping_add(lap), number, tokens, ids, each))
            }
            None if let Some((prompt, lap)) = in_laps(&self.file.prompts, taken) => {
                users(prompt.clone(), lap)
            }
            None => seeded(words::prompt(
                seed,
                number,
                tokens,
                if is_first { self.prefix_tokens } else { 0 },
            )),
        })
    }

    /// One of those that `--verify` asks.
    pub(super) fn fixed_request(&self, model: &str, which: usize, flavour: Flavour) -> Request {
        let mut body = self.body(model, vec![Prompt::plain(FIXED[which])], FIXED_OUTPUT_TOKENS);
        let mut greedy = vec![("temperature", json!(0)), ("seed", json!(1))];
        // What llama.cpp has cached changes its rounding.
        greedy.extend(flavour.is_llama_cpp().then_some(("cache_prompt", json!(false))));
        body.remove("n");
        if self.streams() {
            body.extend(greedy.into_iter().map(|(key, value)| (key.into(), value)));
        }
        Request {
            body: encode(body),
            asked: Lengths::default(),
            is_held: false,
            max_tokens: FIXED_OUTPUT_TOKENS,
            choices: 1,
            inputs: 1,
            abandon_after: None,
            is_repeat: false,
            conversation: None,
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

/// A single length draws nothing, so that it leaves a seed's other choices as they are.
fn draw(range: RangeInclusive<u32>, random: &mut Xoshiro256PlusPlus) -> u32 {
    if range.start() == range.end() { *range.start() } else { random.random_range(range) }
}

/// The one with that number if they come round again and again, and how often they have.
fn in_laps<T>(all: &[T], number: u64) -> Option<(&T, u64)> {
    let count = all.len() as u64;
    Some((&all[number.checked_rem(count)? as usize], number / count))
}

fn own_prompt(json: &str) -> Result<Prompt, HttpError> {
    let prompt = Prompt::from_json(json);
    (prompt.and_then(|prompt| prompt.ok_or("it is empty".into())))
        .map_err(|problem| HttpError::Unfit(format!("its input is no request: {problem}")))
}
