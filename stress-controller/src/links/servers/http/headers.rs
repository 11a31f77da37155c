//! The headers that go on every request. Their values are secrets, and never print.

use std::fmt;

use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use crate::types::ConfigError;

/// They frame a request, so they are ours to set.
const RESERVED: [&str; 9] = [
    "connection",
    "content-length",
    "content-type",
    "inference-header-content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];
/// Hiding anything shorter would garble messages, and the gaps would give it away.
const SHORTEST_SECRET: usize = 4;
const MAX_HEADERS: usize = 100;

#[derive(Clone, Default)]
pub(crate) struct Headers {
    pub map: HeaderMap,
    /// Each with what is shown in its place, the longest first.
    secrets: Vec<(String, &'static str)>,
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.map.keys()).finish()
    }
}

impl Headers {
    /// Errors do not repeat a bad name, which may be a secret in the wrong place.
    pub fn add(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let bad = |problem: &str| ConfigError::new("header", problem);
        let name = HeaderName::try_from(name)
            .map_err(|_| bad("a header's name must be one word of letters, digits and dashes"))?;
        if RESERVED.contains(&name.as_str()) {
            return Err(bad(&format!("the header {name} is set by the protocol")));
        }
        if self.map.len() == MAX_HEADERS {
            return Err(bad(&format!("there may be at most {MAX_HEADERS} headers")));
        }
        let is_host = name == hyper::header::HOST;
        if is_host && (self.map.contains_key(&name) || !is_authority(value)) {
            return Err(bad("there may be one Host header, which holds a host or host:port"));
        }
        let mut header = (HeaderValue::try_from(value).ok().filter(|_| value.is_ascii()))
            .ok_or_else(|| bad("a header's value must be one line of printable ASCII"))?;
        header.set_sensitive(true);
        self.map.append(name, header);
        // A server may repeat "Basic SECRET" without its scheme.
        let secrets = [Some(value), value.split_once(' ').map(|(_, secret)| secret.trim())];
        for secret in secrets.into_iter().flatten().filter(|text| text.len() >= SHORTEST_SECRET) {
            self.keep_secret(secret, "[header]");
        }
        Ok(())
    }

    /// An `Authorization` header that was given outright comes first.
    pub fn with_bearer(mut self, token: &str) -> Self {
        if let Ok(mut header) = HeaderValue::try_from(format!("Bearer {token}")) {
            header.set_sensitive(true);
            self.map.entry(hyper::header::AUTHORIZATION).or_insert(header);
            self.keep_secret(token, "[token]");
        }
        self
    }

    fn keep_secret(&mut self, secret: &str, shown: &'static str) {
        // Also as it is inside a quoted string.
        let escaped = secret.replace('\\', r"\\").replace('"', "\\\"");
        self.secrets.extend([(secret.into(), shown), (escaped, shown)]);
        self.secrets.sort_by_key(|(secret, _)| std::cmp::Reverse(secret.len()));
        self.secrets.dedup();
    }

    /// A server may repeat a request's headers in what it says.
    pub fn hidden_in(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, (secret, shown)| text.replace(secret, shown))
    }
}

fn is_authority(text: &str) -> bool {
    !text.contains('@') && text.parse::<hyper::http::uri::Authority>().is_ok()
}
