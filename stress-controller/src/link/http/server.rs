//! Carries out the engine's actions on one server.

mod restore;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use clockwork_proto::{self as proto, Action, Fact, Reply, Status};
use tokio::sync::Semaphore;

use super::{
    MAX_CONNECTIONS,
    client::{Body, Trouble},
    gauges::Gauges,
    model::{Model, Pantry},
    outputs::Outputs,
    repository::{Index, Repository, State},
    tensors::Recipe,
};
use crate::{
    builder::Settings,
    engine::{LinkFailure, servers::Answer},
    stats::Counted,
};

/// What it takes to make a connection ready.
pub(super) struct Connected {
    pub can_load: bool,
    pub notes: Vec<String>,
}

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
    pantry: Arc<Pantry>,
    abilities: Abilities,
    facts: parking_lot::Mutex<Vec<Fact>>,
    connections: Semaphore,
    has_connected: AtomicBool,
    has_sent_infers: AtomicBool,
}

/// A server that is starting, or a gateway whose server is, may do better soon.
pub(super) fn failure(trouble: &Trouble) -> LinkFailure {
    if trouble.is_denied() {
        LinkFailure::Refused(format!("wants a bearer token that it accepts: {trouble}"))
    } else if trouble.is_unsupported() || matches!(trouble, Trouble::Malformed(_)) {
        LinkFailure::Refused(format!("does not speak the Open Inference Protocol: {trouble}"))
    } else {
        LinkFailure::Closed(trouble.to_string())
    }
}

impl Server {
    pub fn new(
        repository: Arc<Repository>,
        gauges: Gauges,
        settings: Arc<Settings>,
        pantry: Arc<Pantry>,
    ) -> Self {
        let model = |name| Model::new(&repository.client, name, settings.servers.samples.of(name));
        Self {
            models: settings.models.iter().map(|spec| model(&spec.path)).collect(),
            repository,
            gauges,
            settings,
            pantry,
            abilities: Abilities::default(),
            facts: Default::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            has_connected: AtomicBool::new(false),
            has_sent_infers: AtomicBool::new(false),
        }
    }

    pub async fn connect(&self) -> Result<Connected, LinkFailure> {
        let (may_load, client) = (self.settings.servers.may_load, &self.repository.client);
        let survey = self.repository.survey(may_load).await.map_err(|trouble| failure(&trouble))?;
        let (about, can_load) = (&survey.about, may_load && survey.refusal.is_none());
        self.abilities.loads.store(can_load, Relaxed);
        self.abilities.binary_tensors.store(about.has("binary_tensor_data"), Relaxed);
        self.abilities.config.store(about.has("model_configuration"), Relaxed);
        let fact = |(key, value): (&str, &String)| Fact {
            key: key.into(),
            value: client.fit_to_show(value),
        };
        *self.facts.lock() = [("name", &about.name), ("version", &about.version)].map(fact).into();

        let is_first = !self.has_connected.load(Relaxed);
        for model in &self.models {
            let (name, state) = (&model.name, survey.index.get(&model.name));
            let problem = match state {
                Some(State::Ready) => match self.adopt(model).await {
                    Err(Trouble::Unfit(_)) if !self.settings.send_inputs => continue,
                    Err(trouble @ Trouble::Transport(_)) => return Err(failure(&trouble)),
                    Err(trouble) => format!("cannot be sent Infers for {name:?}: {trouble}"),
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
        let unused = self.settings.servers.samples.by_model.keys().filter(|name| !is_in_run(name));
        notes.extend(unused.map(|name| format!("the sample requests for {name:?} are not used")));
        Ok(Connected { can_load, notes })
    }

    async fn describe(&self, model: &Model) -> Result<(), Trouble> {
        model.describe(&self.repository.client, self.abilities.config.load(Relaxed)).await
    }

    async fn adopt(&self, model: &Model) -> Result<(), Trouble> {
        self.describe(model).await?;
        self.prepare(model).await
    }

    /// Does what the first Infer should not wait for. A reload may or may not reset the counters.
    async fn prepare(&self, model: &Model) -> Result<(), Trouble> {
        model.read_counters(&self.repository.client).await;
        self.requests(model, self.settings.batch).await.map(drop)
    }

    async fn requests(&self, model: &Model, batch: u32) -> Result<Arc<[Body]>, Trouble> {
        if !model.is_described().await {
            self.describe(model).await?;
        }
        let recipe = Recipe {
            inputs: Vec::new(),
            batches: None,
            is_binary: self.abilities.binary_tensors.load(Relaxed),
            batch,
            dim_size: self.settings.servers.dim_size,
            seed: self.settings.seed,
        };
        let requests = model.requests(recipe, &self.pantry).await;
        requests.map_err(|problem| Trouble::Unfit(self.repository.client.fit_to_show(&problem)))
    }

    /// An error is the end of the connection. What is rare is boxed, to keep an Infer's future small.
    pub async fn perform(&self, action: &Action, wants_index: bool) -> Result<Answer, LinkFailure> {
        let (mut answer, action_id) = (Answer::new(action.id()), action.id());
        let moved = proto::WeightsResult { action_id, ..Default::default() };
        let model = match action {
            Action::Infer(proto::Infer { model_id, .. })
            | Action::LoadWeights(proto::LoadWeights { model_id, .. })
            | Action::EvictWeights(proto::EvictWeights { model_id, .. }) => {
                self.models.get(*model_id as usize)
            }
            _ => None,
        };
        let can_load = self.abilities.loads.load(Relaxed);
        let outcome = match (action, model) {
            (Action::GetWorkerState(_), _) => Box::pin(self.state(action_id, wants_index)).await,
            (Action::Infer(infer), Some(model)) => self.infer(model, infer, &mut answer).await,
            (Action::LoadWeights(_), Some(model)) if can_load => {
                Box::pin(self.load(model, &mut answer)).await.map(|()| Reply::LoadWeights(moved))
            }
            (Action::EvictWeights(_), Some(model)) if can_load => {
                Box::pin(self.unload(model, &mut answer)).await.map(|()| Reply::EvictWeights(moved))
            }
            _ => Err(Trouble::Unfit("this server gets Infers only".into())),
        };
        let (status, message) = match outcome {
            Ok(reply) => return Ok(Answer { reply: Ok(reply), ..answer }),
            Err(Trouble::Malformed(flaw)) => return Ok(Answer { reply: Err(flaw), ..answer }),
            Err(Trouble::Status(status, text)) => (Status(status.as_u16().into()), text),
            Err(Trouble::Unfit(problem)) => (Status::INVALID_ACTION, problem),
            // One connection of many may break while the server lives on.
            Err(Trouble::Transport(cause)) => {
                match Box::pin(self.repository.client.get("/v2")).await {
                    Err(Trouble::Transport(_)) => return Err(LinkFailure::Closed(cause)),
                    _ => (Status::CANCELLED, cause),
                }
            }
        };
        let subject = model.map(|model| format!(" of {:?}", model.name)).unwrap_or_default();
        let message = format!("{}{subject}: {message}", action.kind().name());
        Ok(Answer { reply: Answer::error(action, status, message).reply, ..answer })
    }

    /// MLServer reads its disk for the index and serves nothing meanwhile, so it is not asked idly.
    async fn state(&self, action_id: i32, wants_index: bool) -> Result<Reply, Trouble> {
        let index = if wants_index {
            self.repository.index().await?
        } else {
            self.repository.client.get("/v2").await.map(|_| Index::new())?
        };
        let is_loaded = |model: &Model| index.get(&model.name) == Some(&State::Ready);
        let numbered = || self.models.iter().zip(0..);
        let gpu = proto::GpuInfo {
            models: numbered().filter(|(model, _)| is_loaded(model)).map(|(_, id)| id).collect(),
            facts: self.facts.lock().clone(),
            ..Default::default()
        };
        let info = |(model, id): (&Model, u32)| proto::ModelInfo {
            id: id as i32,
            source: model.name.clone(),
            supported_batch_sizes: (1..=self.settings.batch.min(1 << 16)).collect(),
            ..Default::default()
        };
        let models = numbered().map(info).collect();
        Ok(Reply::GetWorkerState(proto::WorkerStateResult {
            action_id,
            worker_memory_info: proto::MemoryInfo { gpus: vec![gpu], models, ..Default::default() },
            ..Default::default()
        }))
    }

    async fn infer(
        &self,
        model: &Model,
        infer: &proto::Infer,
        answer: &mut Answer,
    ) -> Result<Reply, Trouble> {
        self.has_sent_infers.store(true, Relaxed);
        let (turn, request) = if infer.input.is_empty() {
            let requests = match model.built_requests(infer.batch_size) {
                Some(requests) => requests,
                None => Box::pin(self.requests(model, infer.batch_size)).await?,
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
        let outputs = Outputs::read(&response)
            .map_err(|flaw| Trouble::Malformed(client.fit_to_show(&flaw)))?;
        if let (Some(turn), Some(verify)) = (turn, &self.settings.verify) {
            answer.digest = Some((turn, outputs.digest(verify.tolerance.is_some())));
        }
        let (action_id, output) = (infer.action_id, response.bytes);
        Ok(Reply::Infer(proto::InferResult { action_id, output, ..Default::default() }))
    }

    async fn load(&self, model: &Model, answer: &mut Answer) -> Result<(), Trouble> {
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
        answer.overhead = loaded.elapsed();
        Ok(())
    }

    async fn unload(&self, model: &Model, answer: &mut Answer) -> Result<(), Trouble> {
        let began = Instant::now();
        answer.counted = self.counted(model).await;
        let before = self.gauges.read(true).await;
        answer.overhead = began.elapsed();
        self.repository.unload(&model.name).await?;
        if self.gauges.are_given() {
            let unloaded = Instant::now();
            let after = self.gauges.read(true).await;
            answer.memory = Some(before.and_then(|before| Ok([before, after?])));
            answer.overhead += unloaded.elapsed();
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

    /// What the server has counted for each model that has served since the last time.
    pub async fn count_all(&self) -> Vec<(u32, Counted)> {
        let mut all = Vec::new();
        for (model, entry) in self.models.iter().zip(0..) {
            all.extend(self.counted(model).await.map(|counted| (entry, counted)));
        }
        all
    }
}

fn unknown(name: &str, index: &Index) -> String {
    match index.keys().min_by_key(|known| strsim::levenshtein(known, name)) {
        Some(nearest) => format!("lists no model {name:?}; the nearest is {nearest:?}"),
        None => format!("lists no model {name:?}, nor any other"),
    }
}
