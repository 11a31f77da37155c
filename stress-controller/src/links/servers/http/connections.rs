//! One server's kept connections. A request drives its own, which saves the task, the channel
//! wake-ups and the lookups that hyper-util's pool spends on each.

use std::{
    collections::VecDeque,
    error::Error,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, Uri,
    body::{Body, Incoming},
    client::conn::http1,
};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use parking_lot::Mutex;
use tokio::time::Instant;
use tower_service::Service;

use super::client::{HttpError, transport};

/// Under the 5 s after which uvicorn closes a connection, so that none is reused as it closes.
const IDLE_FOR: Duration = Duration::from_secs(2);
/// For a stream, in place of hyper's 8 KiB, since thousands may be open. A response's head must fit,
/// so it is used only once the server's have been seen to take under half of it.
const SMALL_BUFFER_BYTES: usize = 2048;
pub(super) const MAX_RESPONSE_BYTES: usize = 256 << 20;

pub(crate) type Connector = HttpsConnector<HttpConnector>;
type Stream = <Connector as Service<Uri>>::Response;
pub(super) type Failure = Box<dyn Error + Send + Sync>;

/// Certificates are checked against the system's, or those that `SSL_CERT_FILE` names. `protocol`
/// is what TLS asks the server for.
pub(crate) fn connector(needs_tls: bool, protocol: &[u8]) -> io::Result<Connector> {
    let mut roots = rustls::RootCertStore::empty();
    if needs_tls {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(io::Error::other(
                "HTTPS needs certificates to trust: install ca-certificates, or set SSL_CERT_FILE",
            ));
        }
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tls.alpn_protocols = vec![protocol.into()];
    Ok((tcp, tls).into())
}

struct Connection {
    requests: http1::SendRequest<Full<Bytes>>,
    /// Moves the bytes while it is polled; `None` once it has closed.
    pump: Option<http1::Connection<Stream, Full<Bytes>>>,
}

impl Connection {
    fn pump(&mut self, cx: &mut Context<'_>) {
        // An error also reaches the request that it ends.
        if self.pump.as_mut().is_some_and(|pump| Pin::new(pump).poll(cx).is_ready()) {
            self.pump = None;
        }
    }

    /// The server may have closed it, or said something unasked, while it was idle.
    fn is_usable(&mut self) -> bool {
        self.pump(&mut Context::from_waker(Waker::noop()));
        self.pump.is_some() && self.requests.is_ready()
    }

    async fn pumping<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.pump(cx);
            work.as_mut().poll(cx)
        })
        .await
    }
}

/// A body that is read as it comes. Dropping it before its end closes the connection.
pub(crate) struct Arriving<'a> {
    home: &'a Connections,
    connection: Option<Box<Connection>>,
    body: Incoming,
}

impl Arriving<'_> {
    /// `None` at its end.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, HttpError>> {
        self.connection.iter_mut().for_each(|connection| connection.pump(cx));
        // Only the pump fills the body, so there is nothing else to be woken by.
        let frame = Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()));
        let frame = ready!(frame).transpose().map_err(|error| transport(&error))?;
        if frame.is_none() && self.home.reuses.load(Relaxed) {
            self.home.idle.lock().extend(self.connection.take().map(|it| (it, Instant::now())));
        }
        Poll::Ready(Ok(frame.map(|frame| frame.into_data().unwrap_or_default())))
    }
}

pub(crate) struct Connections {
    connector: Connector,
    url: String,
    /// Each with the time of its last use, the latest at the back.
    idle: Mutex<VecDeque<(Box<Connection>, Instant)>>,
    /// Whether a connection is kept after a body that was read as it came.
    reuses: AtomicBool,
    has_small_heads: AtomicBool,
}

impl Connections {
    pub fn new(connector: &Connector, url: String) -> Self {
        Self {
            connector: connector.clone(),
            url,
            idle: Mutex::default(),
            reuses: true.into(),
            has_small_heads: false.into(),
        }
    }

    /// A connection is kept only if its exchange ran to the end.
    pub async fn exchange(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Bytes>, Failure> {
        let mut connection = match self.reuse() {
            Some(connection) => connection,
            None => Box::pin(self.open(None)).await?,
        };
        let response = connection.requests.send_request(request);
        let (head, body) = connection.pumping(response).await?.into_parts();
        let body = connection.pumping(Limited::new(body, MAX_RESPONSE_BYTES).collect()).await?;
        self.idle.lock().push_back((connection, Instant::now()));
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    /// Some servers close a connection after a stream, though they said that they would keep it. So
    /// the first kept one that fails is taken for that, and none is kept from then on.
    pub async fn begin(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Arriving<'_>>, Failure> {
        let mut kept = self.reuses.load(Relaxed).then(|| self.reuse()).flatten();
        loop {
            let was_kept = kept.is_some();
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => {
                    self.open(self.has_small_heads.load(Relaxed).then_some(SMALL_BUFFER_BYTES))
                        .await?
                }
            };
            let response = connection.requests.send_request(request.clone());
            match connection.pumping(response).await {
                Err(_) if was_kept => self.stop_reusing(),
                response => {
                    let (connection, response) = (Some(connection), response?);
                    let lines = response.headers().iter();
                    let bytes: usize =
                        lines.map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
                    self.has_small_heads.store(bytes < SMALL_BUFFER_BYTES / 2, Relaxed);
                    return Ok(response.map(|body| Arriving { home: self, connection, body }));
                }
            }
        }
    }

    pub fn stop_reusing(&self) {
        self.reuses.store(false, Relaxed);
        self.idle.lock().clear();
    }

    fn reuse(&self) -> Option<Box<Connection>> {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        while idle.pop_front_if(|(_, used)| now - *used > IDLE_FOR).is_some() {}
        std::iter::from_fn(|| idle.pop_back())
            .find_map(|(mut connection, _)| connection.is_usable().then_some(connection))
    }

    async fn open(&self, buffer_bytes: Option<usize>) -> Result<Box<Connection>, Failure> {
        let mut connector = self.connector.clone();
        poll_fn(|cx| connector.poll_ready(cx)).await?;
        let stream = connector.call(self.url.parse()?).await?;
        let mut builder = http1::Builder::new();
        let (requests, pump) = builder.read_buf_exact_size(buffer_bytes).handshake(stream).await?;
        Ok(Box::new(Connection { requests, pump: Some(pump) }))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    /// Gives these responses on each connection in turn, and then closes it.
    async fn served(script: &'static [&'static [&'static str]]) -> Connections {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            for &responses in script {
                let (incoming, mut outgoing) = listener.accept().await.unwrap().0.into_split();
                let mut lines = BufReader::new(incoming).lines();
                for response in responses {
                    while !lines.next_line().await.unwrap().unwrap().is_empty() {}
                    let response = format!("HTTP/1.1 200 OK\r\n{response}");
                    outgoing.write_all(response.as_bytes()).await.unwrap();
                }
            }
        });
        Connections::new(&connector(false, b"http/1.1").unwrap(), url)
    }

    async fn get(connections: &Connections) -> Option<Bytes> {
        let exchange = connections.exchange(Request::default());
        let response = tokio::time::timeout(Duration::from_secs(60), exchange).await.unwrap();
        response.ok().map(Response::into_body)
    }

    #[tokio::test]
    async fn a_connection_is_reused_until_the_server_ends_it() {
        let connections = served(&[
            &[
                "content-length: 1\r\n\r\na",
                "content-length: 0\r\n\r\n",
                "transfer-encoding: chunked\r\n\r\n1\r\nb\r\n1\r\nc\r\n0\r\n\r\n",
                "connection: close\r\ncontent-length: 1\r\n\r\nd",
            ],
            &["\r\nuntil the end"],
            &["content-length: 1\r\n\r\ne and what nobody asked for"],
            &["content-length: 9\r\n\r\ncut"],
            &["content-length: 1\r\n\r\nf"],
        ])
        .await;
        for body in ["a", "", "bc", "d", "until the end", "e"] {
            assert_eq!(get(&connections).await.unwrap(), body);
        }
        assert_eq!(get(&connections).await, None);
        assert_eq!(get(&connections).await.unwrap(), "f");
    }

    #[tokio::test]
    async fn one_that_was_closed_while_idle_is_replaced() {
        const ONCE: &[&str] = &["content-length: 1\r\n\r\na"];
        let connections = served(&[ONCE, ONCE]).await;
        assert_eq!(get(&connections).await.unwrap(), "a");
        // Until the server's goodbye has reached the kept connection, however long that takes.
        let has_closed = |cx: &mut Context<'_>| {
            let (connection, _) = &mut connections.idle.lock()[0];
            connection.pump(cx);
            if connection.pump.is_none() { Poll::Ready(()) } else { Poll::Pending }
        };
        poll_fn(has_closed).await;
        assert_eq!(get(&connections).await.unwrap(), "a");
    }
}
