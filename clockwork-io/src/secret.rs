//! Connections that only the holders of a secret can make or read.
//!
//! rustls has no pre-shared keys. So each end derives two key pairs from the secret, a controller's
//! and a worker's, proves its own in TLS 1.3, and accepts only the other.

mod acceptor;
mod keys;
mod stream;

use std::{
    fmt,
    fs::File,
    io::{self, BufRead, Read},
    path::Path,
    sync::Arc,
};

use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) use self::{acceptor::Acceptor, stream::PrivateStream};

/// Whoever connects learns the worker's public key, and can test guesses against it at leisure.
const LEAST_BYTES: usize = 16;
const MOST_BYTES: usize = 1 << 16;

/// What a controller and its workers share. Clones are cheap.
#[derive(Clone)]
pub struct Secret {
    controller: Arc<ClientConfig>,
    worker: Arc<ServerConfig>,
}

impl Secret {
    /// White space around it does not count, since editors and shells add some.
    pub fn new(bytes: &[u8]) -> io::Result<Self> {
        // It may be any bytes, so it is not decoded as text.
        let mark = encoding_rs::Encoding::for_bom(bytes).filter(|it| it.0 == encoding_rs::UTF_8);
        let bytes = bytes[mark.map_or(0, |(_, length)| length)..].trim_ascii();
        if !(LEAST_BYTES..=MOST_BYTES).contains(&bytes.len()) {
            return Err(io::Error::other(format!(
                "a secret has from {LEAST_BYTES} to {MOST_BYTES} random bytes; \
                 `openssl rand -hex 32` makes one"
            )));
        }
        let (controller, worker) = keys::configure(bytes).map_err(io::Error::other)?;
        Ok(Self { controller: controller.into(), worker: worker.into() })
    }

    /// Reads a file, or for `-` the first line of standard input.
    pub fn read(path: &Path) -> io::Result<Self> {
        let (mut bytes, limit) = (Vec::new(), 2 * MOST_BYTES as u64);
        match path == Path::new("-") {
            true => io::stdin().lock().take(limit).read_until(b'\n', &mut bytes)?,
            false => File::open(path)?.take(limit).read_to_end(&mut bytes)?,
        };
        Self::new(&bytes)
    }

    /// The text of a new one, on one line.
    pub fn invent() -> io::Result<String> {
        let mut bytes = [0u8; 32];
        aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("no random bytes"))?;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub(crate) async fn connect(&self, tcp: TcpStream) -> io::Result<PrivateStream> {
        // The key says who the worker is, and an address is not sent as a name would be.
        let name = ServerName::from(tcp.peer_addr()?.ip());
        let connector = TlsConnector::from(self.controller.clone());
        let tls =
            connector.connect(name, stream::buffered(tcp)).await.map_err(|error| {
                match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(_)) => io::ErrorKind::InvalidData.into(),
                    _ => io::Error::other(format!(
                        "it took no secret, so it may lack --secret-file ({error})"
                    )),
                }
            })?;
        Ok(PrivateStream::new(tls.into()))
    }

    async fn accept(&self, tcp: TcpStream) -> io::Result<PrivateStream> {
        tcp.set_nodelay(true)?;
        let tls = TlsAcceptor::from(self.worker.clone()).accept(stream::buffered(tcp)).await?;
        Ok(PrivateStream::new(tls.into()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

#[cfg(test)]
mod tests;
