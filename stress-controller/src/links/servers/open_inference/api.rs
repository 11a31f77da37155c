//! The protocol's calls, over REST or gRPC. Either way what a server says of itself and its models
//! comes back as REST's JSON, so that nothing above this asks which it has.

mod grpc;
mod rest;

use std::time::Duration;

use bytes::Bytes;
use hyper::Uri;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{outputs::Outputs, request::Request};
use crate::links::servers::http::client::{Body, Client, HttpError, RETRY_AFTER_MS};
use crate::links::servers::http::grpc::Channel;

/// A model, or one version of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub name: String,
    /// Empty where the server is to choose.
    pub version: String,
}

impl Target {
    pub fn whole(name: &str) -> Self {
        Self { name: name.into(), version: String::new() }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    About,
    Index,
    /// KServe's list of names, which it has in place of an index.
    Names,
    /// It fails if the model is not.
    Ready(&'a Target),
    Metadata(&'a Target),
    Config(&'a Target),
    Statistics(&'a Target),
    /// With this configuration in place of the repository's.
    Load(&'a str, Option<&'a Value>),
    Unload(&'a str),
}

/// How tensors travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Encoding {
    Json,
    /// JSON, and then each tensor's bytes.
    Binary,
    Protobuf,
}

impl Encoding {
    /// The body names no model, so that models alike can share it.
    pub fn encode(self, request: &Request) -> Result<Body, HttpError> {
        if self == Self::Protobuf {
            return grpc::encode(request);
        }
        Ok(rest::encode(request))
    }
}

/// Where a model's Infers go.
pub(super) struct Route {
    uri: Uri,
    /// What goes before each body, to name the model.
    head: Bytes,
}

pub(super) struct Api {
    pub client: Client,
    pub channel: Option<Channel>,
}

impl Api {
    pub async fn ask<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, HttpError> {
        let mut pauses = RETRY_AFTER_MS.into_iter().map(Duration::from_millis);
        let answer = loop {
            match (self.ask_once(call).await, pauses.next()) {
                (Err(error), Some(pause)) if error.is_shedding() => tokio::time::sleep(pause).await,
                (answer, _) => break answer?,
            }
        };
        serde_json::from_value(answer).map_err(|error| self.misfit(call, &error))
    }

    pub async fn ask_once(&self, call: Call<'_>) -> Result<Value, HttpError> {
        if let Some(channel) = &self.channel {
            return grpc::ask(channel, &self.client, call).await;
        }
        let json = rest::ask(&self.client, call).await?;
        match call {
            Call::Ready(_) | Call::Load(..) | Call::Unload(_) => Ok(Value::Null),
            _ => serde_json::from_slice(&json).map_err(|error| self.misfit(call, &error)),
        }
    }

    fn misfit(&self, call: Call<'_>, error: &serde_json::Error) -> HttpError {
        let (path, error) = (rest::path(call), self.client.fit_to_show(&error.to_string()));
        HttpError::Malformed(format!("its answer to {path} is not the protocol's: {error}"))
    }

    pub fn encoding(&self, has_binary_tensors: bool) -> Encoding {
        if self.channel.is_some() {
            return Encoding::Protobuf;
        }
        if has_binary_tensors { Encoding::Binary } else { Encoding::Json }
    }

    pub fn route(&self, target: &Target) -> Result<Route, HttpError> {
        if let Some(channel) = &self.channel {
            return grpc::route(channel, target);
        }
        Ok(Route { uri: self.client.uri(&rest::model_path(target, "/infer"))?, head: Bytes::new() })
    }

    pub async fn infer(&self, route: &Route, request: Body) -> Result<Body, HttpError> {
        if let Some(channel) = &self.channel {
            let call = channel.call(&self.client, route.uri.clone(), &route.head, request.bytes);
            return Ok(Body { bytes: call.await?, json_len: None });
        }
        self.client.send(route.uri.clone(), Some(request)).await
    }

    pub fn outputs<'a>(&self, response: &'a Body) -> Result<Outputs<'a>, HttpError> {
        if self.channel.is_some() {
            return grpc::outputs(response);
        }
        rest::outputs(response)
    }
}
