//! Reads the user's own prompts: plain lines, OpenAI's JSONL, or ShareGPT.

use std::{collections::BTreeSet, fmt};

use serde_json::{Deserializer, Map, Value, json, value::RawValue};

use crate::types::{ConfigError, MAX_TOKENS};

const TITLE_LINES: usize = 3;
/// These are ours to set.
const REPLACED: [&str; 4] = ["model", "stream", "stream_options", "best_of"];
const TURNS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The most that an answer may have.
const LIMITS: [&str; 3] = ["max_completion_tokens", "max_tokens", "max_new_tokens"];
/// What an answer is to have, as other load testers' files spell it.
const LENGTHS: [&str; 5] =
    ["output_tokens", "output_length", "output_len", "output_tokens_count", "completion_tokens"];
const MAX_CHOICES: u32 = 128;
const MAX_UNUSED_KEYS: usize = 10;
/// What a request may carry beside its text. Data sets have other keys, which servers may refuse.
const KEPT: [&str; 15] = [
    "chat_template_kwargs",
    "dimensions",
    "frequency_penalty",
    "logit_bias",
    "n",
    "parallel_tool_calls",
    "presence_penalty",
    "reasoning_effort",
    "response_format",
    "seed",
    "stop",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
];

/// A conversation that waits for the assistant.
#[derive(Clone, PartialEq)]
pub(super) struct Prompt {
    pub messages: Vec<Value>,
    /// For one of ShareGPT's conversations, what the user says after the first answer.
    pub later_turns: Option<Vec<Value>>,
    pub max_tokens: Option<u32>,
    /// The answer is to have all of those.
    pub is_exact: bool,
    pub settings: Map<String, Value>,
}

#[derive(Debug, Default)]
pub(super) struct PromptFile {
    pub prompts: Vec<Prompt>,
    /// The keys that look like lengths, and that nothing reads.
    pub unused_lengths: BTreeSet<String>,
}

/// There may be a great many, and they may be private.
impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Prompt {
    pub fn plain(text: &str) -> Self {
        let messages = vec![message("user", text)];
        Self {
            messages,
            later_turns: None,
            max_tokens: None,
            is_exact: false,
            settings: Map::new(),
        }
    }

    /// For the routes that take no messages.
    pub fn text(&self) -> String {
        let parts = self.messages.iter().flat_map(|message| match &message["content"] {
            Value::Array(parts) => parts.iter().map(|part| &part["text"]).collect(),
            whole => vec![whole],
        });
        parts.filter_map(Value::as_str).collect::<Vec<_>>().join("\n")
    }

    /// `None` if it holds nothing that a user said, as some of ShareGPT's do.
    pub fn from_json(json: &str) -> Result<Option<Self>, String> {
        Self::read(json, &mut BTreeSet::new())
    }

    fn read(json: &str, unused_lengths: &mut BTreeSet<String>) -> Result<Option<Self>, String> {
        let record: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        // A batch file wraps each request.
        let wrapped = record.get("body").filter(|body| body.is_object());
        let request = wrapped.unwrap_or(&record);
        let mut texts =
            ["prompt", "input", "text"].iter().map(|key| &request[key]).chain([request]);
        let mut prompt = match TURNS.iter().find_map(|key| request[key].as_array()) {
            Some(turns) => Self::of_turns(turns)?,
            None => Self::plain(texts.find_map(Value::as_str).ok_or(
                "it has no list of \"messages\" or \"conversations\", and no \"prompt\", \"input\" or \"text\" that is a string",
            )?),
        };
        let is_given = |key: &&str| !request[key].is_null();
        let length_key = LENGTHS.into_iter().chain(LIMITS).find(is_given);
        if let Some(key) = length_key {
            prompt.max_tokens = Some(whole_number(key, &request[key], MAX_TOKENS)?);
            prompt.is_exact = LENGTHS.contains(&key);
        }
        let is_whole_request = wrapped.is_some();
        for (key, value) in request.as_object().into_iter().flatten() {
            let mut ours =
                [&REPLACED[..], &TURNS, &LIMITS, &LENGTHS, &["prompt", "input"]].into_iter();
            let is_ours = ours.any(|keys| keys.contains(&&**key));
            let is_length =
                || ["token", "len"].iter().any(|word| key.to_lowercase().contains(word));
            if KEPT.contains(&&**key) || (is_whole_request && !is_ours) {
                prompt.settings.insert(key.clone(), value.clone());
            } else if value.is_number() && is_length() && length_key != Some(key) {
                unused_lengths
                    .extend((unused_lengths.len() < MAX_UNUSED_KEYS).then(|| key.clone()));
            }
        }
        choices(&prompt.settings)?;
        let is_blank =
            |message: &Value| message["content"].as_str().is_some_and(|it| it.trim().is_empty());
        Ok((!prompt.messages.iter().all(is_blank)).then_some(prompt))
    }

    /// Without the assistant's last answer. Of ShareGPT's, the user's later turns are kept apart.
    fn of_turns(turns: &[Value]) -> Result<Self, String> {
        let (mut messages, mut later_turns) = (Vec::new(), None::<Vec<_>>);
        for turn in turns {
            match (turn["role"].as_str(), turn["from"].as_str(), turn["value"].as_str()) {
                (Some(_), ..) => messages.push(turn.clone()),
                (_, Some("system"), Some(text)) if later_turns.is_none() => {
                    messages.push(message("system", text))
                }
                (_, Some("human" | "user"), Some(text)) => match &mut later_turns {
                    Some(later) => {
                        later.extend((!text.trim().is_empty()).then(|| message("user", text)))
                    }
                    None => {
                        messages.push(message("user", text));
                        later_turns = Some(Vec::new());
                    }
                },
                (_, Some(_), Some(_)) => {}
                _ => return Err("a turn has no \"role\", nor a \"from\" with a \"value\"".into()),
            }
        }
        let is_answer =
            |message: &mut Value| message["role"] == "assistant" || message["role"] == "system";
        while messages.pop_if(is_answer).is_some() {}
        Ok(Self { messages, later_turns, ..Self::plain("") })
    }
}

pub(super) fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// How many answers a request with these keys asks for.
pub(super) fn choices(keys: &Map<String, Value>) -> Result<u32, String> {
    keys.get("n").filter(|n| !n.is_null()).map_or(Ok(1), |n| whole_number("n", n, MAX_CHOICES))
}

fn whole_number(key: &str, value: &Value, most: u32) -> Result<u32, String> {
    let is_fit = |count: &f64| count.fract() == 0.0 && (1.0..=most.into()).contains(count);
    let count = value.as_f64().filter(is_fit).map(|count| count as u32);
    count.ok_or_else(|| format!("its {key} is no whole number from 1 to {most}"))
}

pub(super) fn parse(text: &str) -> Result<PromptFile, ConfigError> {
    // Files that were joined end to end repeat their byte-order mark.
    let without_marks = text.contains('\u{feff}').then(|| text.replace('\u{feff}', ""));
    let text = without_marks.as_deref().unwrap_or(text);
    let inside = text.trim_start().strip_prefix(['{', '[']).unwrap_or_default();
    // JSON under a title is refused, and not sent as if its lines were prompts.
    let has_record = text.lines().take(TITLE_LINES + 1).any(|line| line.starts_with("{\""));
    let file = if has_record || inside.trim_start().starts_with(['"', '{', ']']) {
        from_json(text).map_err(|problem| ConfigError::new("prompts", problem))?
    } else {
        let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
        PromptFile { prompts: lines.map(Prompt::plain).collect(), ..Default::default() }
    };
    if file.prompts.is_empty() {
        Err(ConfigError::new("prompts", "it holds no prompt"))
    } else {
        Ok(file)
    }
}

/// Records one after another, or in lists. They are parsed singly, since ShareGPT's file is large.
fn from_json(text: &str) -> Result<PromptFile, String> {
    let mut file = PromptFile::default();
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| format!("it holds JSON, but: {error}"))?;
        for record in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            let located = |problem| {
                let start = record.get().as_ptr().addr() - text.as_ptr().addr();
                format!("line {}: {problem}", 1 + text[..start].matches('\n').count())
            };
            file.prompts
                .extend(Prompt::read(record.get(), &mut file.unused_lengths).map_err(located)?);
        }
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_two_prompts() {
        for text in [
            "\u{feff}[one] é\r\n\r\n  two \r\n",
            "[one] é\rtwo",
            "{\"prompt\": \"[one] \\u00e9\", \"id\": 1}\n\u{feff}{\"text\": \"two\"}",
            r#"["[one] é", "", "two"]"#,
            r#"{"custom_id": "a", "body": {"model": "m", "messages": [{"role": "user", "content": "[one] é"}]}}
               {"messages": [{"role": "user", "content": "two"}, {"role": "assistant", "content": "x"}]}"#,
            r#"[{"conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "[one] é"},
                                   {"from": "gpt", "value": "x"}, {"from": "human", "value": "x"}]},
                {"conversations": []}, {"conversations": [{"from": "human", "value": "two"}]}]"#,
        ] {
            let first_turns = parse(text).unwrap().prompts.into_iter();
            let first_turns =
                Vec::from_iter(first_turns.map(|it| Prompt { later_turns: None, ..it }));
            assert_eq!(first_turns, ["[one] é", "two"].map(Prompt::plain), "{text}");
        }
    }

    #[test]
    fn a_request_keeps_its_length_and_its_tools() {
        let line =
            r#"{"prompt": "a", "max_completion_tokens": 7, "tools": [], "n": 3, "label": 1}"#;
        let Prompt { max_tokens, settings, .. } = parse(line).unwrap().prompts.remove(0);
        assert_eq!((max_tokens, settings.into()), (Some(7), json!({"tools": [], "n": 3})));
    }

    #[test]
    fn a_bad_file_is_told_where() {
        for (text, cause) in [
            (" \n", "no prompt"),
            ("[]", "no prompt"),
            ("# mine\n{\"prompt\": \"a\"}", "line 1"),
            ("{\"prompt\": \"a\"}\n{\"prompt\": ", "line 2"),
            ("{\"prompt\": \"a\"}\n\n{\"question\": \"b\"}", "line 3: it has no list"),
            ("[{\"prompt\": \"a\"},\n{\"messages\": [3]}]", "line 2: a turn has no"),
            ("{\"prompt\": \"a\", \"max_tokens\": 0}", "max_tokens"),
            ("{\"prompt\": \"a\", \"n\": 129}", "its n is no whole number from 1 to 128"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
