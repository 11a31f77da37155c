//! Serves `/metrics`, from a thread of its own.

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use stress_launch::Failure;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};

use super::{board::SharedBoard, metrics};
use crate::{console::progress_bar, terminal::say};

/// More wait their turn, so that clients cannot take the run's files or memory.
const MAX_CONNECTIONS: usize = 32;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const CONNECTION_LIMIT: Duration = Duration::from_secs(30);
/// Prometheus's default interval is a minute.
const LONGEST_SCRAPE_GAP: Duration = Duration::from_secs(65);
/// Prometheus sends it with each scrape. A person with `curl` will not be back on time.
const SCRAPER_HEADER: &str = "x-prometheus-scrape-timeout-seconds";
const TICK: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Scrapes {
    /// The last page, and the board's version then. A fleet's takes a while to make.
    page: Option<(u64, Bytes)>,
    last_at: Option<Instant>,
    has_sent_verdict: bool,
}

struct Site {
    board: SharedBoard,
    scrapes: Mutex<Scrapes>,
}

/// Some findings come only at the end. So when dropped, it waits for a scraper's next visit.
pub struct Exporter(Arc<Site>);

impl Exporter {
    pub fn start(address: &str, board: SharedBoard) -> Result<Self, Failure> {
        let exporter = Self(Arc::new(Site { board, scrapes: Mutex::default() }));
        exporter.listen(address).map(|()| exporter).map_err(|error| {
            Failure::could_not_start(format!("--prometheus: cannot listen on {address:?}: {error}"))
        })
    }

    fn listen(&self, address: &str) -> io::Result<()> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        say(format!("metrics are at http://{}/metrics", listener.local_addr()?));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let serve = self.0.clone().serve(listener);
        thread::Builder::new().name("metrics".into()).spawn(move || runtime.block_on(serve))?;
        Ok(())
    }

    fn is_awaited(&self) -> bool {
        let has_verdict = self.0.board.read().verdict.is_some();
        let scrapes = self.0.scrapes.lock();
        let is_due = scrapes.last_at.is_some_and(|at| at.elapsed() < LONGEST_SCRAPE_GAP);
        has_verdict && is_due && !scrapes.has_sent_verdict
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if self.is_awaited()
            && let Ok(mut interrupts) = Signals::new([SIGINT, SIGTERM])
        {
            let _spinner = progress_bar(None).with_message("waiting for Prometheus's last scrape");
            while self.is_awaited() && interrupts.pending().next().is_none() {
                thread::sleep(TICK);
            }
        }
    }
}

impl Site {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Such as when out of files, which would fail again at once.
                tokio::time::sleep(TICK).await;
                continue;
            };
            let site = self.clone();
            tokio::spawn(async move {
                let _ = tokio::time::timeout(CONNECTION_LIMIT, site.converse(stream)).await;
                drop(place);
            });
        }
    }

    async fn converse(&self, stream: TcpStream) {
        let has_verdict = AtomicBool::new(false);
        let answer = service_fn(|request| {
            if request.headers().contains_key(SCRAPER_HEADER) {
                self.scrapes.lock().last_at = Some(Instant::now());
                has_verdict.store(self.board.read().verdict.is_some(), Ordering::Relaxed);
            }
            std::future::ready(Ok::<_, Infallible>(self.respond(&request)))
        });
        // Without keep-alive, a connection's end shows that its page went out whole.
        let mut http = http1::Builder::new();
        http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(REQUEST_LIMIT);
        let is_sent = http.serve_connection(TokioIo::new(stream), answer).await.is_ok();
        self.scrapes.lock().has_sent_verdict |= is_sent && has_verdict.load(Ordering::Relaxed);
    }

    fn respond(&self, request: &Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, body) = match (request.uri().path(), request.method()) {
            ("/metrics", &Method::GET | &Method::HEAD) => match self.page() {
                Some(page) => (StatusCode::OK, page),
                None => (StatusCode::INTERNAL_SERVER_ERROR, Bytes::new()),
            },
            ("/metrics", _) => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
            _ => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into()),
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(CONTENT_TYPE));
        response
    }

    fn page(&self) -> Option<Bytes> {
        let version = self.board.read().version;
        let kept = self.scrapes.lock().page.take().filter(|(made_of, _)| *made_of == version);
        let page =
            kept.map(|it| it.1).or_else(|| Some(metrics::render(&self.board).ok()?.into()))?;
        self.scrapes.lock().page = Some((version, page.clone()));
        Some(page)
    }
}
