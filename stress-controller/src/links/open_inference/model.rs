//! One model on one server: what to send it, and what the server has counted for it.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use hyper::Uri;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use super::{
    repository::model_path,
    tensors::{Recipe, Tensor},
};
use crate::{
    links::http::client::{Body, Client, HttpError},
    types::Counted,
};

/// Requests that are built already, for all the models that are alike.
pub(super) type RequestCache = Mutex<HashMap<Recipe, Weak<[Body]>>>;

#[derive(Default)]
struct Prepared {
    /// From its metadata: its inputs, and whether their first dimension is the batch.
    inputs: Option<(Vec<Tensor>, Option<bool>)>,
    /// By batch size.
    requests: HashMap<u32, Arc<[Body]>>,
}

pub(super) struct Model {
    pub name: String,
    pub infer_uri: Result<Uri, HttpError>,
    samples: Option<Arc<[Body]>>,
    prepared: Mutex<Prepared>,
    /// As its metadata declares them.
    pub outputs: parking_lot::Mutex<Vec<Tensor>>,
    sent: AtomicUsize,
    /// Since it was loaded.
    pub has_served: AtomicBool,
    /// Since its counters were read.
    pub has_news: AtomicBool,
    counters: Mutex<Option<Counted>>,
    lacks_counters: AtomicBool,
}

impl Model {
    pub fn new(client: &Client, name: &str, samples: &[bytes::Bytes]) -> Self {
        Self {
            name: name.into(),
            infer_uri: client.uri(&model_path(name, "/infer")),
            samples: (!samples.is_empty())
                .then(|| samples.iter().cloned().map(Body::json).collect()),
            prepared: Mutex::default(),
            outputs: Default::default(),
            sent: AtomicUsize::new(0),
            has_served: AtomicBool::new(false),
            has_news: AtomicBool::new(false),
            counters: Mutex::default(),
            lacks_counters: AtomicBool::new(false),
        }
    }

    /// Reads its tensors, which a reload may have changed. Only Triton has a configuration.
    pub async fn describe(&self, client: &Client, has_config: bool) -> Result<(), HttpError> {
        #[derive(Deserialize)]
        struct Metadata {
            inputs: Option<Vec<Tensor>>,
            #[serde(default)]
            outputs: Value,
        }
        let Metadata { inputs, outputs } = client.get_json(&model_path(&self.name, "")).await?;
        *self.outputs.lock() = serde_json::from_value(outputs).unwrap_or_default();
        let mut batches = None;
        if has_config {
            let config = client.get_json::<Value>(&model_path(&self.name, "/config")).await;
            batches = config.ok().and_then(|config| Some(config["max_batch_size"].as_u64()? > 0));
        }
        let inputs = Some((inputs.unwrap_or_default(), batches));
        let mut prepared = self.prepared.lock().await;
        if prepared.inputs != inputs {
            *prepared = Prepared { inputs, requests: HashMap::new() };
        }
        Ok(())
    }

    pub async fn is_described(&self) -> bool {
        self.prepared.lock().await.inputs.is_some()
    }

    /// Its [`requests`](Self::requests), if they can be had without waiting.
    pub fn built_requests(&self, batch: u32) -> Option<Arc<[Body]>> {
        self.samples
            .clone()
            .or_else(|| self.prepared.try_lock().ok()?.requests.get(&batch).cloned())
    }

    /// `recipe` lacks only what comes from the metadata.
    pub async fn requests(
        &self,
        recipe: Recipe,
        cache: &RequestCache,
    ) -> Result<Arc<[Body]>, HttpError> {
        let (mut prepared, batch) = (self.prepared.lock().await, recipe.batch);
        if let Some(requests) = self.samples.as_ref().or(prepared.requests.get(&batch)) {
            return Ok(requests.clone());
        }
        let (inputs, batches) = prepared.inputs.clone().unwrap_or_default();
        let (recipe, mut cache) = (Recipe { inputs, batches, ..recipe }, cache.lock().await);
        let requests = match cache.get(&recipe).and_then(Weak::upgrade) {
            Some(requests) => requests,
            None => {
                // Megabytes of them would hold up the results of other models.
                let copy = recipe.clone();
                let built = tokio::task::spawn_blocking(move || copy.requests()).await;
                built.map_err(|error| HttpError::Unfit(error.to_string()))??.into()
            }
        };
        cache.retain(|_, requests| requests.strong_count() > 0);
        cache.insert(recipe, Arc::downgrade(&requests));
        prepared.requests.insert(batch, requests.clone());
        Ok(requests)
    }

    /// Which of its requests goes next.
    pub fn turn(&self, of: usize) -> usize {
        self.sent.fetch_add(1, Relaxed) % of
    }

    /// What the server has counted since this was last called, if it counts at all.
    pub async fn read_counters(&self, client: &Client) -> Option<Counted> {
        if self.lacks_counters.load(Relaxed) {
            return None;
        }
        let mut last = self.counters.lock().await;
        let statistics = client.get_json::<Value>(&model_path(&self.name, "/stats")).await;
        self.lacks_counters
            .store(statistics.as_ref().is_err_and(HttpError::is_unsupported), Relaxed);
        let now = total(&statistics.ok()?)?;
        now.since(&last.replace(now)?)
    }
}

/// Over all the model's versions.
fn total(statistics: &Value) -> Option<Counted> {
    let mut total = Counted::default();
    for version in statistics["model_stats"].as_array()? {
        let ns = |of: &Value, part: &str| of[part]["ns"].as_f64().unwrap_or(0.0);
        let requests = &version["inference_stats"];
        total.count = total.count.checked_add(requests["compute_infer"]["count"].as_u64()?)?;
        let parts = ["queue", "compute_input", "compute_infer", "compute_output"];
        for (sum, part) in total.parts_ns.iter_mut().zip(parts) {
            *sum += ns(requests, part);
        }
        // Every request in a dynamic batch is charged the whole batch's time, so those overlap.
        total.busy_ns += match version["batch_stats"].as_array() {
            Some(batches) if !batches.is_empty() => {
                batches.iter().map(|batch| ns(batch, "compute_infer")).sum()
            }
            _ => ns(requests, "compute_infer"),
        };
    }
    Some(total)
}
