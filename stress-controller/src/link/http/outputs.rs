//! Reads an Infer's response, and reduces it to what is compared when verifying.

use half::{bf16, f16};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use twox_hash::XxHash3_64;

use super::client::Body;

#[derive(Deserialize)]
struct Response<'a> {
    #[serde(borrow)]
    outputs: Vec<Head<'a>>,
}

#[derive(Deserialize)]
struct Head<'a> {
    name: String,
    datatype: String,
    #[serde(default)]
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
}

/// Each tensor with its data, by name. The rest of a response, such as its id, differs every time.
pub(super) struct Outputs<'a>(Vec<(Head<'a>, &'a [u8])>);

impl<'a> Outputs<'a> {
    pub fn read(body: &'a Body) -> Result<Self, String> {
        let (json, mut binary) = (body.bytes)
            .split_at_checked(body.json_len.unwrap_or(body.bytes.len()))
            .ok_or("an Infer's response is shorter than its header says")?;
        let response: Response = serde_json::from_slice(json)
            .map_err(|error| format!("an Infer's response is not the protocol's: {error}"))?;
        let mut tensors = Vec::with_capacity(response.outputs.len());
        for head in response.outputs {
            let size = head.parameters.as_ref().and_then(|given| given.binary_data_size);
            let data = match (head.data, size) {
                (Some(data), _) => Some(data.get().as_bytes()),
                (None, Some(size)) => binary.split_off(..size),
                (None, None) => head.shape.contains(&0).then_some(&[][..]),
            };
            let data = data.ok_or_else(|| format!("output {:?} lacks its data", head.name))?;
            tensors.push((head, data));
        }
        tensors.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        Ok(Self(tensors))
    }

    /// A hash of what must match exactly, and the floats that need not if there is a tolerance.
    pub fn digest(&self, has_tolerance: bool) -> (u64, Vec<f32>) {
        let (mut hash, mut floats) = (0, Vec::new());
        for (head, data) in &self.0 {
            let shape: Vec<_> = head.shape.iter().flat_map(|size| size.to_le_bytes()).collect();
            let is_loose = has_tolerance && read_floats(head, data, &mut floats);
            let exact = if is_loose { &[] } else { *data };
            for part in [head.name.as_bytes(), head.datatype.as_bytes(), &shape, exact] {
                hash = XxHash3_64::oneshot_with_seed(hash, part);
            }
        }
        (hash, floats)
    }
}

/// Returns whether the tensor is one of floats.
fn read_floats(head: &Head<'_>, data: &[u8], floats: &mut Vec<f32>) -> bool {
    fn each<const N: usize>(data: &[u8], floats: &mut Vec<f32>, read: fn([u8; N]) -> f32) {
        floats.extend(data.as_chunks().0.iter().copied().map(read));
    }
    match head.datatype.as_str() {
        "FP16" | "BF16" | "FP32" | "FP64" if head.data.is_some() => {
            flatten(&serde_json::from_slice(data).unwrap_or_default(), floats)
        }
        "FP16" => each(data, floats, |bytes| f16::from_le_bytes(bytes).to_f32()),
        "BF16" => each(data, floats, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        "FP32" => each(data, floats, f32::from_le_bytes),
        "FP64" => each(data, floats, |bytes| f64::from_le_bytes(bytes) as f32),
        _ => return false,
    }
    true
}

/// JSON has no NaN, and servers write null for it.
fn flatten(value: &Value, floats: &mut Vec<f32>) {
    match value {
        Value::Array(values) => values.iter().for_each(|value| flatten(value, floats)),
        _ => floats.push(value.as_f64().map_or(f32::NAN, |number| number as f32)),
    }
}
