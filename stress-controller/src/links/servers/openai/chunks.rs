//! Reads a streamed answer's chunks, and says whether it ended properly.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{
    events::{Event, MAX_EVENT_BYTES},
    sequence::{Choice, Sequence},
};
use crate::types::Lengths;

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

    pub fn cached(self) -> Option<u32> {
        self.prompt_tokens_details?.cached_tokens
    }

    pub fn reasoning(self) -> Option<u32> {
        self.completion_tokens_details?.reasoning_tokens
    }
}

/// What an answer has said so far.
pub(super) struct Chunks {
    /// One for each of the `n` choices that were asked for.
    pub sequences: Vec<Sequence>,
    /// The last that came.
    pub usage: Usage,
    /// Which sequence the last chunk was of.
    latest: usize,
    pub has_said_done: bool,
}

impl Chunks {
    /// Only the first choice's text can be wanted.
    pub fn new(choices: u32, wants_text: bool) -> Self {
        let mut sequences = Vec::from_iter((0..choices).map(|_| Sequence::default()));
        sequences[0].text = wants_text.then(String::new);
        Self { sequences, usage: Usage::default(), latest: 0, has_said_done: false }
    }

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
        for choice in chunk.choices.into_iter().flatten() {
            // Some servers number the chunks of a lone choice.
            self.latest = choice.index.filter(|_| self.sequences.len() > 1).unwrap_or(0);
            let unasked = || Flaw::malformed("a choice's index is beyond the n that was asked for");
            self.sequences.get_mut(self.latest).ok_or_else(unasked)?.read(choice)?;
        }
        if let Some(usage) = chunk.usage.filter(|usage| usage.lengths() != Lengths::default()) {
            (self.usage, self.sequences[self.latest].counted) = (usage, usage.lengths().output);
        }
        Ok(())
    }

    pub fn total(&self, of: impl Fn(&Sequence) -> u32) -> u32 {
        self.sequences.iter().map(of).fold(0, u32::saturating_add)
    }

    /// Over all choices. llama.cpp gives a usage for each, and other servers one for all.
    pub fn counted(&self) -> Lengths {
        let last = self.usage.lengths();
        if self.sequences.len() == 1 || last.output >= Some(self.total(Sequence::filled)) {
            return last;
        }
        let output = self.sequences.iter().try_fold(0u32, |all, it| all.checked_add(it.counted?));
        Lengths { output, ..last }
    }

    /// Whether its choices together ended before `asked` tokens.
    pub fn falls_short_of(&self, asked: u32) -> bool {
        let has_hit_limit = self.sequences.iter().all(|it| it.finish_reason == Some("length"));
        match self.counted().output {
            // A gateway may count the text again, with another tokenizer.
            Some(counted) if has_hit_limit => counted < asked - asked / 10,
            Some(counted) => counted < asked,
            None => !has_hit_limit && self.total(|it| it.count) < asked,
        }
    }

    /// Once the stream has ended.
    pub fn judge(&self) -> Result<(), Flaw> {
        let finished = self.total(|it| it.finish_reason.is_some().into()) as usize;
        let problem = match finished {
            0 => "the stream ended with no finish_reason",
            _ if finished < self.sequences.len() => "the stream ended with fewer choices than n",
            _ if self.total(|it| it.count) == 0 => "the answer had no tokens",
            _ => return Ok(()),
        };
        Err(Flaw::Failed(problem, Vec::new()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(choices: u32, events: &[String]) -> Result<Chunks, Flaw> {
        let mut chunks = Chunks::new(choices, true);
        events.iter().try_for_each(|json| chunks.read(Event::Data(json.as_bytes())))?;
        Ok(chunks)
    }

    fn delta(json: &str) -> String {
        format!(r#"{{"choices": [{{"delta": {json}}}]}}"#)
    }

    #[test]
    fn text_reasoning_and_tool_calls_are_tokens_and_a_role_is_not() {
        for (json, count) in [
            (r#"{"role": "assistant", "content": null}"#, 0),
            (r#"{"content": "", "reasoning_content": null, "tool_calls": [ ]}"#, 0),
            (r#"{"content": " "}"#, 1),
            (r#"{"content": "", "reasoning": "hm"}"#, 1),
            (r#"{"reasoning": "", "reasoning_content": "hm"}"#, 1),
            (r#"{"reasoning_content": "hm", "content": "so"}"#, 1),
            (r#"{"tool_calls": [{"function": {"name": "f"}}]}"#, 1),
        ] {
            assert_eq!(read(1, &[delta(json)]).unwrap().total(|it| it.count), count, "{json}");
        }
    }

    #[test]
    fn a_reply_is_its_text_without_its_reasoning() {
        let parts =
            [r#"{"reasoning": "hm"}"#, r#"{"content": "a\n\ud83d"}"#, r#"{"content": "\ude00"}"#];
        assert_eq!(read(1, &parts.map(delta)).unwrap().sequences[0].reply(), "a\n😀");
    }

    #[test]
    fn choices_are_counted_together_whether_the_server_counts_each_or_all() {
        let last = |index| {
            format!(
                r#"{{"choices": [{{"index": {index}, "text": "a", "finish_reason": "length"}}]}}"#
            )
        };
        let usage = |count| format!(r#"{{"usage": {{"completion_tokens": {count}}}}}"#);
        for (events, output) in [
            (vec![last(1), last(0), usage(2)], Some(2)),
            (vec![last(1), usage(1), last(0), usage(1)], Some(2)),
            (vec![last(1), last(0), usage(1)], None),
        ] {
            let chunks = read(2, &events).unwrap();
            assert_eq!((chunks.judge(), chunks.counted().output), (Ok(()), output));
        }
        assert!(read(2, &[last(0)]).unwrap().judge().is_err() && read(2, &[last(2)]).is_err());
    }
}
