//! Builds a model's requests: from the user's samples, or with seeded inputs from its metadata.

use bytes::Bytes;
use clockwork_proto::MAX_BODY_BYTES;
use half::{bf16, f16};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde::Deserialize;

use super::{
    api::Encoding,
    config::Quirks,
    request::{Input, Request},
};
use crate::{
    links::servers::http::client::{Body, HttpError},
    types::SEEDED_INPUTS,
};

/// Of each tensor, for a request that must miss a cache.
const REFRESHED_ELEMENTS: usize = 64;
const WORD_BYTES: usize = 8;
/// No element is longer as JSON: "-0.0078125," or a quoted word.
const JSON_ELEMENT_BYTES: usize = 11;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Tensor {
    pub name: String,
    datatype: String,
    pub shape: Vec<i64>,
}

/// What the server says of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ModelShape {
    pub inputs: Vec<Tensor>,
    /// Whether a variable first dimension is the batch, if the server says.
    pub batches: Option<bool>,
    pub quirks: Quirks,
}

#[derive(Debug)]
pub(super) enum Built {
    Encoded(Body),
    /// It is changed and encoded for each Infer.
    Varying(Box<Request>),
}

/// All that a model's requests follow from, so that models alike can share them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub shape: ModelShape,
    pub samples: Vec<Bytes>,
    pub encoding: Encoding,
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

/// Gives a seeded request other values, so that a cache does not hold its answer.
pub(super) fn refresh(request: &mut Request, seed: u64) {
    let random = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    for (input, tensor) in request.head.inputs.iter().zip(&mut request.tensors) {
        let Some(element) = Element::of(&input.datatype) else { continue };
        let mut fresh = Vec::with_capacity(tensor.len());
        for _ in 0..REFRESHED_ELEMENTS.min(tensor.len() / element.binary_bytes()) {
            match element {
                // With all its bits, one element is enough.
                Element::Single => fresh.extend(random.random_range(-1f32..1.0).to_le_bytes()),
                Element::Double => fresh.extend(random.random_range(-1f64..1.0).to_le_bytes()),
                _ => element.write(random, true, &mut fresh),
            }
        }
        fresh.extend_from_slice(&tensor[fresh.len()..]);
        *tensor = fresh.into();
    }
}

impl Recipe {
    pub fn requests(&self) -> Result<Vec<Built>, HttpError> {
        if self.shape.quirks.is_decoupled {
            return Err(HttpError::Unfit("it is decoupled, and answers only on a stream".into()));
        }
        if self.samples.is_empty() {
            return self.seeded();
        }
        let build = |json: &Bytes| match self.encoding {
            Encoding::Json => Ok(Built::Encoded(Body::json(json.clone()))),
            _ => self.finish(Request::from_json(json)?),
        };
        self.samples.iter().map(build).collect()
    }

    fn finish(&self, request: Request) -> Result<Built, HttpError> {
        let body = self.encoding.encode(&request)?;
        Ok(if self.shape.quirks.vary() {
            Built::Varying(request.into())
        } else {
            Built::Encoded(body)
        })
    }

    fn seeded(&self) -> Result<Vec<Built>, HttpError> {
        if self.shape.inputs.is_empty() {
            return Err(HttpError::Unfit(
                "its metadata names no input, so it needs sample requests: use --input".into(),
            ));
        }
        let (mut tensors, mut bytes) = (Vec::new(), 0u64);
        let is_binary = self.encoding != Encoding::Json;
        for input in &self.shape.inputs {
            let element = Element::of(&input.datatype).ok_or_else(|| {
                HttpError::Unfit(format!(
                    "its input {:?} has the unknown datatype {:?}",
                    input.name, input.datatype
                ))
            })?;
            let shape = self.shape(input)?;
            let count = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size));
            let each = if is_binary { element.binary_bytes() } else { JSON_ELEMENT_BYTES };
            bytes = bytes.saturating_add(count.saturating_mul(each as u64));
            let head = Input {
                name: input.name.clone(),
                shape: shape.into_iter().map(u64::cast_signed).collect(),
                datatype: input.datatype.clone(),
                ..Default::default()
            };
            tensors.push((head, element, count));
        }
        if bytes > MAX_BODY_BYTES as u64 {
            return Err(HttpError::Unfit(format!(
                "its inputs take {bytes} bytes, and the limit is 256 MiB"
            )));
        }
        let random = &mut Xoshiro256PlusPlus::seed_from_u64(!self.seed);
        let build = |_| match is_binary {
            true => self.finish(binary(&tensors, random)),
            false => Ok(Built::Encoded(textual(&tensors, random))),
        };
        (0..SEEDED_INPUTS).map(build).collect()
    }

    fn shape(&self, input: &Tensor) -> Result<Vec<u64>, HttpError> {
        let size = |&size: &i64| u64::try_from(size).unwrap_or(self.dim_size.into());
        let mut shape: Vec<_> = input.shape.iter().map(size).collect();
        let batch = u64::from(self.batch);
        match (input.shape.as_slice(), self.shape.batches) {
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

fn binary(tensors: &[(Input, Element, u64)], random: &mut Xoshiro256PlusPlus) -> Request {
    let mut request = Request::default();
    for (head, element, count) in tensors {
        let mut data = Vec::new();
        (0..*count).for_each(|_| element.write(random, true, &mut data));
        request.head.inputs.push(head.clone());
        request.tensors.push(data.into());
    }
    request
}

/// Written as text, since a tree of values would take several times the room.
fn textual(tensors: &[(Input, Element, u64)], random: &mut Xoshiro256PlusPlus) -> Body {
    let mut out = br#"{"inputs":["#.to_vec();
    for (index, (head, element, count)) in tensors.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        out.extend(serde_json::to_vec(head).expect("its keys are all strings"));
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
    use serde_json::{Value, json};

    use super::*;

    fn bodies(datatype: &str, shape: &[i64], encoding: Encoding) -> Result<Vec<Body>, HttpError> {
        let input = Tensor { name: "x\"".into(), datatype: datatype.into(), shape: shape.into() };
        let shape = ModelShape { inputs: vec![input], ..Default::default() };
        let recipe =
            Recipe { shape, samples: Vec::new(), encoding, batch: 2, dim_size: 5, seed: 1 };
        let body = |built| match built {
            Built::Encoded(body) => body,
            Built::Varying(_) => panic!("a plain model's requests do not vary"),
        };
        Ok(recipe.requests()?.into_iter().map(body).collect())
    }

    #[test]
    fn every_datatype_fills_its_shape_in_both_encodings() {
        let widths = "BOOL 1,INT8 1,UINT8 1,INT16 2,UINT16 2,INT32 4,UINT32 4,INT64 8,UINT64 8,\
                      FP16 2,BF16 2,FP32 4,FP64 8,BYTES 12";
        for (datatype, width) in widths.split(',').filter_map(|pair| pair.split_once(' ')) {
            let [text, binary] = [Encoding::Json, Encoding::Binary]
                .map(|encoding| bodies(datatype, &[-1, 3, -1], encoding).unwrap());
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
                bodies(datatype, shape, Encoding::Binary).unwrap_err().to_string().contains(cause)
            );
        }
    }
}
