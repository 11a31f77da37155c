//! Reads a server's memory around each unload, and its queue and KV cache all the while.

use std::time::Duration;

use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Server;
use crate::{
    links::servers::{
        http::{
            client::Client,
            gauges::{Gauges, read_page},
        },
        openai::{
            catalog::Flavour,
            metrics::{is_known, queue_reading},
        },
    },
    types::{Gauge, GaugeError, LinkFailure, Notice, QueueReading, Readings, Time},
};

/// vLLM writes its page on the thread that sends its tokens.
const READ_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Watch {
    gauges: Gauges,
    next_reading: Mutex<Time>,
}

impl Watch {
    pub fn new(gauges: Gauges) -> Self {
        Self { gauges, next_reading: Mutex::default() }
    }
}

impl Server {
    /// Refuses a source that cannot be read.
    pub(super) async fn begin_watching(&self) -> Result<(), LinkFailure> {
        let unwatched = |problem| LinkFailure::Refused(format!("cannot be watched: {problem}"));
        if let Some(page) = &self.watch.gauges.page {
            let text = self.metrics(page).await.map_err(unwatched)?;
            let is_router = self.catalog.identity().flavour == Flavour::LlamaRouter;
            match queue_reading(&text) {
                reading if reading != QueueReading::default() => {
                    self.notices.lock().push(Notice::QueueReading(reading))
                }
                _ if is_router || is_known(&text) => {}
                _ if text.contains(Gauge::Process.name()) => self.note(
                    "a metrics page has no queue or KV cache, and the memory of only one process, so it is not used",
                ),
                _ => {
                    return Err(unwatched(GaugeError::Page(
                        "is none of vLLM's, SGLang's, llama.cpp's, TensorRT-LLM's and Dynamo's"
                            .into(),
                    )));
                }
            }
        }
        self.read_memory().await.transpose().map(drop).map_err(unwatched)
    }

    /// `None` without `--pid`. The memory on a metrics page is only that of the process in front.
    pub(super) async fn read_memory(&self) -> Option<Result<Readings, GaugeError>> {
        let tree = Some(self.watch.gauges.tree.clone()?);
        Some(Gauges { page: None, tree }.read(false).await)
    }

    pub(super) async fn read_queue(&self) {
        let Some(page) = &self.watch.gauges.page else { return };
        if self.now() < *self.watch.next_reading.lock() {
            return;
        }
        *self.watch.next_reading.lock() = self.now() + READ_EVERY;
        match self.metrics(page).await.map(|text| queue_reading(&text)) {
            Ok(reading) if reading == QueueReading::default() => {}
            Ok(reading) => self.notices.lock().push(Notice::QueueReading(reading)),
            Err(problem) => self.note(format!("a reading of a server was missed: {problem}")),
        }
    }

    /// llama.cpp's router has a page for each model, and would load one to show it.
    async fn metrics(&self, page: &Client) -> Result<String, GaugeError> {
        if self.catalog.identity().flavour != Flavour::LlamaRouter {
            return read_page(page, "").await;
        }
        let (states, mut pages) = (self.catalog.states().await.unwrap_or_default(), String::new());
        for (name, _) in states.iter().filter(|(_, listed)| listed.is_loaded()) {
            let query =
                format!("?model={}&autoload=false", utf8_percent_encode(name, NON_ALPHANUMERIC));
            match read_page(page, &query).await {
                Ok(text) => pages.extend([&*text, "\n"]),
                // It may be on its way out.
                Err(_) if !self.touched.lock().is_empty() => {}
                Err(problem) => return Err(problem),
            }
        }
        Ok(pages)
    }
}
