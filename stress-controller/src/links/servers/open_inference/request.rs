//! An Infer's request with its tensors as bytes, before it is encoded for REST or gRPC.

use bytes::Bytes;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::config::SequenceId;
use crate::links::servers::http::client::HttpError;

#[derive(Clone, Debug, Default)]
pub(super) struct Request {
    pub head: Head,
    /// One for each input, little-endian.
    pub tensors: Vec<Bytes>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub inputs: Vec<Input>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Wanted>,
    #[serde(default)]
    pub parameters: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Input {
    pub name: String,
    pub shape: Vec<i64>,
    pub datatype: String,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub parameters: Map<String, Value>,
    /// Only while a sample is being read.
    #[serde(default, skip_serializing)]
    pub data: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Wanted {
    pub name: String,
    #[serde(default)]
    pub parameters: Map<String, Value>,
}

impl Request {
    /// Reads a request of the user's.
    pub fn from_json(json: &[u8]) -> Result<Self, HttpError> {
        let mut head: Head = serde_json::from_slice(json).map_err(|error| {
            HttpError::Unfit(format!("its sample request is not the protocol's: {error}"))
        })?;
        let mut tensors = Vec::new();
        for Input { name, datatype, data, .. } in &mut head.inputs {
            let mut bytes = Vec::new();
            write(&data.take(), datatype, &mut bytes).ok_or_else(|| {
                HttpError::Unfit(format!("the sample data of {name:?} is not all {datatype:?}"))
            })?;
            tensors.push(bytes.into());
        }
        Ok(Self { head, tensors })
    }

    /// Makes it a whole sequence, unless it is in one of the user's. One that stayed open would hold
    /// a slot on the server, and other Infers and the model's unload would wait for that.
    pub fn make_a_sequence(&mut self, kind: SequenceId, number: u64) {
        let parameters = &mut self.head.parameters;
        if !parameters.contains_key("sequence_id") {
            // It fits any integer type, and 0 means no sequence.
            let id = 1 + number % i32::MAX as u64;
            let id = if kind == SequenceId::Text { id.to_string().into() } else { id.into() };
            parameters.insert("sequence_id".into(), id);
            parameters.insert("sequence_start".into(), true.into());
            parameters.insert("sequence_end".into(), true.into());
        }
    }
}

/// `None` if a value is not of the datatype.
fn write(value: &Value, datatype: &str, out: &mut Vec<u8>) -> Option<()> {
    macro_rules! integer {
        ($type:ty) => {
            out.extend(<$type>::deserialize(value).ok()?.to_le_bytes())
        };
    }
    match (value, datatype) {
        (Value::Array(values), _) => {
            values.iter().try_for_each(|value| write(value, datatype, out))?
        }
        (Value::String(text), "BYTES") => {
            out.extend(u32::try_from(text.len()).ok()?.to_le_bytes());
            out.extend(text.bytes());
        }
        (_, "BOOL") => out.push(value.as_bool()?.into()),
        (_, "INT8") => integer!(i8),
        (_, "INT16") => integer!(i16),
        (_, "INT32") => integer!(i32),
        (_, "INT64") => integer!(i64),
        (_, "UINT8") => integer!(u8),
        (_, "UINT16") => integer!(u16),
        (_, "UINT32") => integer!(u32),
        (_, "UINT64") => integer!(u64),
        (_, "FP16") => out.extend(f16::from_f64(value.as_f64()?).to_le_bytes()),
        (_, "BF16") => out.extend(bf16::from_f64(value.as_f64()?).to_le_bytes()),
        (_, "FP32") => out.extend((value.as_f64()? as f32).to_le_bytes()),
        (_, "FP64") => out.extend(value.as_f64()?.to_le_bytes()),
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_data_becomes_bytes_or_is_refused() {
        for (datatype, data, bytes) in [
            ("FP16", "[[1], [-2.0]]", Some(&b"\x00\x3c\x00\xc0"[..])),
            ("BF16", "[1]", Some(b"\x80\x3f")),
            ("INT16", "[-2]", Some(b"\xfe\xff")),
            ("BOOL", "[true, false]", Some(b"\x01\x00")),
            ("BYTES", r#"["hi"]"#, Some(b"\x02\0\0\0hi")),
            ("UINT8", "[256]", None),
            ("INT32", "[1.5]", None),
            ("FP8", "[1]", None),
        ] {
            let input = format!(r#""name": "x", "shape": [1], "datatype": "{datatype}""#);
            let json = format!(r#"{{"inputs": [{{{input}, "data": {data}}}]}}"#);
            let request = Request::from_json(json.as_bytes()).ok();
            assert_eq!(request.as_ref().map(|it| &it.tensors[0][..]), bytes, "{datatype}");
        }
    }
}
