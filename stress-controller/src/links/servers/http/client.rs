//! Requests to one server, and what can go wrong with them.

use std::{error::Error, future::poll_fn};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode, Uri,
    header::{CONTENT_TYPE, HOST, HeaderName, HeaderValue},
};

use super::{
    connections::{Arriving, Connections, Connector},
    headers::Headers,
};
use crate::types::{Endpoint, LinkFailure, grpc_code, printable};

/// A gateway that sheds Infers sheds other calls too. Those are tried again after these pauses.
pub(crate) const RETRY_AFTER_MS: [u64; 5] = [50, 100, 200, 400, 800];
const MESSAGE_CHARS: usize = 300;
const MAX_COMPLAINT_BYTES: usize = 1 << 16;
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
    #[error("{name}: {1}", name = grpc_code::name(*.0))]
    Grpc(u8, String),
    /// The response is not what the protocol says.
    #[error("{0}")]
    Malformed(String),
    /// The request could not be made.
    #[error("{0}")]
    Unfit(String),
}

impl HttpError {
    /// The server's own words, if it answered with an error.
    pub fn said(&self) -> Option<&str> {
        match self {
            Self::Status(_, text) | Self::Grpc(_, text) => Some(text),
            _ => None,
        }
    }

    /// As HTTP would have it.
    fn status(&self) -> Option<u16> {
        match self {
            Self::Status(status, _) => Some(status.as_u16()),
            // gRPC has one code for too many requests and for too large a one.
            Self::Grpc(_, text) if text.contains("larger than max") => Some(413),
            Self::Grpc(code, _) => Some(grpc_code::as_http(*code)),
            _ => None,
        }
    }

    /// Whether the server may simply not have that part of the protocol. OpenVINO's says so with 400.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.status(), Some(404 | 405 | 501))
            || self.is_bad_request()
                && self.said().is_some_and(|it| it.contains("Invalid request URL"))
    }

    pub fn is_bad_request(&self) -> bool {
        self.status() == Some(400)
    }

    /// A model that raises on what it is given shows as the server's own error.
    pub fn may_be_the_inputs(&self) -> bool {
        matches!(self.status(), Some(400 | 422 | 500))
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    pub fn is_unavailable(&self) -> bool {
        // Triton and KServe also use the status for a model that is not loaded.
        let is_of_a_model =
            |text: &str| text.contains("unknown model") || text.contains("not ready");
        self.status() == Some(503) && !self.said().is_some_and(is_of_a_model)
    }

    /// Whether it was turned away for want of room, and might be served another time.
    pub fn is_shedding(&self) -> bool {
        self.status() == Some(429) || self.is_unavailable()
    }

    /// A server that is starting, or a gateway whose server is, may do better soon.
    pub fn as_link_failure(&self, api: &str) -> LinkFailure {
        if self.is_denied() {
            LinkFailure::Refused(format!(
                "wants a bearer token or a --header that it accepts: {self}"
            ))
        } else if self.is_unsupported() || matches!(self, Self::Malformed(_)) {
            LinkFailure::Refused(format!("does not speak {api}: {self}"))
        } else {
            LinkFailure::Closed(self.to_string())
        }
    }
}

pub(crate) struct Client {
    connections: Connections,
    base_path: String,
    pub(super) headers: Headers,
}

impl Client {
    pub fn new(connector: &Connector, endpoint: &Endpoint, mut headers: Headers) -> Self {
        let host = endpoint.authority().try_into().expect("a host has only plain characters");
        headers.map.entry(HOST).or_insert(host);
        let connections = Connections::new(connector, endpoint.url());
        Self { connections, base_path: endpoint.path().into(), headers }
    }

    pub fn uri(&self, path: &str) -> Result<Uri, HttpError> {
        let path = format!("{}{path}", self.base_path);
        Uri::try_from(if path.is_empty() { "/" } else { &path })
            .map_err(|error| HttpError::Unfit(format!("its URL cannot be used: {error}")))
    }

    /// A POST if there is a body, and otherwise a GET.
    fn request(&self, uri: Uri, body: Option<Body>) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::default());
        *request.uri_mut() = uri;
        *request.headers_mut() = self.headers.map.clone();
        if let Some(Body { bytes, json_len }) = body {
            (*request.method_mut(), *request.body_mut()) = (Method::POST, Full::new(bytes));
            let kind = json_len.map_or("application/json", |_| "application/octet-stream");
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            request.headers_mut().extend(json_len.map(|len| (JSON_LENGTH, len.into())));
        }
        request
    }

    /// Posts the body, and gives the answer's as it comes.
    pub async fn begin(&self, uri: Uri, body: Body) -> Result<Arriving<'_>, HttpError> {
        let response = self.connections.begin(self.request(uri, Some(body))).await;
        let (head, mut arriving) = response.map_err(|error| transport(&*error))?.into_parts();
        if head.status.is_success() {
            return Ok(arriving);
        }
        let mut said = Vec::new();
        while said.len() < MAX_COMPLAINT_BYTES
            && let Ok(Some(bytes)) = poll_fn(|cx| arriving.poll_data(cx)).await
        {
            said.extend(bytes);
        }
        Err(HttpError::Status(head.status, self.complaint(&said)))
    }

    pub fn stop_reusing_connections(&self) {
        self.connections.stop_reusing();
    }

    pub async fn send(&self, uri: Uri, body: Option<Body>) -> Result<Body, HttpError> {
        let response = self.connections.exchange(self.request(uri, body)).await;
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

    pub fn fit_to_show(&self, text: &str) -> String {
        printable(&self.headers.hidden_in(text), MESSAGE_CHARS)
    }

    pub fn complaint(&self, body: &[u8]) -> String {
        // Parsed and written again, so that a secret is not hidden behind escapes.
        let text = match serde_json::from_slice::<serde_json::Value>(body) {
            Ok(json) => {
                let words = json["error"].as_str().or(json["error"]["message"].as_str());
                words.map_or_else(|| json.to_string(), str::to_owned)
            }
            Err(_) => String::from_utf8_lossy(body).into(),
        };
        self.fit_to_show(text.trim())
    }
}

/// The innermost cause is the one that says something.
pub(super) fn transport(mut error: &(dyn Error + 'static)) -> HttpError {
    while let Some(source) = error.source() {
        error = source;
    }
    HttpError::Transport(error.to_string())
}
