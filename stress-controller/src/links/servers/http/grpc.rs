//! Unary gRPC calls to one server, which share one HTTP/2 connection.
//!
//! It is on `h2` itself, so that a request which is encoded once is sent without being copied.

use std::future::poll_fn;

use bytes::{BufMut, Bytes, BytesMut};
use h2::{Reason, client::SendRequest};
use hyper::{
    HeaderMap, Method, Request, Uri,
    header::{CONTENT_TYPE, HOST, HeaderValue, TE},
};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tower_service::Service;

use super::{
    client::{Client, HttpError, transport},
    connections::{Connector, Failure, MAX_RESPONSE_BYTES},
};
use crate::types::Endpoint;

/// Whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// Below this, a copy costs less than a second frame.
const COPIED_BYTES: usize = 8 << 10;
/// So that a large response is not held up by flow control.
const WINDOW_BYTES: u32 = 64 << 20;
/// Of a call that the server says it never began.
const RETRIES: u32 = 4;

struct Connection {
    requests: SendRequest<Bytes>,
    pump: AbortOnDropHandle<()>,
}

pub(crate) struct Channel {
    connector: Connector,
    url: String,
    /// What comes before a method's path.
    base: String,
    headers: HeaderMap,
    connection: Mutex<Option<Connection>>,
}

impl Channel {
    pub fn new(connector: &Connector, endpoint: &Endpoint, client: &Client) -> Self {
        let mut headers = client.headers.map.clone();
        let host = headers.remove(HOST);
        let host = host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or_default();
        let scheme = if endpoint.is_secure() { "https" } else { "http" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(TE, HeaderValue::from_static("trailers"));
        Self {
            connector: connector.clone(),
            url: endpoint.url(),
            base: format!("{scheme}://{host}{}", endpoint.path()),
            headers,
            connection: Mutex::default(),
        }
    }

    pub fn uri(&self, method: &str) -> Result<Uri, HttpError> {
        Uri::try_from(format!("{}{method}", self.base))
            .map_err(|_| HttpError::Unfit("its URL cannot be used".into()))
    }

    /// The message is `head` and then `rest`, since protobuf merges what is joined.
    pub async fn call(
        &self,
        client: &Client,
        uri: Uri,
        head: &[u8],
        rest: Bytes,
    ) -> Result<Bytes, HttpError> {
        let mut retries = 0..RETRIES;
        let exchanged = loop {
            match self.exchange(uri.clone(), head, &rest).await {
                Err(error) if was_not_begun(&error) && retries.next().is_some() => {}
                exchanged => break exchanged,
            }
        };
        let (response, mut body) = exchanged.map_err(|error| transport(&*error))?;
        let header = |name| response.headers.get(name).map(HeaderValue::as_bytes);
        let malformed = |flaw: &str| Err(HttpError::Malformed(format!("its response {flaw}")));
        match header("grpc-status").and_then(|code| str::from_utf8(code).ok()?.parse().ok()) {
            Some(0) => {}
            Some(code) => {
                let text = percent_decode(header("grpc-message").unwrap_or_default());
                return Err(HttpError::Grpc(code, client.fit_to_show(&text.decode_utf8_lossy())));
            }
            // A gateway may answer for itself.
            None if !response.status.is_success() => {
                return Err(HttpError::Status(response.status, client.complaint(&body)));
            }
            None => return malformed("has no gRPC status"),
        }
        match body.split_first_chunk::<PREFIX_BYTES>() {
            Some((&[0, ref length @ ..], message))
                if u32::from_be_bytes(*length) as usize == message.len() =>
            {
                Ok(body.split_off(PREFIX_BYTES))
            }
            _ => malformed("is not one uncompressed gRPC message"),
        }
    }

    /// The response's trailers join its headers.
    async fn exchange(
        &self,
        uri: Uri,
        head: &[u8],
        rest: &Bytes,
    ) -> Result<(hyper::http::response::Parts, Bytes), Failure> {
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri);
        *request.headers_mut() = self.headers.clone();
        let (copied, apart) =
            if rest.len() < COPIED_BYTES { (&rest[..], None) } else { (&[][..], Some(rest)) };
        let mut first = BytesMut::with_capacity(PREFIX_BYTES + head.len() + copied.len());
        first.put_u8(0);
        first.put_u32((head.len() + rest.len()).try_into()?);
        first.put_slice(head);
        first.put_slice(copied);

        let (response, mut sending) = self.ready().await?.send_request(request, false)?;
        // If the server has ended the stream, the response says why.
        let _ = sending.send_data(first.freeze(), apart.is_none());
        let _ = apart.map(|rest| sending.send_data(rest.clone(), true));

        let (mut response, mut stream) = response.await?.into_parts();
        let mut body = Vec::new();
        while let Some(chunk) = stream.data().await.transpose()? {
            if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
                return Err("the response is over 256 MiB".into());
            }
            stream.flow_control().release_capacity(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        if !response.headers.contains_key("grpc-status") {
            response.headers = stream.trailers().await?.unwrap_or_default();
        }
        Ok((response, body.into()))
    }

    /// Connects anew if the server has closed the connection, or asked for no more calls on it.
    async fn ready(&self) -> Result<SendRequest<Bytes>, Failure> {
        let mut connection = self.connection.lock().await;
        if let Some(Connection { requests, pump }) = &*connection
            && !pump.is_finished()
            && let Ok(requests) = requests.clone().ready().await
        {
            return Ok(requests);
        }
        // Its calls may still end well, and it closes after the last.
        connection.take().into_iter().for_each(|old| drop(old.pump.detach()));
        Ok(connection.insert(Box::pin(self.open()).await?).requests.clone())
    }

    async fn open(&self) -> Result<Connection, Failure> {
        let mut connector = self.connector.clone();
        poll_fn(|cx| connector.poll_ready(cx)).await?;
        let stream = TokioIo::new(connector.call(self.url.parse()?).await?);
        let (requests, pump) = h2::client::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .enable_push(false)
            .handshake(stream)
            .await?;
        // An error also reaches the calls that it ends.
        let pump = AbortOnDropHandle::new(tokio::spawn(async { drop(pump.await) }));
        Ok(Connection { requests, pump })
    }
}

/// Gateways retire connections, and hand back the calls that crossed with their notice.
fn was_not_begun(error: &Failure) -> bool {
    error.downcast_ref::<h2::Error>().is_some_and(|error| match error.reason() {
        Some(Reason::NO_ERROR) => error.is_go_away(),
        reason => reason == Some(Reason::REFUSED_STREAM),
    })
}
