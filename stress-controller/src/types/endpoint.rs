use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
};

use clockwork_proto::DEFAULT_PORT;

use super::error::ConfigError;

/// Where a worker is: `host:port`, `[::1]:port`, or `host` for port 12345. An inference
/// server is `http://host:port` or `https://host:port`, with any path that comes before `/v1` or `/v2`;
/// over gRPC it is `grpc://host:port` or `grpcs://host:port`.
///
/// It prints as it was spelled, and reports name the worker that way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    spelled: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    url: Option<Url>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Url {
    is_secure: bool,
    is_grpc: bool,
    path: String,
}

impl Endpoint {
    /// Whether it is the URL of an inference server, and not the address of a Clockwork worker.
    pub fn is_server(&self) -> bool {
        self.url.is_some()
    }

    pub(crate) fn path(&self) -> &str {
        self.url.as_ref().map_or("", |url| &url.path)
    }

    pub(crate) fn from_url(text: &str, setting: &'static str) -> Result<Self, ConfigError> {
        // Not repeated in the error, since these are where a secret would be.
        if text.contains(['@', '?']) {
            let problem = "a URL may hold no password and no query; use a bearer token or a header";
            return Err(ConfigError::new(setting, problem));
        }
        let bad = |problem| {
            ConfigError::new(setting, format!("{text:?} is not a server's URL: {problem}"))
        };
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let (is_secure, is_grpc) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (false, false),
            "https" => (true, false),
            "grpc" => (false, true),
            "grpcs" => (true, true),
            _ => return Err(bad("it must begin with http://, https://, grpc:// or grpcs://")),
        };
        if is_grpc && !cfg!(feature = "grpc") {
            return Err(bad("it needs stress-controller's `grpc` feature"));
        }
        let usual_port = if is_secure { 443 } else { 80 };
        let (address, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if !path.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~%:+=".contains(c)) {
            return Err(bad("its path has a character that must be escaped"));
        }
        let (host, port) = host_and_port(address, usual_port).map_err(bad)?;
        let url = Some(Url { is_secure, is_grpc, path: path.into() });
        Ok(Self { spelled: text.into(), host, port, url })
    }
}

impl Endpoint {
    pub(crate) fn is_secure(&self) -> bool {
        self.url.as_ref().is_some_and(|url| url.is_secure)
    }

    pub(crate) fn is_grpc(&self) -> bool {
        self.url.as_ref().is_some_and(|url| url.is_grpc)
    }

    pub(crate) fn shares_origin(&self, other: &Self) -> bool {
        (self.is_secure(), &self.host, self.port) == (other.is_secure(), &other.host, other.port)
    }

    /// OpenAI's clients are given a URL that ends in `/v1`, so people write it that way.
    pub(crate) fn before_v1(&self) -> Self {
        let mut base = self.clone();
        if let Some(Url { path, .. }) = &mut base.url {
            path.truncate(path.strip_suffix("/v1").unwrap_or(path).len());
        }
        base
    }

    /// As a `Host` header has it: without the scheme's usual port.
    pub(crate) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        match (self.is_secure(), port) {
            (true, 443) | (false, 80) => host,
            _ => format!("{host}:{port}"),
        }
    }

    pub(crate) fn url(&self) -> String {
        let scheme = if self.is_secure() { "https" } else { "http" };
        format!("{scheme}://{}{}", self.authority(), self.path())
    }
}

impl FromStr for Endpoint {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        if text.contains("://") {
            let mut server = Self::from_url(text, "workers")?;
            if let Some(Url { path, .. }) = &mut server.url {
                let trimmed = path.trim_end_matches('/');
                *path = trimmed.strip_suffix("/v2").unwrap_or(trimmed).into();
            }
            return Ok(server);
        }
        let (host, port) = host_and_port(text, DEFAULT_PORT).map_err(|problem| {
            ConfigError::new("workers", format!("{text:?} is not a worker's address: {problem}"))
        })?;
        Ok(Self { spelled: text.into(), host, port, url: None })
    }
}

fn host_and_port(text: &str, usual_port: u16) -> Result<(String, u16), &'static str> {
    let is_ipv6 = |host: &str| host.parse::<Ipv6Addr>().is_ok();

    let (host, port) =
        if let Some((host, rest)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            if !is_ipv6(host) || !(rest.is_empty() || rest.starts_with(':')) {
                return Err("write an IPv6 address as [::1]:12345");
            }
            (host, rest.strip_prefix(':'))
        } else if is_ipv6(text) {
            (text, None)
        } else {
            let (host, port) =
                text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
            if host.is_empty()
                || text.contains('/')
                || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
            {
                return Err("expected host, host:port or [::1]:port");
            }
            (host, port)
        };
    let port = match port {
        None => usual_port,
        Some(port) => {
            port.parse().ok().filter(|&port| port != 0).ok_or("the port must be from 1 to 65535")?
        }
    };
    Ok((host.to_ascii_lowercase(), port))
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self {
            spelled: address.to_string(),
            host: address.ip().to_string(),
            port: address.port(),
            url: None,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.spelled)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_spelling_gives_its_host_and_port() {
        for (text, host, port) in [
            ("gpu-1.rack", "gpu-1.rack", 12345),
            ("GPU1:80", "gpu1", 80),
            ("[::1]:9", "::1", 9),
            ("[::1]", "::1", 12345),
            ("::1", "::1", 12345),
            ("http://[::1]:8000/v2/", "::1", 8000),
            ("HTTPS://Gateway/team", "gateway", 443),
        ] {
            let endpoint: Endpoint = text.parse().unwrap();
            assert_eq!(
                (endpoint.host.as_str(), endpoint.port, endpoint.to_string().as_str()),
                (host, port, text)
            );
        }
        for text in
            ["", ":80", "a:", "a:0", "a:65536", "a b", "[a]:1", "[::1]x", "tcp://a:1", "a\u{1b}[2J"]
        {
            assert!(text.parse::<Endpoint>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_password_in_a_url_is_refused_and_not_repeated() {
        let error = "https://me:secret@host".parse::<Endpoint>().unwrap_err().to_string();
        assert!(error.contains("no password") && !error.contains("secret"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn what_parses_is_plain_text_and_parses_again(text in "([\\[\\]:.a1 ]|::1|\\PC|\u{1b}){0,8}") {
            if let Ok(endpoint) = text.parse::<Endpoint>() {
                prop_assert!(endpoint.to_string().chars().all(|c| c.is_ascii_graphic()));
                prop_assert_eq!(endpoint.to_string().parse::<Endpoint>().unwrap(), endpoint);
            }
        }
    }
}
