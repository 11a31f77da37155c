//! Reads the user's own requests.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::Value;

use crate::types::ConfigError;

const FORMAT: u64 = 1;

/// Request bodies, as JSON.
#[derive(Debug, Default)]
pub(crate) struct Samples {
    /// For the models that are not named.
    shared: Vec<Bytes>,
    pub by_model: BTreeMap<String, Vec<Bytes>>,
}

impl Samples {
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        let mut samples = Self::default();
        for value in serde_json::Deserializer::from_str(json).into_iter::<Value>() {
            let value = value.map_err(|error| bad(format!("it is not JSON: {error}")))?;
            if let Some(format) = value.get("format").filter(|&format| *format != FORMAT) {
                return Err(bad(format!(
                    "its format is {format}, and this version reads {FORMAT}"
                )));
            }
            match value.get("models").and_then(Value::as_object) {
                None => add(&mut samples.shared, &value)?,
                Some(models) => {
                    for (name, requests) in models {
                        add(samples.by_model.entry(name.clone()).or_default(), requests)
                            .map_err(|problem| bad(format!("model {name:?}: {problem}")))?;
                    }
                }
            }
        }
        if samples.shared.is_empty() && samples.by_model.is_empty() {
            return Err(bad("it holds no request"));
        }
        Ok(samples)
    }

    /// None means that the model gets seeded inputs.
    pub fn of(&self, model: &str) -> &[Bytes] {
        self.by_model.get(model).unwrap_or(&self.shared)
    }
}

fn bad(problem: impl Into<String>) -> ConfigError {
    ConfigError::new("input", problem)
}

/// `requests` is one request or a list of them.
fn add(bodies: &mut Vec<Bytes>, requests: &Value) -> Result<(), ConfigError> {
    let requests = requests.as_array().map_or(std::slice::from_ref(requests), Vec::as_slice);
    if requests.is_empty() {
        return Err(bad("the list of requests is empty"));
    }
    for request in requests {
        let number = bodies.len() + 1;
        let inputs = request["inputs"].as_array().ok_or_else(|| {
            bad(format!(
                "request {number} has no list of \"inputs\", and there is no map of \"models\""
            ))
        })?;
        for key in ["name", "shape", "datatype", "data"] {
            if inputs.iter().any(|input| input[key].is_null()) {
                return Err(bad(format!("an input of request {number} has no {key:?}")));
            }
        }
        bodies.push(request.to_string().into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: &str = r#"{"inputs":[{"name":"x","shape":[1],"datatype":"INT8","data":[1]}]}"#;

    #[test]
    fn requests_may_stand_alone_in_a_list_on_lines_or_under_a_model() {
        for (text, of_a, of_b) in [
            ("R", 1, 1),
            ("[R, R]", 2, 2),
            ("R\r\nR\r\nR\r\n", 3, 3),
            (r#"{"format": 1, "models": {"a": [R, R]}}"#, 2, 0),
        ] {
            let samples = Samples::parse(&text.replace('R', REQUEST)).unwrap();
            assert_eq!((samples.of("a").len(), samples.of("b").len()), (of_a, of_b), "{text}");
            assert_eq!(samples.of("a")[0], REQUEST);
        }
    }

    #[test]
    fn a_bad_file_is_told_what_it_lacks() {
        for (text, cause) in [
            ("", "no request"),
            ("{\n,", "line 2"),
            (r#"{"format": 2}"#, "format is 2"),
            (r#"{"data": []}"#, "no list of \"inputs\""),
            (r#"{"models": {"a": []}}"#, "model \"a\": the list of requests is empty"),
            (r#"{"inputs": [{"name": "x"}]}"#, "has no \"shape\""),
        ] {
            assert!(Samples::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
