//! Requests to one server, and what can go wrong with them.

use std::error::Error;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, HeaderValue},
};
use serde::de::DeserializeOwned;

use super::{
    connections::{Connections, Connector},
    options::Token,
};
use crate::types::{Endpoint, printable};

const MESSAGE_CHARS: usize = 300;
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

/// JSON, and after it any binary tensors.
#[derive(Clone, Debug, Default)]
pub(crate) struct Body {
    pub bytes: Bytes,
    /// `None` if it is all JSON.
    pub json_len: Option<usize>,
}

impl Body {
    pub fn json(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), json_len: None }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum HttpError {
    /// There was no response.
    #[error("{0}")]
    Transport(String),
    #[error("HTTP {0}: {1}")]
    Status(StatusCode, String),
    /// The response is not what the protocol says.
    #[error("{0}")]
    Malformed(String),
    /// The request could not be made.
    #[error("{0}")]
    Unfit(String),
}

impl HttpError {
    /// Whether the server may simply not have that part of the protocol.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Status(status, _) if matches!(status.as_u16(), 404 | 405 | 501))
    }

    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Status(status, _) if matches!(status.as_u16(), 401 | 403))
    }
}

pub(crate) struct Client {
    connections: Connections,
    host: HeaderValue,
    base_path: String,
    token: Option<(Token, HeaderValue)>,
}

impl Client {
    pub fn new(connector: &Connector, endpoint: &Endpoint, token: Option<&Token>) -> Self {
        let token = token.and_then(|token| {
            let mut header = HeaderValue::try_from(format!("Bearer {}", token.0)).ok()?;
            header.set_sensitive(true);
            Some((token.clone(), header))
        });
        Self {
            connections: Connections::new(connector, endpoint.url()),
            host: endpoint.authority().try_into().expect("a host has only plain characters"),
            base_path: endpoint.path().into(),
            token,
        }
    }

    pub fn uri(&self, path: &str) -> Result<Uri, HttpError> {
        let path = format!("{}{path}", self.base_path);
        Uri::try_from(if path.is_empty() { "/" } else { &path })
            .map_err(|error| HttpError::Unfit(format!("its URL cannot be used: {error}")))
    }

    /// A POST if there is a body, and otherwise a GET.
    pub async fn send(&self, uri: Uri, body: Option<Body>) -> Result<Body, HttpError> {
        let mut request = Request::new(Full::default());
        *request.uri_mut() = uri;
        request.headers_mut().insert(HOST, self.host.clone());
        if let Some((_, header)) = &self.token {
            request.headers_mut().insert(AUTHORIZATION, header.clone());
        }
        if let Some(Body { bytes, json_len }) = body {
            (*request.method_mut(), *request.body_mut()) = (Method::POST, Full::new(bytes));
            let kind = json_len.map_or("application/json", |_| "application/octet-stream");
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            request.headers_mut().extend(json_len.map(|len| (JSON_LENGTH, len.into())));
        }
        let response = self.connections.exchange(request).await;
        let (head, bytes) = response.map_err(|error| transport(&*error))?.into_parts();
        if !head.status.is_success() {
            return Err(HttpError::Status(head.status, self.complaint(&bytes)));
        }
        let json_len =
            head.headers.get(JSON_LENGTH).and_then(|len| len.to_str().ok()?.parse().ok());
        Ok(Body { bytes, json_len })
    }

    pub async fn get(&self, path: &str) -> Result<Bytes, HttpError> {
        Ok(self.send(self.uri(path)?, None).await?.bytes)
    }

    pub async fn post(&self, path: &str) -> Result<Bytes, HttpError> {
        Ok(self.send(self.uri(path)?, Some(Body::json("{}"))).await?.bytes)
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, HttpError> {
        self.parse(path, &self.get(path).await?)
    }

    pub fn parse<T: DeserializeOwned>(&self, path: &str, json: &[u8]) -> Result<T, HttpError> {
        serde_json::from_slice(json).map_err(|error| {
            let error = self.fit_to_show(&error.to_string());
            HttpError::Malformed(format!("its answer to {path} is not the protocol's: {error}"))
        })
    }

    /// A server may repeat a request's headers in what it says.
    pub fn fit_to_show(&self, text: &str) -> String {
        match &self.token {
            Some((Token(token), _)) => printable(&text.replace(token, "[token]"), MESSAGE_CHARS),
            None => printable(text, MESSAGE_CHARS),
        }
    }

    fn complaint(&self, body: &[u8]) -> String {
        // Parsed and written again, so that the token is not hidden behind escapes.
        let text = match serde_json::from_slice::<serde_json::Value>(body) {
            Ok(json) => json["error"].as_str().map_or_else(|| json.to_string(), str::to_owned),
            Err(_) => String::from_utf8_lossy(body).into(),
        };
        self.fit_to_show(text.trim())
    }
}

/// The innermost cause is the one that says something.
fn transport(mut error: &(dyn Error + 'static)) -> HttpError {
    while let Some(source) = error.source() {
        error = source;
    }
    HttpError::Transport(error.to_string())
}
