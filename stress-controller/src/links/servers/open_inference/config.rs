//! What Triton's configuration of a model says about how to drive it. Other servers have none.

use serde_json::Value;

/// A key that marks a configuration of which some could not be read.
pub(super) const PARTIAL: &str = "stressctl_partial";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SequenceId {
    Number,
    Text,
}

/// What a model has from its own configuration or, if it is an ensemble, from any step's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Quirks {
    /// It gives any number of responses to a request, which takes a stream.
    pub is_decoupled: bool,
    pub is_cached: bool,
    pub sequences: Option<SequenceId>,
}

impl Quirks {
    pub fn of<'a>(configs: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut quirks = Self::default();
        for config in configs {
            quirks.is_decoupled |= config["model_transaction_policy"]["decoupled"] == true;
            quirks.is_cached |= config["response_cache"]["enable"] == true;
            quirks.sequences = quirks.sequences.or(sequence_id(&config["sequence_batching"]));
        }
        quirks
    }

    /// Whether each request must differ from the last.
    pub fn vary(self) -> bool {
        self.is_cached || self.sequences.is_some()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn sequence_id(batching: &Value) -> Option<SequenceId> {
    const TYPE_STRING: u64 = 13;
    // Only the control that carries the id has a datatype.
    let is_text = |control: &Value| {
        control["data_type"] == "TYPE_STRING" || control["data_type"] == TYPE_STRING
    };
    let mut controls = items(&batching["control_input"]).flat_map(|input| items(&input["control"]));
    let kind = if controls.any(is_text) { SequenceId::Text } else { SequenceId::Number };
    batching.is_object().then_some(kind)
}

/// The models that an ensemble is made of.
pub(super) fn steps(config: &Value) -> impl Iterator<Item = &str> {
    items(&config["ensemble_scheduling"]["step"]).filter_map(|step| step["model_name"].as_str())
}

pub(super) fn is_optional(config: &Value, input: &str) -> bool {
    items(&config["input"]).any(|known| known["name"] == input && known["optional"] == true)
}
