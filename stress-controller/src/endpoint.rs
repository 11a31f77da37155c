use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
};

use clockwork_proto::DEFAULT_PORT;

use crate::ConfigError;

/// Where a worker is: `host:port`, `[::1]:port`, or `host` for port 12345.
///
/// It prints as it was spelled, and reports name the worker that way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    spelled: String,
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl FromStr for Endpoint {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        let bad = |problem| {
            ConfigError::new("workers", format!("{text:?} is not a worker's address: {problem}"))
        };
        let is_ipv6 = |host: &str| host.parse::<Ipv6Addr>().is_ok();

        let (host, port) = if let Some((host, rest)) =
            text.strip_prefix('[').and_then(|rest| rest.split_once(']'))
        {
            if !is_ipv6(host) || !(rest.is_empty() || rest.starts_with(':')) {
                return Err(bad("write an IPv6 address as [::1]:12345"));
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
                return Err(bad("expected host, host:port or [::1]:port"));
            }
            (host, port)
        };
        let port = match port {
            None => DEFAULT_PORT,
            Some(port) => port
                .parse()
                .ok()
                .filter(|&port| port != 0)
                .ok_or_else(|| bad("the port must be from 1 to 65535"))?,
        };
        Ok(Self { spelled: text.into(), host: host.to_ascii_lowercase(), port })
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { spelled: address.to_string(), host: address.ip().to_string(), port: address.port() }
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
