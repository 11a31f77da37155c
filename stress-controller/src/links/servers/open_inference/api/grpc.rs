//! The protocol's methods and messages over gRPC.

/// Declares messages by their fields' numbers, names, types and protobuf kinds.
macro_rules! messages {
    ($($name:ident { $($tag:tt $field:ident: $type:ty [$($kind:tt)*],)* })*) => {$(
        #[derive(Clone, PartialEq, prost::Message, serde::Serialize)]
        pub(in crate::links::servers::open_inference::api::grpc) struct $name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

mod config;
mod infer;

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use serde::Serialize;
use serde_json::Value;

pub(super) use self::infer::{encode, outputs};
use self::{config::Config, infer::Parameter};
use super::{Call, Route, Target};
use crate::{
    links::servers::http::{
        client::{Client, HttpError},
        grpc::Channel,
    },
    types::grpc_code::{FAILED_PRECONDITION, UNIMPLEMENTED},
};

const SERVICE: &str = "/inference.GRPCInferenceService/";

messages! {
    OfModel {
        1 name: String [string],
        2 version: String [string],
    }
    Command {
        2 model_name: String [string],
        3 parameters: BTreeMap<String, Parameter> [btree_map = "string, message"],
    }
    About {
        1 name: String [string],
        2 version: String [string],
        3 extensions: Vec<String> [string, repeated],
    }
    Index { 1 models: Vec<Listed> [message, repeated], }
    Listed {
        1 name: String [string],
        2 version: String [string],
        3 state: String [string],
    }
    Readiness { 1 ready: bool [bool], }
    Metadata {
        4 inputs: Vec<Tensor> [message, repeated],
        5 outputs: Vec<Tensor> [message, repeated],
    }
    Tensor {
        1 name: String [string],
        2 datatype: String [string],
        3 shape: Vec<i64> [int64, repeated],
    }
    Configured { 1 config: Vec<u8> [bytes], }
    Statistics { 1 model_stats: Vec<OfVersion> [message, repeated], }
    OfVersion {
        6 inference_stats: OfRequests [message, required],
        7 batch_stats: Vec<OfBatches> [message, repeated],
    }
    OfRequests {
        3 queue: Total [message, required],
        4 compute_input: Total [message, required],
        5 compute_infer: Total [message, required],
        6 compute_output: Total [message, required],
        7 cache_hit: Total [message, required],
    }
    OfBatches { 3 compute_infer: Total [message, required], }
    Total {
        1 count: u64 [uint64],
        2 ns: u64 [uint64],
    }
}

fn about_model(Target { name, version }: &Target) -> Vec<u8> {
    OfModel { name: name.clone(), version: version.clone() }.encode_to_vec()
}

fn command(name: &str, config: Option<&Value>) -> Vec<u8> {
    let parameter = |config: &Value| {
        ("config".into(), Parameter { string: Some(config.to_string()), ..Default::default() })
    };
    Command { model_name: name.into(), parameters: config.map(parameter).into_iter().collect() }
        .encode_to_vec()
}

/// An Infer's first two fields are its model's name and version, too.
pub(super) fn route(channel: &Channel, target: &Target) -> Result<Route, HttpError> {
    let uri = channel.uri(&format!("{SERVICE}ModelInfer"))?;
    Ok(Route { uri, head: about_model(target).into() })
}

pub(super) async fn ask(
    channel: &Channel,
    client: &Client,
    call: Call<'_>,
) -> Result<Value, HttpError> {
    let (method, request) = match call {
        Call::About => ("ServerMetadata", Vec::new()),
        Call::Index => ("RepositoryIndex", Vec::new()),
        Call::Names => return Err(HttpError::Grpc(UNIMPLEMENTED, "it lists no names".into())),
        Call::Ready(target) => ("ModelReady", about_model(target)),
        Call::Metadata(target) => ("ModelMetadata", about_model(target)),
        Call::Config(target) => ("ModelConfig", about_model(target)),
        Call::Statistics(target) => ("ModelStatistics", about_model(target)),
        Call::Load(name, config) => ("RepositoryModelLoad", command(name, config)),
        Call::Unload(name) => ("RepositoryModelUnload", command(name, None)),
    };
    let uri = channel.uri(&format!("{SERVICE}{method}"))?;
    let answer = channel.call(client, uri, &request, Bytes::new()).await?;
    let read = match call {
        Call::About => About::decode(answer).map(json),
        Call::Index => Index::decode(answer).map(|index| json(index.models)),
        Call::Metadata(_) => Metadata::decode(answer).map(json),
        Call::Statistics(_) => Statistics::decode(answer).map(json),
        Call::Config(_) => Configured::decode(answer).and_then(|it| configuration(&it.config)),
        Call::Ready(_) => match Readiness::decode(answer) {
            Ok(Readiness { ready: false }) => {
                return Err(HttpError::Grpc(FAILED_PRECONDITION, "it is not ready".into()));
            }
            read => read.map(json),
        },
        Call::Names | Call::Load(..) | Call::Unload(_) => Ok(Value::Null),
    };
    read.map_err(|error| {
        HttpError::Malformed(format!("its answer to {method} is not the protocol's: {error}"))
    })
}

fn json(message: impl Serialize) -> Value {
    serde_json::to_value(message).expect("its keys are all strings and integers")
}

/// As Triton's JSON, to be sent back with a load. It is marked if some of it was not understood.
fn configuration(encoded: &[u8]) -> Result<Value, prost::DecodeError> {
    let config = Config::decode(encoded)?;
    let is_whole = config.encoded_len() + empty_map_parts(&json(&config)) >= encoded.len();
    let mut config = json(config);
    drop_nulls(&mut config);
    if !is_whole {
        config[crate::links::servers::open_inference::config::PARTIAL] = true.into();
    }
    Ok(config)
}

/// The bytes of the empty keys and values in maps, which Triton writes and prost leaves out.
fn empty_map_parts(config: &Value) -> usize {
    const MAPS: [&str; 8] = [
        "cc_model_filenames",
        "input",
        "input_map",
        "inputs",
        "metric_tags",
        "output_map",
        "parameters",
        "priority_queue_policy",
    ];
    fn is_empty(value: &Value) -> bool {
        match value {
            Value::Object(fields) => fields.values().all(is_empty),
            Value::Array(items) => items.is_empty(),
            _ => value.is_null() || *value == "" || *value == 0 || *value == false,
        }
    }
    let of_field = |(name, value): (&String, &Value)| {
        let entries = value.as_object().filter(|_| MAPS.contains(&name.as_str()));
        let empty = entries.into_iter().flatten().filter(|(_, value)| is_empty(value));
        2 * empty.count() + empty_map_parts(value)
    };
    match config {
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        Value::Array(items) => items.iter().map(empty_map_parts).sum(),
        _ => 0,
    }
}

/// The members of a `oneof` that are not set must be left out.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::links::servers::open_inference::config::PARTIAL;

    #[test]
    fn a_configuration_with_a_field_from_a_later_triton_is_marked() {
        // max_batch_size 64, and a parameter "k" with an empty value.
        let known = b"\x20\x40\x72\x05\x0a\x01k\x12\x00";
        let config = configuration(known).unwrap();
        assert_eq!((&config["max_batch_size"], &config[PARTIAL]), (&64.into(), &Value::Null));
        let later = [&known[..], b"\xf8\x07\x01"].concat();
        assert_eq!(configuration(&later).unwrap()[PARTIAL], true);
    }
}
