//! Reads an Infer's response, and reduces it to what is compared when verifying.

use half::{bf16, f16};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use twox_hash::XxHash3_64;

use super::tensors::{Tensor, element_bytes};
use crate::{
    detectors::{EMPTY, float_flaw},
    links::http::client::{Body, HttpError},
    types::Digest,
};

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

fn malformed(flaw: &str) -> HttpError {
    HttpError::Malformed(format!("an Infer's response {flaw}"))
}

impl<'a> Outputs<'a> {
    pub fn read(body: &'a Body) -> Result<Self, HttpError> {
        let (json, mut binary) = (body.bytes)
            .split_at_checked(body.json_len.unwrap_or(body.bytes.len()))
            .ok_or_else(|| malformed("is shorter than its header says"))?;
        let response: Response = serde_json::from_slice(json)
            .map_err(|error| malformed(&format!("is not the protocol's: {error}")))?;
        let mut tensors = Vec::with_capacity(response.outputs.len());
        for head in response.outputs {
            let size = head.parameters.as_ref().and_then(|given| given.binary_data_size);
            let data = match (head.data, size) {
                (Some(data), _) => Some(data.get().as_bytes()),
                (None, Some(size)) => binary.split_off(..size),
                (None, None) => head.shape.contains(&0).then_some(&[][..]),
            };
            let data =
                data.ok_or_else(|| malformed(&format!("lacks the data of {:?}", head.name)))?;
            tensors.push((head, data));
        }
        tensors.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        Ok(Self(tensors))
    }

    /// Also holds each tensor to its own shape, and to the one that the model `declared`.
    pub fn digest(
        &self,
        input: u8,
        has_tolerance: bool,
        declared: &[Tensor],
    ) -> Result<Digest, HttpError> {
        let (mut digest, mut all_elements) =
            (Digest { input, hash: 0, floats: Vec::new(), flaw: None }, 0);
        for (head, data) in &self.0 {
            let (elements, floats) = read_elements(head, data);
            // Some servers write -1 for a dimension that varies.
            let promised = head
                .shape
                .iter()
                .fold(1u64, |count, size| count.saturating_mul(size.unsigned_abs()));
            let declared = declared
                .iter()
                .find(|tensor| tensor.name == head.name && tensor.shape.len() == head.shape.len());
            let is_cut = |tensor: &&Tensor| {
                head.shape.iter().zip(&tensor.shape).any(|(given, size)| (0..*size).contains(given))
            };
            if let Some(Tensor { name, shape, .. }) = declared.filter(is_cut) {
                return Err(malformed(&format!(
                    "gives {name:?} the shape {:?}, and its model declares {shape:?}",
                    head.shape
                )));
            }
            if let Some(elements) = elements.filter(|&elements| elements < promised) {
                return Err(malformed(&format!(
                    "has {elements} elements of {:?}, whose shape is {:?}",
                    head.name, head.shape
                )));
            }
            all_elements += elements.unwrap_or(promised.min(1));
            let is_loose = has_tolerance && !floats.is_empty();
            let shape: Vec<_> = head.shape.iter().flat_map(|size| size.to_le_bytes()).collect();
            for part in [
                head.name.as_bytes(),
                head.datatype.as_bytes(),
                &shape,
                if is_loose { &[] } else { *data },
            ] {
                digest.hash = XxHash3_64::oneshot_with_seed(digest.hash, part);
            }
            digest.flaw = digest.flaw.or(float_flaw(floats.iter().copied(), has_tolerance));
            digest.floats.extend(floats.into_iter().filter(|_| is_loose));
        }
        Ok(Digest { flaw: digest.flaw.or((all_elements == 0).then_some(EMPTY)), ..digest })
    }
}

/// How many elements a tensor has, where its bytes tell, and their values if they are floats.
fn read_elements(head: &Head<'_>, data: &[u8]) -> (Option<u64>, Vec<f32>) {
    fn each<const N: usize>(data: &[u8], read: fn([u8; N]) -> f32) -> Vec<f32> {
        data.as_chunks().0.iter().copied().map(read).collect()
    }
    if head.data.is_some() {
        let mut values = Vec::new();
        flatten(&serde_json::from_slice(data).unwrap_or_default(), &mut values);
        // Servers differ in how they count strings.
        let count = (head.datatype != "BYTES" || values.is_empty()).then_some(values.len() as u64);
        let is_float = matches!(head.datatype.as_str(), "FP16" | "BF16" | "FP32" | "FP64");
        return (count, if is_float { values } else { Vec::new() });
    }
    let floats = match head.datatype.as_str() {
        "FP16" => each(data, |bytes| f16::from_le_bytes(bytes).to_f32()),
        "BF16" => each(data, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        "FP32" => each(data, f32::from_le_bytes),
        "FP64" => each(data, |bytes| narrowed(f64::from_le_bytes(bytes))),
        _ => Vec::new(),
    };
    (element_bytes(&head.datatype).map(|bytes| (data.len() / bytes) as u64), floats)
}

/// What is finite stays so.
fn narrowed(number: f64) -> f32 {
    if number.is_finite() { (number as f32).clamp(f32::MIN, f32::MAX) } else { number as f32 }
}

/// JSON has no NaN, and servers write null for it.
fn flatten(value: &Value, floats: &mut Vec<f32>) {
    match value {
        Value::Array(values) => values.iter().for_each(|value| flatten(value, floats)),
        _ => floats.push(value.as_f64().map_or(f32::NAN, narrowed)),
    }
}
