//! Carries out the engine's orders on one server.

mod infers;
mod moves;
mod restore;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use clockwork_proto::{ActionKind, Status};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{RwLock, Semaphore};

use super::{
    MAX_CONNECTIONS,
    api::Call,
    model::{Model, RequestCache},
    repository::{Index, Repository, State, resolve},
};
use crate::{
    links::servers::http::{
        Backend, Connected, Servers, client::HttpError, discovery::unknown, gauges::Gauges,
        refusals::Refusals,
    },
    settings::Settings,
    types::{
        Answer, Capabilities, Counted, Ending, Extras, Inventory, LinkFailure, ListedGpu,
        Observation, Order, Task,
    },
};

pub(super) struct Server {
    repository: Arc<Repository>,
    models: Vec<Model>,
    gauges: Gauges,
    settings: Arc<Settings>,
    options: Servers,
    cache: Arc<RequestCache>,
    can_load: AtomicBool,
    has_binary_tensors: AtomicBool,
    facts: Mutex<Vec<(String, String)>>,
    connections: Semaphore,
    /// Loads share it. An unload takes it whole if a load could need what goes.
    moving: RwLock<()>,
    refusals: Refusals,
    has_connected: AtomicBool,
    has_sent_infers: AtomicBool,
}

pub(super) fn link_failure(error: &HttpError) -> LinkFailure {
    error.as_link_failure("the Open Inference Protocol")
}

impl Server {
    pub fn new(
        repository: Arc<Repository>,
        gauges: Gauges,
        settings: Arc<Settings>,
        options: Servers,
        cache: Arc<RequestCache>,
    ) -> Self {
        Self {
            models: settings.models.iter().map(|spec| Model::new(&spec.path)).collect(),
            repository,
            gauges,
            settings,
            options,
            cache,
            can_load: AtomicBool::new(false),
            has_binary_tensors: AtomicBool::new(false),
            facts: Mutex::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            moving: RwLock::default(),
            refusals: Refusals::default(),
            has_connected: AtomicBool::new(false),
            has_sent_infers: AtomicBool::new(false),
        }
    }

    /// It goes up with the next answer that is not an Infer's success.
    fn note(&self, note: String) {
        self.repository.notes.lock().insert(note);
    }

    async fn adopt(&self, model: &Model) -> Result<(), HttpError> {
        model.is_held.store(true, Relaxed);
        self.repository.read_parts(&model.target().name).await?;
        model.describe(&self.repository).await?;
        self.prepare(model).await
    }

    /// Does what the first Infer should not wait for. A reload may or may not reset the counters.
    async fn prepare(&self, model: &Model) -> Result<(), HttpError> {
        model.read_counters(&self.repository.api).await;
        self.requests(model, self.settings.batch).await.map(drop)
    }

    /// MLServer reads its disk for the index and serves nothing meanwhile, so it is not asked idly.
    async fn inventory(&self, wants_index: bool) -> Result<Ending, HttpError> {
        let index = if wants_index {
            self.repository.index().await?
        } else {
            self.repository.api.ask::<Value>(Call::About).await.map(|_| Index::new())?
        };
        let mut resident = Vec::new();
        for (model, id) in self.models.iter().zip(0..) {
            let name = &model.target().name;
            // One that is there only as another's step would go with that.
            if index.get(name).is_some_and(|listed| listed.state == State::Ready)
                && (model.is_held.load(Relaxed) || self.holder_of(name).is_none())
            {
                model.is_held.store(true, Relaxed);
                resident.push(id);
            }
        }
        let gpu = ListedGpu { resident, facts: self.facts.lock().clone(), ..Default::default() };
        let names = self.models.iter().map(|model| model.name.clone());
        Ok(Ending::Described(Box::new(Inventory::of_server(gpu, names, self.settings.batch))))
    }

    #[cold]
    async fn failure(
        &self,
        kind: ActionKind,
        model: Option<&Model>,
        error: HttpError,
    ) -> Result<Ending, LinkFailure> {
        let api = &self.repository.api;
        let subject = model.map(|model| format!(" of {:?}", model.name)).unwrap_or_default();
        let about = |message: &str| format!("{}{subject}: {message}", kind.name());
        let is_shed = match kind {
            ActionKind::Infer => self.refusals.is_shedding(&error, self.settings.thresholds.stall),
            _ => kind == ActionKind::GetWorkerState && error.is_shedding(),
        };
        let failed = if is_shed { Ending::Shed } else { Ending::Failed };
        Ok(match error {
            HttpError::Malformed(flaw) => Ending::Malformed(api.client.fit_to_show(&flaw)),
            HttpError::Status(status, text) => failed(Status(status.as_u16().into()), about(&text)),
            HttpError::Grpc(code, text) => {
                failed(crate::types::grpc_code::status(code), about(&text))
            }
            HttpError::Unfit(problem) => {
                failed(Status::INVALID_ACTION, about(&api.client.fit_to_show(&problem)))
            }
            // One connection of many may break while the server lives on.
            HttpError::Transport(cause) => match api.ask_once(Call::About).await {
                Err(HttpError::Transport(_)) => return Err(LinkFailure::Closed(cause)),
                _ => failed(Status::CANCELLED, about(&cause)),
            },
        })
    }

    async fn counted(&self, model: &Model) -> Option<Counted> {
        if !model.has_changes.swap(false, Relaxed) {
            return None;
        }
        let reading = model.read_counters(&self.repository.api);
        tokio::time::timeout(self.settings.timeout, reading).await.ok()?
    }
}

impl Backend for Server {
    async fn connect(&self) -> Result<Connected, LinkFailure> {
        let (may_load, client) = (self.options.may_load, &self.repository.api.client);
        let survey =
            self.repository.survey(may_load).await.map_err(|error| link_failure(&error))?;
        let (about, can_load) = (&survey.about, may_load && survey.refusal.is_none());
        self.can_load.store(can_load, Relaxed);
        self.has_binary_tensors.store(about.has("binary_tensor_data"), Relaxed);
        let fact = |(key, value): (&str, &String)| (key.into(), client.fit_to_show(value));
        *self.facts.lock() = [("name", &about.name), ("version", &about.version)].map(fact).into();

        let is_first = !self.has_connected.load(Relaxed);
        for model in &self.models {
            let name = &model.name;
            let target = resolve(name, &survey.index).map(|target| model.aim_at(target));
            let state = target.and_then(|it| survey.index.get(&it.name)).map(|listed| listed.state);
            model.is_held.store(false, Relaxed);
            let problem = match state {
                Some(State::Ready) => match self.adopt(model).await {
                    Err(HttpError::Unfit(_)) if !self.settings.send_inputs => continue,
                    Err(error)
                        if matches!(error, HttpError::Transport(_)) || error.is_shedding() =>
                    {
                        return Err(link_failure(&error));
                    }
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
                None => unknown(name, survey.index.keys()),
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
            notes.push(format!("a server gets Infers only, with no load or unload: {refusal}"));
        }
        let is_in_run = |name: &&String| {
            self.models.iter().any(|model| [&model.name, &model.target().name].contains(name))
        };
        let unused = self.options.samples.by_model.keys().filter(|name| !is_in_run(name));
        notes.extend(unused.map(|name| format!("the sample requests for {name:?} are not used")));
        let capabilities = Capabilities { can_load, ..Capabilities::SERVER };
        Ok(Connected { capabilities, fixed: Vec::new(), notes })
    }

    /// What is rare is boxed, to keep an Infer's future small.
    async fn perform(&self, order: &Order) -> Result<Answer, LinkFailure> {
        let (mut extras, can_load) = (None::<Box<Extras>>, self.can_load.load(Relaxed));
        let model = match &order.task {
            Task::Run(job) => self.models.get(job.model as usize),
            _ => None,
        };
        let done = |()| Ending::Done(Observation::default());
        let performed = match (&order.task, model) {
            (&Task::Describe { wants_residency, .. }, _) => {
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
        let (kind, has_failed) = (order.task.kind(), performed.is_err());
        let ending = match performed {
            Ok(ending) => ending,
            Err(error) => Box::pin(self.failure(kind, model, error)).await?,
        };
        if model.is_some() && (has_failed || kind != ActionKind::Infer) {
            let notes = std::mem::take(&mut *self.repository.notes.lock());
            extras.get_or_insert_default().notes.extend(notes);
        }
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
        !self.repository.touched().is_empty()
    }

    async fn restore(&self, time_limit: Duration) -> Vec<String> {
        self.put_all_back(time_limit).await
    }
}
