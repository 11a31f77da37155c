//! Reads a streamed answer's chunks, and says whether it ended properly.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::events::{Event, MAX_EVENT_BYTES};
use crate::types::Lengths;

/// Any other, such as `abort`, `error` or Ollama's `unload`, means that it was cut short.
const PROPER_ENDS: [&str; 9] = [
    "stop",
    "length",
    "tool_calls",
    "function_call",
    "content_filter",
    "repetition",
    "eos",
    "eos_token",
    "stop_sequence",
];

/// Why an answer with status 200 is no success. What it quotes has yet to be made fit to show.
#[derive(Debug, PartialEq)]
pub(super) enum Flaw {
    /// The server failed, or gave the answer up.
    Failed(&'static str, Vec<u8>),
    /// It is not the API's.
    Malformed(Cow<'static, str>, Vec<u8>),
}

impl Flaw {
    pub fn malformed(problem: impl Into<Cow<'static, str>>) -> Self {
        Self::Malformed(problem.into(), Vec::new())
    }
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
    object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    text: Option<&'a RawValue>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Usage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
    reasoning_tokens: Option<u32>,
}

impl Usage {
    /// Ollama puts zeros where it has yet to count.
    pub fn lengths(self) -> Lengths {
        let [prompt, output] =
            [self.prompt_tokens, self.completion_tokens].map(|count| count.filter(|&it| it > 0));
        Lengths { prompt, output }
    }

    pub fn cached(self) -> u32 {
        self.prompt_tokens_details.and_then(|details| details.cached_tokens).unwrap_or(0)
    }
}

/// What an answer has said so far.
#[derive(Default)]
pub(super) struct Chunks {
    /// Those that held tokens, from the first that had text.
    pub count: u32,
    /// The places among those of the chunks whose text was empty. A special token or a part of a
    /// character looks so, and so does a gateway's keep-alive.
    pub blanks: Vec<u32>,
    /// Such chunks before the first text.
    leading_blanks: u32,
    has_reasoned: bool,
    pub usage: Usage,
    /// Its text, as JSON spells it, if that is wanted.
    pub text: Option<String>,
    pub has_said_done: bool,
    pub finish_reason: Option<&'static str>,
}

impl Chunks {
    pub fn read(&mut self, event: Event<'_>) -> Result<(), Flaw> {
        let error = |json: &[u8]| Flaw::Failed("the stream ended in an error", json.into());
        let json = match event {
            Event::Data(b"[DONE]") => {
                self.has_said_done = true;
                return Ok(());
            }
            Event::Data(json) => json,
            Event::Error(json) => return Err(error(json)),
            Event::Stray(line) => {
                return Err(Flaw::Malformed(
                    "the stream has a line that is no event".into(),
                    line.into(),
                ));
            }
            Event::TooLong => {
                let limit = MAX_EVENT_BYTES >> 20;
                return Err(Flaw::malformed(format!("an event is over the limit of {limit} MiB")));
            }
        };
        let chunk: Chunk = serde_json::from_slice(json).map_err(|_| {
            Flaw::Malformed("an event is cut short, or is not the API's".into(), json.into())
        })?;
        if chunk.error.is_some() || chunk.object.is_some_and(|kind| kind.get() == "\"error\"") {
            return Err(error(json));
        }
        if let Some(usage) = chunk.usage.filter(|usage| usage.lengths() != Lengths::default()) {
            self.usage = usage;
        }
        chunk.choices.into_iter().flatten().try_for_each(|choice| self.read_choice(choice))
    }

    fn read_choice(
        &mut self,
        Choice { delta, text, finish_reason }: Choice<'_>,
    ) -> Result<(), Flaw> {
        let delta = delta.unwrap_or_default();
        let mut has_token = delta.tool_calls.is_some_and(|calls| !calls.is_empty())
            || delta.function_call.is_some();
        let parts = [delta.reasoning, delta.reasoning_content, delta.content, delta.refusal, text];
        self.has_reasoned |= parts[..2].iter().flatten().any(|part| part.get().len() > 2);
        for part in parts.into_iter().flatten().map(RawValue::get).filter(|part| part.len() > 2) {
            has_token = true;
            self.text.iter_mut().for_each(|text| text.push_str(&part[1..part.len() - 1]));
        }
        let reason = finish_reason.filter(|reason| !reason.is_empty());
        let is_open = reason.is_none() && self.finish_reason.is_none();
        if has_token {
            self.count += 1;
        } else if is_open && parts.iter().flatten().any(|part| part.get() == "\"\"") {
            match self.count {
                0 => self.leading_blanks += 1,
                place => {
                    self.blanks.push(place);
                    self.count += 1;
                }
            }
        }
        if let Some(reason) = reason {
            let proper = PROPER_ENDS.into_iter().find(|&end| end == reason);
            self.finish_reason =
                Some(proper.ok_or_else(|| Flaw::Failed("its finish_reason was", reason.into()))?);
        }
        Ok(())
    }

    /// Those that had text or a tool call.
    pub fn filled(&self) -> u32 {
        self.count - self.blanks.len() as u32
    }

    /// The tokens that may have been made before the first text: reasoning that was not shown, or
    /// the blank chunks after the one that gives the role.
    pub fn hidden_at_the_start(&self) -> u32 {
        let reasoning = self.usage.completion_tokens_details.and_then(|it| it.reasoning_tokens);
        let unshown = reasoning.filter(|_| !self.has_reasoned).unwrap_or(0);
        unshown.max(self.leading_blanks.saturating_sub(1))
    }

    /// Whether it ended before `asked` tokens.
    pub fn falls_short_of(&self, asked: u32) -> bool {
        let has_hit_limit = self.finish_reason == Some("length");
        match self.usage.lengths().output {
            // A gateway may count the text again, with another tokenizer.
            Some(counted) if has_hit_limit => counted < asked - asked / 10,
            Some(counted) => counted < asked,
            None => !has_hit_limit && self.count < asked,
        }
    }

    /// Once the stream has ended.
    pub fn judge(&self) -> Result<(), Flaw> {
        match (self.finish_reason.is_some(), self.count) {
            (false, _) => Err(Flaw::Failed("the stream ended with no finish_reason", Vec::new())),
            (true, 0) => Err(Flaw::Failed("the answer had no tokens", Vec::new())),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reasoning_and_tool_calls_are_tokens_and_a_role_is_not() {
        for (delta, count) in [
            (r#"{"role": "assistant", "content": null}"#, 0),
            (r#"{"content": "", "reasoning_content": null, "tool_calls": [ ]}"#, 0),
            (r#"{"content": " "}"#, 1),
            (r#"{"content": "", "reasoning": "hm"}"#, 1),
            (r#"{"reasoning": "", "reasoning_content": "hm"}"#, 1),
            (r#"{"reasoning_content": "hm", "content": "so"}"#, 1),
            (r#"{"tool_calls": [{"function": {"name": "f"}}]}"#, 1),
        ] {
            let (mut chunks, json) =
                (Chunks::default(), format!(r#"{{"choices": [{{"delta": {delta}}}]}}"#));
            assert_eq!(
                (chunks.read(Event::Data(json.as_bytes())), chunks.count),
                (Ok(()), count),
                "{delta}"
            );
        }
    }
}
