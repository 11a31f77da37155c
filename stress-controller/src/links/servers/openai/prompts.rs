//! Reads the user's own prompts: plain lines, OpenAI's JSONL, or ShareGPT.

use std::fmt;

use serde_json::{Deserializer, Map, Value, json, value::RawValue};

use crate::types::{ConfigError, MAX_TOKENS};

const TITLE_LINES: usize = 3;
/// These are ours to set.
const REPLACED: [&str; 5] = ["model", "stream", "stream_options", "n", "best_of"];
/// What a request may carry beside its text. Data sets have other keys, which servers may refuse.
const KEPT: [&str; 14] = [
    "chat_template_kwargs",
    "dimensions",
    "frequency_penalty",
    "logit_bias",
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
    pub max_tokens: Option<u32>,
    pub settings: Map<String, Value>,
}

/// There may be a great many, and they may be private.
impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Prompt {
    pub fn plain(text: &str) -> Self {
        let messages = vec![json!({"role": "user", "content": text})];
        Self { messages, max_tokens: None, settings: Map::new() }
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
        let record: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        // A batch file wraps each request.
        let wrapped = record.get("body").filter(|body| body.is_object());
        let request = wrapped.unwrap_or(&record);
        let mut texts =
            ["prompt", "input", "text"].iter().map(|key| &request[key]).chain([request]);
        let turns = ["messages", "conversations", "conversation"];
        let mut prompt = match turns.iter().find_map(|key| request[key].as_array()) {
            Some(turns) => Self { messages: messages(turns)?, ..Self::plain("") },
            None => Self::plain(texts.find_map(Value::as_str).ok_or(
                "it has no list of \"messages\" or \"conversations\", and no \"prompt\", \"input\" or \"text\" that is a string",
            )?),
        };
        let limits = ["max_completion_tokens", "max_tokens"].map(|key| &request[key]);
        if let Some(limit) = limits.into_iter().find(|limit| !limit.is_null()) {
            let is_fit =
                |count: &f64| count.fract() == 0.0 && (1.0..=MAX_TOKENS.into()).contains(count);
            let count = limit.as_f64().filter(is_fit);
            let problem = || format!("its max_tokens is no whole number from 1 to {MAX_TOKENS}");
            prompt.max_tokens = Some(count.ok_or_else(problem)? as u32);
        }
        let is_whole_request = wrapped.is_some();
        for (key, value) in request.as_object().into_iter().flatten() {
            let is_ours = REPLACED.iter().chain(&turns).any(|known| known == key)
                || ["prompt", "input", "max_tokens", "max_completion_tokens"].contains(&&**key);
            if KEPT.contains(&&**key) || (is_whole_request && !is_ours) {
                prompt.settings.insert(key.clone(), value.clone());
            }
        }
        let is_blank =
            |message: &Value| message["content"].as_str().is_some_and(|it| it.trim().is_empty());
        Ok((!prompt.messages.iter().all(is_blank)).then_some(prompt))
    }
}

/// Without the assistant's last answer. Of ShareGPT's, only as far as the user's first turn, since
/// whole ones outgrow most contexts.
fn messages(turns: &[Value]) -> Result<Vec<Value>, String> {
    let mut messages = Vec::new();
    for turn in turns {
        match (turn["role"].as_str(), turn["from"].as_str(), turn["value"].as_str()) {
            (Some(_), ..) => messages.push(turn.clone()),
            (_, Some("system"), Some(text)) => {
                messages.push(json!({"role": "system", "content": text}))
            }
            (_, Some("human" | "user"), Some(text)) => {
                messages.push(json!({"role": "user", "content": text}));
                break;
            }
            (_, Some(_), Some(_)) => {}
            _ => return Err("a turn has no \"role\", nor a \"from\" with a \"value\"".into()),
        }
    }
    let is_answer =
        |message: &mut Value| message["role"] == "assistant" || message["role"] == "system";
    while messages.pop_if(is_answer).is_some() {}
    Ok(messages)
}

pub(super) fn parse(text: &str) -> Result<Vec<Prompt>, ConfigError> {
    // Files that were joined end to end repeat their byte-order mark.
    let without_marks = text.contains('\u{feff}').then(|| text.replace('\u{feff}', ""));
    let text = without_marks.as_deref().unwrap_or(text);
    let inside = text.trim_start().strip_prefix(['{', '[']).unwrap_or_default();
    // JSON under a title is refused, and not sent as if its lines were prompts.
    let has_record = text.lines().take(TITLE_LINES + 1).any(|line| line.starts_with("{\""));
    let prompts = if has_record || inside.trim_start().starts_with(['"', '{', ']']) {
        from_json(text).map_err(|problem| ConfigError::new("prompts", problem))?
    } else {
        let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
        lines.map(Prompt::plain).collect()
    };
    if prompts.is_empty() {
        Err(ConfigError::new("prompts", "it holds no prompt"))
    } else {
        Ok(prompts)
    }
}

/// Records one after another, or in lists. They are parsed singly, since ShareGPT's file is large.
fn from_json(text: &str) -> Result<Vec<Prompt>, String> {
    let mut prompts = Vec::new();
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| format!("it holds JSON, but: {error}"))?;
        for record in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            let located = |problem| {
                let start = record.get().as_ptr().addr() - text.as_ptr().addr();
                format!("line {}: {problem}", 1 + text[..start].matches('\n').count())
            };
            prompts.extend(Prompt::from_json(record.get()).map_err(located)?);
        }
    }
    Ok(prompts)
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
            assert_eq!(parse(text).unwrap(), ["[one] é", "two"].map(Prompt::plain), "{text}");
        }
    }

    #[test]
    fn a_request_keeps_its_length_and_its_tools() {
        let line =
            r#"{"prompt": "a", "max_completion_tokens": 7, "tools": [], "n": 3, "label": 1}"#;
        let Prompt { max_tokens, settings, .. } = parse(line).unwrap().remove(0);
        assert_eq!((max_tokens, settings.into()), (Some(7), json!({"tools": []})));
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
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
