//! An Infer's request and response, as protobuf.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use serde_json::{Map, Value};

use crate::links::servers::{
    http::client::{Body, HttpError},
    open_inference::{
        outputs::{Data, Output, Outputs, malformed},
        request::Request,
        tensors::element_bytes,
    },
};

messages! {
    // A `oneof`, whose members are written even when they are zero.
    Parameter {
        1 flag: Option<bool> [bool, optional],
        2 integer: Option<i64> [int64, optional],
        3 string: Option<String> [string, optional],
        4 float: Option<f64> [double, optional],
        5 unsigned: Option<u64> [uint64, optional],
    }
    Tensor {
        1 name: String [string],
        2 datatype: String [string],
        3 shape: Vec<i64> [int64, repeated],
        4 parameters: BTreeMap<String, Parameter> [btree_map = "string, message"],
        5 contents: Option<Contents> [message, optional],
    }
    Wanted {
        1 name: String [string],
        2 parameters: BTreeMap<String, Parameter> [btree_map = "string, message"],
    }
    Contents {
        1 bools: Vec<bool> [bool, repeated],
        2 ints: Vec<i32> [int32, repeated],
        3 longs: Vec<i64> [int64, repeated],
        4 unsigned_ints: Vec<u32> [uint32, repeated],
        5 unsigned_longs: Vec<u64> [uint64, repeated],
        6 singles: Vec<f32> [float, repeated],
        7 doubles: Vec<f64> [double, repeated],
        8 strings: Vec<Vec<u8>> [bytes, repeated],
    }
}

#[derive(Message)]
struct InferRequest {
    #[prost(string, tag = 3)]
    id: String,
    #[prost(btree_map = "string, message", tag = 4)]
    parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = 5)]
    inputs: Vec<Tensor>,
    #[prost(message, repeated, tag = 6)]
    outputs: Vec<Wanted>,
    #[prost(bytes = "bytes", repeated, tag = 7)]
    raw_inputs: Vec<Bytes>,
}

#[derive(Message)]
struct InferResponse {
    #[prost(message, repeated, tag = 5)]
    outputs: Vec<Tensor>,
    #[prost(bytes = "bytes", repeated, tag = 6)]
    raw_outputs: Vec<Bytes>,
}

fn parameters(given: &Map<String, Value>) -> Result<BTreeMap<String, Parameter>, HttpError> {
    let convert = |(name, value): (&String, &Value)| {
        let mut parameter = Parameter::default();
        match value {
            Value::Bool(flag) => parameter.flag = Some(*flag),
            Value::String(text) => parameter.string = Some(text.clone()),
            _ if value.is_i64() => parameter.integer = value.as_i64(),
            _ if value.is_u64() => parameter.unsigned = value.as_u64(),
            Value::Number(number) => parameter.float = number.as_f64(),
            _ => {
                let problem =
                    format!("gRPC cannot carry the parameter {name:?}, which is no scalar");
                return Err(HttpError::Unfit(problem));
            }
        }
        Ok((name.clone(), parameter))
    };
    // REST's own parameters mean nothing here.
    given.iter().filter(|(name, _)| !name.starts_with("binary_data")).map(convert).collect()
}

pub(in super::super) fn encode(Request { head, tensors }: &Request) -> Result<Body, HttpError> {
    let mut request = InferRequest {
        id: head.id.clone().unwrap_or_default(),
        parameters: parameters(&head.parameters)?,
        raw_inputs: tensors.clone(),
        ..Default::default()
    };
    for input in &head.inputs {
        request.inputs.push(Tensor {
            name: input.name.clone(),
            datatype: input.datatype.clone(),
            shape: input.shape.clone(),
            parameters: parameters(&input.parameters)?,
            contents: None,
        });
    }
    for output in &head.outputs {
        let (name, parameters) = (output.name.clone(), parameters(&output.parameters)?);
        request.outputs.push(Wanted { name, parameters });
    }
    Ok(Body { bytes: request.encode_to_vec().into(), json_len: None })
}

pub(in super::super) fn outputs(body: &Body) -> Result<Outputs<'_>, HttpError> {
    let InferResponse { outputs, raw_outputs } = InferResponse::decode(body.bytes.clone())
        .map_err(|error| malformed(&format!("is not the protocol's: {error}")))?;
    let mut raw_outputs = raw_outputs.into_iter();
    let output = |Tensor { name, datatype, shape, contents, .. }| {
        let data = (raw_outputs.next())
            .or_else(|| contents.map(|contents| contents.into_raw(&datatype)))
            .or_else(|| shape.contains(&0).then(Bytes::new))
            .ok_or_else(|| malformed(&format!("lacks the data of {name:?}")))?;
        Ok(Output { name, datatype, shape, data: Data::Raw(data) })
    };
    outputs.into_iter().map(output).collect::<Result<_, _>>().map(Outputs::new)
}

impl Contents {
    /// Narrow integers travel as 32 bits.
    fn into_raw(self, datatype: &str) -> Bytes {
        let (mut raw, width) = (Vec::new(), element_bytes(datatype).unwrap_or(4).min(4));
        raw.extend(self.bools.into_iter().map(u8::from));
        self.ints.iter().for_each(|int| raw.extend(&int.to_le_bytes()[..width]));
        self.unsigned_ints.iter().for_each(|int| raw.extend(&int.to_le_bytes()[..width]));
        raw.extend(self.longs.into_iter().flat_map(i64::to_le_bytes));
        raw.extend(self.unsigned_longs.into_iter().flat_map(u64::to_le_bytes));
        raw.extend(self.singles.into_iter().flat_map(f32::to_le_bytes));
        raw.extend(self.doubles.into_iter().flat_map(f64::to_le_bytes));
        for string in self.strings {
            raw.extend((string.len() as u32).to_le_bytes());
            raw.extend(string);
        }
        raw.into()
    }
}
