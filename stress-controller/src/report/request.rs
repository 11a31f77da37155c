//! What one Infer's request and answer were like.

use serde::Serialize;

use crate::types::{Completion, nanos};

/// Counts are the server's own, and are `None` where it gave none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RequestRecord {
    /// Its place in its conversation, from 1.
    pub turn: u16,
    /// It was due in the measured period. Where that time is not known, a success ended in it, and
    /// any other was sent in it.
    pub measured: bool,
    /// For an LLM's answer in an open loop: when it was due, on the run's clock.
    pub due_ns: Option<u64>,
    /// From when it was due, or else sent, until its first token.
    pub ttft_ns: Option<u64>,
    /// The mean time of its later tokens.
    pub tpot_ns: Option<u64>,
    /// The prompt's tokens.
    pub input_tokens: Option<u32>,
    /// Those of them that came from the server's cache.
    pub cached_tokens: Option<u32>,
    /// The answer's tokens.
    pub output_tokens: Option<u32>,
    /// The length that the answer was held to.
    pub asked_output_tokens: Option<u32>,
    /// That of its first choice.
    pub finish_reason: Option<&'static str>,
    /// It ended before the length that was asked.
    pub short: Option<bool>,
    /// Its chunks came together, so it has no TPOT.
    pub unmeasured: Option<bool>,
    /// It was dropped part-way on purpose.
    pub abandoned: bool,
    /// What was said of its failure.
    pub error: Option<String>,
}

impl RequestRecord {
    pub(crate) fn new(done: &Completion, turn: u16, measured: bool) -> Self {
        let answer = done.tokens.as_deref();
        Self {
            turn,
            measured,
            due_ns: answer.and_then(|it| Some(it.due?.as_nanos())),
            ttft_ns: done.time_to_first_token().map(nanos),
            tpot_ns: done.time_per_output_token().map(nanos),
            input_tokens: answer.and_then(|it| it.counted.prompt),
            cached_tokens: answer.and_then(|it| it.cached),
            output_tokens: done.output_tokens(),
            asked_output_tokens: answer.and_then(|it| it.asked.output),
            finish_reason: answer.and_then(|it| it.finish_reason),
            short: answer.map(|it| it.is_short),
            unmeasured: answer.and_then(|it| Some(it.stream.as_ref()?.is_unmeasured)),
            abandoned: done.was_abandoned(),
            error: done.error_message().map(Into::into),
        }
    }
}
