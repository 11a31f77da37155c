//! Builds requests with seeded inputs from a model's metadata.

use clockwork_proto::MAX_BODY_BYTES;
use half::{bf16, f16};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    links::http::client::{Body, HttpError},
    types::SEEDED_INPUTS,
};

const WORD_BYTES: usize = 8;
/// No element is longer as JSON: "-0.0078125," or a quoted word.
const JSON_ELEMENT_BYTES: usize = 11;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Tensor {
    pub name: String,
    datatype: String,
    pub shape: Vec<i64>,
}

/// All that a model's requests follow from, so that models alike can share them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub inputs: Vec<Tensor>,
    /// Whether a variable first dimension is the batch, if the server says.
    pub batches: Option<bool>,
    pub is_binary: bool,
    pub batch: u32,
    pub dim_size: u32,
    pub seed: u64,
}

#[derive(Clone, Copy)]
enum Element {
    Bool,
    Integer { bytes: usize },
    Half,
    Brain,
    Single,
    Double,
    Word,
}

impl Element {
    fn of(datatype: &str) -> Option<Self> {
        Some(match datatype {
            "BOOL" => Self::Bool,
            "INT8" | "UINT8" => Self::Integer { bytes: 1 },
            "INT16" | "UINT16" => Self::Integer { bytes: 2 },
            "INT32" | "UINT32" => Self::Integer { bytes: 4 },
            "INT64" | "UINT64" => Self::Integer { bytes: 8 },
            "FP16" => Self::Half,
            "BF16" => Self::Brain,
            "FP32" => Self::Single,
            "FP64" => Self::Double,
            "BYTES" => Self::Word,
            _ => return None,
        })
    }

    fn binary_bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Integer { bytes } => bytes,
            Self::Half | Self::Brain => 2,
            Self::Single => 4,
            Self::Double => 8,
            Self::Word => 4 + WORD_BYTES,
        }
    }

    /// Integers are 0 or 1, which any index or mask may be. Floats are exact in every width.
    fn write(self, random: &mut Xoshiro256PlusPlus, is_binary: bool, out: &mut Vec<u8>) {
        let number = random.random::<i8>();
        let (bit, float) = (u64::from(number < 0), f32::from(number) / 128.0);
        match (self, is_binary) {
            (Self::Word, _) => {
                let word = [(); WORD_BYTES].map(|()| random.random_range(b'a'..=b'z'));
                let length = (WORD_BYTES as u32).to_le_bytes();
                let parts: [&[u8]; 3] =
                    if is_binary { [&length, &word, b""] } else { [b"\"", &word, b"\""] };
                out.extend(parts.concat());
            }
            (Self::Bool | Self::Integer { .. }, true) => {
                out.extend(&bit.to_le_bytes()[..self.binary_bytes()])
            }
            (Self::Half, true) => out.extend(f16::from_f32(float).to_le_bytes()),
            (Self::Brain, true) => out.extend(bf16::from_f32(float).to_le_bytes()),
            (Self::Single, true) => out.extend(float.to_le_bytes()),
            (Self::Double, true) => out.extend(f64::from(float).to_le_bytes()),
            (Self::Bool, false) => out.extend((bit == 1).to_string().bytes()),
            (Self::Integer { .. }, false) => out.push(b'0' + bit as u8),
            (_, false) => out.extend(format!("{:?}", f64::from(float)).bytes()),
        }
    }
}

/// The bytes in one element of a binary tensor, unless they vary.
pub(super) fn element_bytes(datatype: &str) -> Option<usize> {
    Element::of(datatype)
        .filter(|element| !matches!(element, Element::Word))
        .map(Element::binary_bytes)
}

impl Recipe {
    pub fn requests(&self) -> Result<Vec<Body>, HttpError> {
        if self.inputs.is_empty() {
            return Err(HttpError::Unfit(
                "its metadata names no input, so it needs sample requests".into(),
            ));
        }
        let mut tensors = Vec::new();
        let mut bytes = 0u64;
        for input in &self.inputs {
            let element = Element::of(&input.datatype).ok_or_else(|| {
                HttpError::Unfit(format!(
                    "its input {:?} has the unknown datatype {:?}",
                    input.name, input.datatype
                ))
            })?;
            let shape = self.shape(input)?;
            let count = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size));
            let each = if self.is_binary { element.binary_bytes() } else { JSON_ELEMENT_BYTES };
            bytes = bytes.saturating_add(count.saturating_mul(each as u64));
            let head = json!({"name": input.name, "shape": shape, "datatype": input.datatype});
            tensors.push((head, element, count));
        }
        if bytes > MAX_BODY_BYTES as u64 {
            return Err(HttpError::Unfit(format!(
                "its inputs take {bytes} bytes, and the limit is 256 MiB"
            )));
        }
        let random = &mut Xoshiro256PlusPlus::seed_from_u64(!self.seed);
        let build = if self.is_binary { binary } else { textual };
        Ok((0..SEEDED_INPUTS).map(|_| build(&tensors, random)).collect())
    }

    fn shape(&self, input: &Tensor) -> Result<Vec<u64>, HttpError> {
        let size = |&size: &i64| u64::try_from(size).unwrap_or(self.dim_size.into());
        let mut shape: Vec<_> = input.shape.iter().map(size).collect();
        let batch = u64::from(self.batch);
        match (input.shape.as_slice(), self.batches) {
            // A plain list may be one item or a batch of scalars, and this suits both.
            ([..0], None) => shape[0] *= batch,
            ([..0, ..], None | Some(true)) => shape[0] = batch,
            _ if batch == 1 => {}
            _ => {
                let name = &input.name;
                return Err(HttpError::Unfit(format!(
                    "its input {name:?} has no dimension for a batch of {batch}"
                )));
            }
        }
        Ok(shape)
    }
}

fn binary(tensors: &[(Value, Element, u64)], random: &mut Xoshiro256PlusPlus) -> Body {
    let (mut heads, mut data) = (Vec::new(), Vec::new());
    for (head, element, count) in tensors {
        let (mut head, start) = (head.clone(), data.len());
        (0..*count).for_each(|_| element.write(random, true, &mut data));
        head["parameters"] = json!({"binary_data_size": data.len() - start});
        heads.push(head);
    }
    let json = json!({"inputs": heads, "parameters": {"binary_data_output": true}}).to_string();
    Body { json_len: Some(json.len()), bytes: [json.as_bytes(), &data].concat().into() }
}

/// Written as text, since a tree of values would take several times the room.
fn textual(tensors: &[(Value, Element, u64)], random: &mut Xoshiro256PlusPlus) -> Body {
    let mut out = br#"{"inputs":["#.to_vec();
    for (index, (head, element, count)) in tensors.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        out.extend(head.to_string().bytes());
        out.pop();
        out.extend(br#","data":["#);
        for index in 0..*count {
            out.extend((index > 0).then_some(b','));
            element.write(random, false, &mut out);
        }
        out.extend(b"]}");
    }
    out.extend(b"]}");
    Body::json(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recipe(datatype: &str, shape: &[i64], is_binary: bool) -> Recipe {
        let input = Tensor { name: "x\"".into(), datatype: datatype.into(), shape: shape.into() };
        Recipe { inputs: vec![input], batches: None, is_binary, batch: 2, dim_size: 5, seed: 1 }
    }

    #[test]
    fn every_datatype_fills_its_shape_in_both_encodings() {
        let widths = "BOOL 1,INT8 1,UINT8 1,INT16 2,UINT16 2,INT32 4,UINT32 4,INT64 8,UINT64 8,\
                      FP16 2,BF16 2,FP32 4,FP64 8,BYTES 12";
        for (datatype, width) in widths.split(',').filter_map(|pair| pair.split_once(' ')) {
            let [text, binary] = [false, true]
                .map(|is_binary| recipe(datatype, &[-1, 3, -1], is_binary).requests().unwrap());
            let input = &serde_json::from_slice::<Value>(&text[0].bytes).unwrap()["inputs"][0];
            assert_eq!(input["shape"], json!([2, 3, 5]));
            assert_eq!(input["data"].as_array().unwrap().len(), 30, "{datatype}");
            let data_bytes = binary[0].bytes.len() - binary[0].json_len.unwrap();
            assert_eq!(data_bytes, 30 * width.parse::<usize>().unwrap(), "{datatype}");
            assert!(text[0].bytes != text[1].bytes && binary[0].bytes != binary[1].bytes);
        }
    }

    #[test]
    fn what_cannot_be_built_is_named() {
        for (datatype, shape, cause) in [
            ("FP8", &[-1][..], "unknown datatype"),
            ("FP32", &[4], "no dimension for a batch of 2"),
            ("FP32", &[-1, i64::MAX, i64::MAX], "the limit is 256 MiB"),
        ] {
            assert!(
                recipe(datatype, shape, true).requests().unwrap_err().to_string().contains(cause)
            );
        }
    }
}
