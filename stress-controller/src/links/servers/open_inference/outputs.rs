//! Reduces an Infer's response to what is compared when verifying.

use bytes::Bytes;
use half::{bf16, f16};
use serde_json::Value;
use twox_hash::XxHash3_64;

use super::tensors::{Tensor, element_bytes};
use crate::{
    detectors::{EMPTY, float_flaw},
    links::servers::http::client::HttpError,
    types::Digest,
};

pub(super) enum Data<'a> {
    Json(&'a [u8]),
    Raw(Bytes),
}

pub(super) struct Output<'a> {
    pub name: String,
    pub datatype: String,
    pub shape: Vec<i64>,
    pub data: Data<'a>,
}

/// Each tensor, by name. The rest of a response, such as its id, differs every time.
pub(super) struct Outputs<'a>(Vec<Output<'a>>);

pub(super) fn malformed(flaw: &str) -> HttpError {
    HttpError::Malformed(format!("an Infer's response {flaw}"))
}

impl<'a> Outputs<'a> {
    pub fn new(mut tensors: Vec<Output<'a>>) -> Self {
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Self(tensors)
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
        for head in &self.0 {
            let data = match &head.data {
                Data::Json(text) => *text,
                Data::Raw(bytes) => bytes,
            };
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
                if is_loose { &[] } else { data },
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
fn read_elements(head: &Output<'_>, data: &[u8]) -> (Option<u64>, Vec<f32>) {
    fn each<const N: usize>(data: &[u8], read: fn([u8; N]) -> f32) -> Vec<f32> {
        data.as_chunks().0.iter().copied().map(read).collect()
    }
    if matches!(head.data, Data::Json(_)) {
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
