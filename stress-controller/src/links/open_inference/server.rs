//! Carries out the engine's orders on one server.

mod restore;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clockwork_proto::{ActionKind, Status};
use tokio::sync::Semaphore;

use super::{
    MAX_CONNECTIONS,
    model::{Model, RequestCache},
    outputs::Outputs,
    repository::{Index, Repository, State},
    tensors::Recipe,
};
use crate::{
    links::http::{
        Backend, Connected, Servers,
        client::{Body, HttpError},
        gauges::Gauges,
    },
    settings::Settings,
    types::{
        Answer, Counted, Ending, Extras, Inventory, Job, LinkFailure, ListedGpu, Observation,
        Order, Task,
    },
};

#[derive(Default)]
struct Abilities {
    loads: AtomicBool,
    binary_tensors: AtomicBool,
    config: AtomicBool,
}

pub(super) struct Server {
    pub repository: Arc<Repository>,
    models: Vec<Model>,
    gauges: Gauges,
    settings: Arc<Settings>,
    options: Servers,
    cache: Arc<RequestCache>,
    abilities: Abilities,
    facts: parking_lot::Mutex<Vec<(String, String)>>,
    connections: Semaphore,
    has_connected: AtomicBool,
    has_sent_infers: AtomicBool,
}

/// A server that is starting, or a gateway whose server is, may do better soon.
pub(super) fn link_failure(error: &HttpError) -> LinkFailure {
    if error.is_denied() {
        LinkFailure::Refused(format!("wants a bearer token that it accepts: {error}"))
    } else if error.is_unsupported() || matches!(error, HttpError::Malformed(_)) {
        LinkFailure::Refused(format!("does not speak the Open Inference Protocol: {error}"))
    } else {
        LinkFailure::Closed(error.to_string())
    }
}

impl Server {
    pub fn new(
        repository: Arc<Repository>,
        gauges: Gauges,
        settings: Arc<Settings>,
        options: Servers,
        cache: Arc<RequestCache>,
    ) -> Self {
        let model = |name| Model::new(&repository.client, name, options.samples.of(name));
        Self {
            models: settings.models.iter().map(|spec| model(&spec.path)).collect(),
            repository,
            gauges,
            settings,
            options,
            cache,
            abilities: Abilities::default(),
            facts: Default::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            has_connected: AtomicBool::new(false),
            has_sent_infers: AtomicBool::new(false),
        }
    }

    async fn describe(&self, model: &Model) -> Result<(), HttpError> {
        model.describe(&self.repository.client, self.abilities.config.load(Relaxed)).await
    }

    async fn adopt(&self, model: &Model) -> Result<(), HttpError> {
        self.describe(model).await?;
        self.prepare(model).await
    }

    /// Does what the first Infer should not wait for. A reload may or may not reset the counters.
    async fn prepare(&self, model: &Model) -> Result<(), HttpError> {
        model.read_counters(&self.repository.client).await;
        self.requests(model, self.settings.batch).await.map(drop)
    }

    async fn requests(&self, model: &Model, batch: u32) -> Result<Arc<[Body]>, HttpError> {
        if !model.is_described().await {
            self.describe(model).await?;
        }
        let recipe = Recipe {
            inputs: Vec::new(),
            batches: None,
            is_binary: self.abilities.binary_tensors.load(Relaxed),
            batch,
            dim_size: self.options.dim_size,
            seed: self.settings.seed,
        };
        model.requests(recipe, &self.cache).await
    }

    /// MLServer reads its disk for the index and serves nothing meanwhile, so it is not asked idly.
    async fn inventory(&self, wants_index: bool) -> Result<Ending, HttpError> {
        let index = if wants_index {
            self.repository.index().await?
        } else {
            self.repository.client.get("/v2").await.map(|_| Index::new())?
        };
        let is_loaded = |(model, _): &(&Model, _)| index.get(&model.name) == Some(&State::Ready);
        let resident = self.models.iter().zip(0..).filter(is_loaded).map(|(_, id)| id).collect();
        let gpu = ListedGpu { resident, facts: self.facts.lock().clone(), ..Default::default() };
        let names = self.models.iter().map(|model| model.name.clone());
        Ok(Ending::Described(Box::new(Inventory::of_server(gpu, names, self.settings.batch))))
    }

    async fn infer(
        &self,
        model: &Model,
        infer: &Job,
        extras: &mut Option<Box<Extras>>,
    ) -> Result<Ending, HttpError> {
        self.has_sent_infers.store(true, Relaxed);
        let (turn, request) = if infer.input.is_empty() {
            let requests = match model.built_requests(infer.batch) {
                Some(requests) => requests,
                None => Box::pin(self.requests(model, infer.batch)).await?,
            };
            let turn = model.turn(requests.len());
            (u8::try_from(turn).ok(), requests[turn].clone())
        } else {
            (None, Body::json(infer.input.clone()))
        };
        let client = &self.repository.client;
        let _connection = self.connections.acquire().await;
        model.has_served.store(true, Relaxed);
        let response = client.send(model.infer_uri.clone()?, Some(request)).await?;
        model.has_news.store(true, Relaxed);
        let outputs = Outputs::read(&response)?;
        if let (Some(turn), Some(verify)) = (turn, &self.settings.verify) {
            let digest = outputs.digest(turn, verify.tolerance.is_some(), &model.outputs.lock())?;
            extras.get_or_insert_default().digest = Some(digest);
        }
        Ok(Ending::Done(Observation { output: response.bytes, ..Default::default() }))
    }

    async fn load(&self, model: &Model, extras: &mut Extras) -> Result<(), HttpError> {
        model.has_served.store(false, Relaxed);
        self.repository.load(&model.name).await?;
        // A server may answer before it has finished.
        if self.describe(model).await.is_err() {
            self.repository.settled(&model.name).await?;
            self.describe(model).await?;
        }
        let loaded = Instant::now();
        // The Infers will say what is wrong, if there are any.
        let _ = self.prepare(model).await;
        extras.overhead = loaded.elapsed();
        Ok(())
    }

    async fn unload(&self, model: &Model, extras: &mut Extras) -> Result<(), HttpError> {
        let began = Instant::now();
        extras.counted = self.counted(model).await;
        let before = self.gauges.read(true).await;
        extras.overhead = began.elapsed();
        self.repository.unload(&model.name).await?;
        if self.gauges.are_given() {
            let unloaded = Instant::now();
            let after = self.gauges.read(true).await;
            extras.memory = Some(before.and_then(|before| Ok([before, after?])));
            extras.overhead += unloaded.elapsed();
        }
        Ok(())
    }

    async fn counted(&self, model: &Model) -> Option<Counted> {
        if !model.has_news.swap(false, Relaxed) {
            return None;
        }
        let reading = model.read_counters(&self.repository.client);
        tokio::time::timeout(self.settings.timeout, reading).await.ok()?
    }
}

impl Backend for Server {
    async fn connect(&self) -> Result<Connected, LinkFailure> {
        let (may_load, client) = (self.options.may_load, &self.repository.client);
        let survey =
            self.repository.survey(may_load).await.map_err(|error| link_failure(&error))?;
        let (about, can_load) = (&survey.about, may_load && survey.refusal.is_none());
        self.abilities.loads.store(can_load, Relaxed);
        self.abilities.binary_tensors.store(about.has("binary_tensor_data"), Relaxed);
        self.abilities.config.store(about.has("model_configuration"), Relaxed);
        let fact = |(key, value): (&str, &String)| (key.into(), client.fit_to_show(value));
        *self.facts.lock() = [("name", &about.name), ("version", &about.version)].map(fact).into();

        let is_first = !self.has_connected.load(Relaxed);
        for model in &self.models {
            let (name, state) = (&model.name, survey.index.get(&model.name));
            let problem = match state {
                Some(State::Ready) => match self.adopt(model).await {
                    Err(HttpError::Unfit(_)) if !self.settings.send_inputs => continue,
                    Err(error @ HttpError::Transport(_)) => return Err(link_failure(&error)),
                    Err(error) => {
                        client.fit_to_show(&format!("cannot be sent Infers for {name:?}: {error}"))
                    }
                    Ok(()) => continue,
                },
                Some(State::Changing) => {
                    return Err(LinkFailure::Closed(format!("{name:?} is loading or unloading")));
                }
                // Some servers drop a model from their index on unloading it.
                _ if can_load && (state.is_some() || !is_first) => continue,
                Some(State::Gone) => {
                    let reason = survey.refusal.as_deref().unwrap_or("loading is not allowed");
                    format!("has not loaded model {name:?}, and cannot be made to: {reason}")
                }
                None => unknown(name, &survey.index),
            };
            return Err(LinkFailure::Refused(problem));
        }
        if is_first {
            let unwatched = |problem| format!("cannot have its memory watched: {problem}");
            self.gauges.read(false).await.map_err(unwatched).map_err(LinkFailure::Refused)?;
        }
        self.has_connected.store(true, Relaxed);

        let mut notes = Vec::new();
        if let Some(refusal) = survey.refusal {
            notes.push(format!(
                "a server does not load and unload, so it gets Infers only (Triton needs --model-control-mode=explicit). It said: {refusal}"
            ));
        }
        let is_in_run = |name: &&String| self.models.iter().any(|model| model.name == **name);
        let unused = self.options.samples.by_model.keys().filter(|name| !is_in_run(name));
        notes.extend(unused.map(|name| format!("the sample requests for {name:?} are not used")));
        Ok(Connected { can_load, notes })
    }

    /// What is rare is boxed, to keep an Infer's future small.
    async fn perform(&self, order: &Order) -> Result<Answer, LinkFailure> {
        let (mut extras, can_load) = (None::<Box<Extras>>, self.abilities.loads.load(Relaxed));
        let model = match &order.task {
            Task::Run(job) => self.models.get(job.model as usize),
            _ => None,
        };
        let done = |()| Ending::Done(Observation::default());
        let performed = match (&order.task, model) {
            (&Task::Describe { wants_residency }, _) => {
                Box::pin(self.inventory(wants_residency)).await
            }
            (Task::Run(job), Some(model)) if job.kind == ActionKind::Infer => {
                self.infer(model, job, &mut extras).await
            }
            (Task::Run(job), Some(model)) if can_load && job.kind == ActionKind::LoadWeights => {
                Box::pin(self.load(model, extras.get_or_insert_default())).await.map(done)
            }
            (Task::Run(_), Some(model)) if can_load => {
                Box::pin(self.unload(model, extras.get_or_insert_default())).await.map(done)
            }
            _ => Err(HttpError::Unfit("this server gets Infers only".into())),
        };
        let client = &self.repository.client;
        let failed = |status, message: String| {
            let subject = model.map(|model| format!(" of {:?}", model.name)).unwrap_or_default();
            Ending::Failed(status, format!("{}{subject}: {message}", order.task.kind().name()))
        };
        let ending = match performed {
            Ok(ending) => ending,
            Err(HttpError::Malformed(flaw)) => Ending::Malformed(client.fit_to_show(&flaw)),
            Err(HttpError::Status(status, text)) => failed(Status(status.as_u16().into()), text),
            Err(HttpError::Unfit(problem)) => {
                failed(Status::INVALID_ACTION, client.fit_to_show(&problem))
            }
            // One connection of many may break while the server lives on.
            Err(HttpError::Transport(cause)) => match Box::pin(client.get("/v2")).await {
                Err(HttpError::Transport(_)) => return Err(LinkFailure::Closed(cause)),
                _ => failed(Status::CANCELLED, cause),
            },
        };
        Ok(Answer { extras, ..Answer::to(order, ending) })
    }

    async fn count_all(&self) -> Vec<(u32, Counted)> {
        let mut all = Vec::new();
        for (model, entry) in self.models.iter().zip(0..) {
            all.extend(self.counted(model).await.map(|counted| (entry, counted)));
        }
        all
    }

    fn has_moved_models(&self) -> bool {
        !self.repository.as_found().is_empty()
    }

    async fn restore(&self, patience: Duration) -> Vec<String> {
        self.put_all_back(patience).await
    }
}

fn unknown(name: &str, index: &Index) -> String {
    match index.keys().min_by_key(|known| strsim::levenshtein(known, name)) {
        Some(nearest) => format!("lists no model {name:?}; the nearest is {nearest:?}"),
        None => format!("lists no model {name:?}, nor any other"),
    }
}
