//! In place of the HTTP/2 transport without the `grpc` feature, when no endpoint parses as gRPC.

use bytes::Bytes;
use hyper::Uri;

use super::{
    client::{Client, HttpError},
    connections::Connector,
};
use crate::types::Endpoint;

pub(crate) enum Channel {}

impl Channel {
    pub fn new(_: &Connector, endpoint: &Endpoint, _: &Client) -> Self {
        unreachable!("{endpoint} needs the `grpc` feature in order to parse")
    }

    pub fn uri(&self, _: &str) -> Result<Uri, HttpError> {
        match *self {}
    }

    pub async fn call(&self, _: &Client, _: Uri, _: &[u8], _: Bytes) -> Result<Bytes, HttpError> {
        match *self {}
    }
}
