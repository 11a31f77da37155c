//! A conversation between two of its turns, and those that wait on a server.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use super::prompts::{Prompt, message};

/// For as many turns as each of the user's conversations has.
pub(super) const ALL_TURNS: u16 = u16::MAX;

pub(super) struct Conversation {
    /// The last that was asked, from 1.
    pub turn: u16,
    /// All that has been said.
    pub so_far: Prompt,
    /// What the user has yet to say, if a file tells. Otherwise each turn takes the next prompt.
    script: Option<VecDeque<Value>>,
}

impl Prompt {
    /// Its first turn, and the user's later ones if it is a conversation. Answers that it holds are
    /// left out, since the server's own take their place.
    fn split(mut self) -> (Self, Option<Vec<Value>>) {
        let later_turns = self.later_turns.take().or_else(|| {
            let later = self.messages.split_off(self.later_turns_from()?);
            Some(later.into_iter().filter(|it| it["role"] == "user").collect())
        });
        (self, later_turns)
    }

    /// A tool's result makes sense only after the call that the file gives, so those stay whole.
    fn later_turns_from(&self) -> Option<usize> {
        let first = self.messages.iter().position(|it| it["role"] == "user")?;
        let later = &self.messages[first + 1..];
        let is_plain = later.iter().all(|it| it["role"] == "user" || it["role"] == "assistant");
        (is_plain && !later.is_empty()).then_some(first + 1)
    }

    pub fn has_later_turns(&self) -> bool {
        self.later_turns.as_ref().map_or(self.later_turns_from().is_some(), |it| !it.is_empty())
    }
}

impl Conversation {
    pub fn begin(prompt: Prompt) -> Self {
        let (so_far, script) = prompt.split();
        Self { turn: 1, so_far, script: script.map(Into::into) }
    }

    /// Adds the user's next turn. `next` is asked for it only if there is no script.
    pub fn go_on<E>(mut self, next: impl FnOnce() -> Result<Prompt, E>) -> Result<Self, E> {
        self.turn += 1;
        if let Some(script) = &mut self.script {
            self.so_far.messages.extend(script.pop_front());
        } else {
            let mut next = next()?;
            self.so_far.messages.extend(next.messages.pop());
            self.so_far = Prompt { messages: self.so_far.messages, ..next };
        }
        Ok(self)
    }

    pub fn has_more(&self, turns: u16) -> bool {
        self.turn < turns && self.script.as_ref().map_or(turns != ALL_TURNS, |it| !it.is_empty())
    }
}

/// By model. A conversation begins only while none waits, so there are never more than there have
/// been open streams.
#[derive(Default)]
pub(super) struct Waiting(HashMap<i32, VecDeque<Conversation>>);

impl Waiting {
    pub fn take(&mut self, model: i32) -> Option<Conversation> {
        self.0.get_mut(&model)?.pop_front()
    }

    pub fn add(&mut self, model: i32, mut conversation: Conversation, reply: &str) {
        conversation.so_far.messages.push(message("assistant", reply));
        self.0.entry(model).or_default().push_back(conversation);
    }
}
