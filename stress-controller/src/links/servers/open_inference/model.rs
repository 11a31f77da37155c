//! One model on one server: what to send it, and what the server has counted for it.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use super::{
    api::{Api, Call, Route, Target},
    config::{Quirks, is_optional},
    repository::Repository,
    tensors::{Built, ModelShape, Recipe, Tensor},
};
use crate::{
    links::servers::http::client::HttpError,
    types::{Cache, Counted},
};

/// Requests that are built already, for all the models that are alike.
pub(super) type RequestCache = Mutex<HashMap<Recipe, Weak<[Built]>>>;

#[derive(Default)]
struct Prepared {
    shape: Option<ModelShape>,
    /// By batch size.
    requests: HashMap<u32, Arc<[Built]>>,
}

#[derive(Default)]
pub(super) struct Model {
    /// As the run spells it, with any version.
    pub name: String,
    target: OnceLock<Target>,
    route: OnceLock<Result<Route, HttpError>>,
    prepared: Mutex<Prepared>,
    quirks: parking_lot::Mutex<Quirks>,
    /// As its metadata declares them.
    pub outputs: parking_lot::Mutex<Vec<Tensor>>,
    sent: AtomicUsize,
    /// The policy has it loaded, or is loading it.
    pub is_held: AtomicBool,
    /// Since it was loaded.
    pub has_served: AtomicBool,
    /// Since its counters were read.
    pub has_changes: AtomicBool,
    counters: Mutex<Option<Counted>>,
    lacks_counters: AtomicBool,
    has_own_cache: AtomicBool,
    has_samples: AtomicBool,
}

impl Model {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Default::default() }
    }

    /// The first that it is given holds for the whole run.
    pub fn aim_at(&self, target: Target) -> &Target {
        self.target.get_or_init(|| target)
    }

    pub fn target(&self) -> &Target {
        self.target.get_or_init(|| Target::whole(&self.name))
    }

    pub fn route(&self, api: &Api) -> Result<&Route, HttpError> {
        self.route.get_or_init(|| api.route(self.target())).as_ref().map_err(Clone::clone)
    }

    pub fn quirks(&self) -> Quirks {
        *self.quirks.lock()
    }

    /// Reads its tensors, which a reload may have changed. Its parts must have been read.
    pub async fn describe(&self, repository: &Repository) -> Result<(), HttpError> {
        #[derive(Deserialize)]
        struct Metadata {
            inputs: Option<Vec<Tensor>>,
            #[serde(default)]
            outputs: Value,
        }
        let name = &self.target().name;
        let Metadata { inputs, outputs } =
            repository.api.ask(Call::Metadata(self.target())).await?;
        *self.outputs.lock() = serde_json::from_value(outputs).unwrap_or_default();
        let (config, mut inputs) =
            (repository.config(name).unwrap_or_default(), inputs.unwrap_or_default());
        // A request needs at least one.
        if !inputs.iter().all(|input| is_optional(&config, &input.name)) {
            inputs.retain(|input| !is_optional(&config, &input.name));
        }
        let batches = config["max_batch_size"].as_u64().map(|most| most > 0);
        let shape = ModelShape { inputs, batches, quirks: repository.quirks(name) };
        *self.quirks.lock() = shape.quirks;
        self.has_own_cache.store(Quirks::of([&*config]).is_cached, Relaxed);
        let mut prepared = self.prepared.lock().await;
        if prepared.shape.as_ref() != Some(&shape) {
            *prepared = Prepared { shape: Some(shape), requests: HashMap::new() };
        }
        Ok(())
    }

    pub async fn is_described(&self) -> bool {
        self.prepared.lock().await.shape.is_some()
    }

    /// Its [`requests`](Self::requests), if they can be had without waiting.
    pub fn built_requests(&self, batch: u32) -> Option<Arc<[Built]>> {
        self.prepared.try_lock().ok()?.requests.get(&batch).cloned()
    }

    /// `recipe` lacks only the model's shape.
    pub async fn requests(
        &self,
        recipe: Recipe,
        cache: &RequestCache,
    ) -> Result<Arc<[Built]>, HttpError> {
        let (mut prepared, batch) = (self.prepared.lock().await, recipe.batch);
        if let Some(requests) = prepared.requests.get(&batch) {
            return Ok(requests.clone());
        }
        self.has_samples.store(!recipe.samples.is_empty(), Relaxed);
        // Samples are the same at any batch size, so they are built once.
        let size = if recipe.samples.is_empty() { batch } else { 1 };
        let recipe =
            Recipe { shape: prepared.shape.clone().unwrap_or_default(), batch: size, ..recipe };
        let mut cache = cache.lock().await;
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

    fn cache(&self) -> Cache {
        match self.quirks().is_cached {
            false => Cache::None,
            true if self.has_own_cache.load(Relaxed) => Cache::Own,
            true if self.has_samples.load(Relaxed) => Cache::InStepWithRepeats,
            true => Cache::InStep,
        }
    }

    /// What the server has counted since this was last called, if it counts at all. A cache is
    /// reported even so, since a model behind one may run so little that nothing is counted.
    pub async fn read_counters(&self, api: &Api) -> Option<Counted> {
        let (counted, cache) = (self.counted_since(api).await, self.cache());
        let counted = counted.or_else(|| (cache != Cache::None).then(Counted::default))?;
        Some(Counted { cache, ..counted })
    }

    async fn counted_since(&self, api: &Api) -> Option<Counted> {
        if self.lacks_counters.load(Relaxed) {
            return None;
        }
        let mut last = self.counters.lock().await;
        let statistics = api.ask_once(Call::Statistics(self.target())).await;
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
        let hits = requests["cache_hit"]["count"].as_u64().unwrap_or(0);
        total.cache_hits = total.cache_hits.checked_add(hits)?;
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
