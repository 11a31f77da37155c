//! The protocol's paths and bodies over HTTP/1.1.

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{Call, Target};
use crate::links::servers::{
    http::client::{Body, Client, HttpError},
    open_inference::{
        outputs::{Data, Output, Outputs, malformed},
        request::Request,
    },
};

/// Triton does not decode escapes, so what a path may hold as it is stays as it is.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'+')
    .remove(b'=')
    .remove(b'@')
    .remove(b':')
    .remove(b',')
    .remove(b'(')
    .remove(b')');

pub(super) fn model_path(Target { name, version }: &Target, rest: &str) -> String {
    let name = utf8_percent_encode(name, ESCAPED);
    if version.is_empty() {
        return format!("/v2/models/{name}{rest}");
    }
    format!("/v2/models/{name}/versions/{}{rest}", utf8_percent_encode(version, ESCAPED))
}

pub(super) fn path(call: Call<'_>) -> String {
    let command =
        |name, verb| format!("/v2/repository/models/{}/{verb}", utf8_percent_encode(name, ESCAPED));
    match call {
        Call::About => "/v2".into(),
        Call::Index => "/v2/repository/index".into(),
        Call::Names => "/v2/models".into(),
        Call::Ready(target) => model_path(target, "/ready"),
        Call::Metadata(target) => model_path(target, ""),
        Call::Config(target) => model_path(target, "/config"),
        Call::Statistics(target) => model_path(target, "/stats"),
        Call::Load(name, _) => command(name, "load"),
        Call::Unload(name) => command(name, "unload"),
    }
}

pub(super) async fn ask(client: &Client, call: Call<'_>) -> Result<Bytes, HttpError> {
    let body = match call {
        Call::Load(_, Some(config)) => Some(json!({"parameters": {"config": config.to_string()}})),
        Call::Index | Call::Load(..) | Call::Unload(_) => Some(json!({})),
        _ => None,
    };
    let body = body.map(|json| Body::json(json.to_string()));
    Ok(client.send(client.uri(&path(call))?, body).await?.bytes)
}

pub(super) fn encode(Request { head, tensors }: &Request) -> Body {
    let mut head = head.clone();
    for (input, data) in head.inputs.iter_mut().zip(tensors) {
        input.parameters.insert("binary_data_size".into(), data.len().into());
    }
    // Triton cannot write FP16 as JSON either.
    head.parameters.entry("binary_data_output").or_insert(true.into());
    for output in &mut head.outputs {
        output.parameters.entry("binary_data").or_insert(true.into());
    }
    let mut bytes = serde_json::to_vec(&head).expect("its keys are all strings");
    let json_len = Some(bytes.len());
    tensors.iter().for_each(|data| bytes.extend_from_slice(data));
    Body { json_len, bytes: bytes.into() }
}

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

pub(super) fn outputs(body: &Body) -> Result<Outputs<'_>, HttpError> {
    let (json, mut binary) = (body.bytes)
        .split_at_checked(body.json_len.unwrap_or(body.bytes.len()))
        .ok_or_else(|| malformed("is shorter than its header says"))?;
    let response: Response = serde_json::from_slice(json)
        .map_err(|error| malformed(&format!("is not the protocol's: {error}")))?;
    let mut outputs = Vec::with_capacity(response.outputs.len());
    for Head { name, datatype, shape, parameters, data } in response.outputs {
        let raw = |data| Data::Raw(body.bytes.slice_ref(data));
        let data = match (data, parameters.and_then(|given| given.binary_data_size)) {
            (Some(data), _) => Some(Data::Json(data.get().as_bytes())),
            (None, Some(size)) => binary.split_off(..size).map(raw),
            (None, None) => shape.contains(&0).then(|| raw(&[])),
        };
        let data = data.ok_or_else(|| malformed(&format!("lacks the data of {name:?}")))?;
        outputs.push(Output { name, datatype, shape, data });
    }
    Ok(Outputs::new(outputs))
}
