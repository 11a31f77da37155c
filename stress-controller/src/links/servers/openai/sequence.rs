//! The tokens of one of an answer's choices.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::chunks::Flaw;
use crate::types::{Stream, Time};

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

/// One chunk's part of it.
#[derive(Deserialize)]
pub(super) struct Choice<'a> {
    pub index: Option<usize>,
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

#[derive(Default)]
pub(super) struct Sequence {
    /// The chunks that held tokens, from the first that had text.
    pub count: u32,
    /// The places among those of the chunks whose text was empty. A special token or a part of a
    /// character looks so, and so does a gateway's keep-alive.
    pub blanks: Vec<u32>,
    /// Such chunks before the first text.
    leading_blanks: u32,
    has_reasoned: bool,
    /// As JSON spells it, if it is wanted.
    pub text: Option<String>,
    /// Where in that the reasoning ends.
    reply_from: usize,
    /// The tokens in the last usage that followed one of its chunks.
    pub counted: Option<u32>,
    pub finish_reason: Option<&'static str>,
    /// When that came, and when the chunks did.
    pub finished: Option<Time>,
    pub stream: Option<Stream>,
}

impl Sequence {
    pub fn read(
        &mut self,
        Choice { delta, text, finish_reason, .. }: Choice<'_>,
    ) -> Result<(), Flaw> {
        let delta = delta.unwrap_or_default();
        let mut has_token = delta.tool_calls.is_some_and(|calls| !calls.is_empty())
            || delta.function_call.is_some();
        let parts = [delta.reasoning, delta.reasoning_content, delta.content, delta.refusal, text];
        for (place, part) in parts.iter().enumerate() {
            let Some(part) = part.map(RawValue::get).filter(|part| part.len() > 2) else {
                continue;
            };
            has_token = true;
            self.text.iter_mut().for_each(|text| text.push_str(&part[1..part.len() - 1]));
            if place < 2 {
                (self.has_reasoned, self.reply_from) =
                    (true, self.text.as_ref().map_or(0, String::len));
            }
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

    /// The chunks that had text or a tool call.
    pub fn filled(&self) -> u32 {
        self.count - self.blanks.len() as u32
    }

    /// The tokens that may have been made before the first text: those of the `reasoning` that was
    /// counted if it was not shown, or the blank chunks after the one that gives the role.
    pub fn hidden_at_the_start(&self, reasoning: u32) -> u32 {
        let unshown = if self.has_reasoned { 0 } else { reasoning };
        unshown.max(self.leading_blanks.saturating_sub(1))
    }

    /// What a chat program would send back as the assistant's turn. One that was all reasoning is
    /// sent whole, since servers refuse an empty turn.
    pub fn reply(&self) -> String {
        let all = self.text.as_deref().unwrap_or_default();
        let spelled = Some(&all[self.reply_from..]).filter(|it| !it.is_empty()).unwrap_or(all);
        serde_json::from_str(&format!("\"{spelled}\"")).unwrap_or_else(|_| spelled.into())
    }
}
