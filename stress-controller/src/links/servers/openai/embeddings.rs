//! Reads an answer of embeddings.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::chunks::{Flaw, Usage};

#[derive(Deserialize)]
struct Response<'a> {
    #[serde(borrow, default)]
    data: Vec<Item<'a>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Item<'a> {
    #[serde(borrow)]
    embedding: &'a RawValue,
}

/// Its usage, and its first vector as JSON spells it.
pub(super) fn read(json: &[u8], inputs: usize) -> Result<(Usage, &str), Flaw> {
    let Response { data, usage, error } = serde_json::from_slice(json)
        .map_err(|error| Flaw::malformed(format!("the answer is not the API's: {error}")))?;
    if error.is_some() {
        return Err(Flaw::Failed("the answer is an error", json.into()));
    }
    if data.len() != inputs {
        return Err(Flaw::malformed(format!("{} embeddings came for {inputs} inputs", data.len())));
    }
    // Servers write NaN as null. Base64 comes only if the user asks for it.
    let is_sound = |vector: &str| {
        vector.starts_with('"') || (vector.contains(char::is_numeric) && !vector.contains("null"))
    };
    if !data.iter().all(|item| is_sound(item.embedding.get())) {
        return Err(Flaw::malformed("an embedding is empty, or holds what is no number"));
    }
    Ok((usage.unwrap_or_default(), data[0].embedding.get()))
}
