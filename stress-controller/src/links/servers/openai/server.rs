//! Carries out the engine's orders on one LLM server.

mod activity;
mod infers;
mod moves;
mod probe;
mod stream;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, atomic::AtomicU32},
    time::Duration,
};

use clockwork_io::Clock;
use clockwork_proto::{ActionKind, Status};
use parking_lot::Mutex;
use tokio::{
    sync::{RwLock, Semaphore},
    time::Instant,
};

use self::{activity::Activity, probe::Quizzed, watch::Watch};
use super::{
    catalog::{Catalog, Listed, Mover, State},
    conversation::Waiting,
    link_failure,
    plan::{Plan, Target},
};
use crate::{
    links::servers::http::{
        Backend, Connected, Servers,
        client::{Client, HttpError},
        discovery::patiently,
        gauges::Gauges,
        refusals::Refusals,
    },
    settings::Settings,
    types::{
        Answer, Capabilities, Counted, Ending, Extras, Inventory, LinkFailure, ListedGpu, Notice,
        Order, Task, Time,
    },
};

/// A server that gave a token this lately need not be asked whether it is there.
const LATELY: Duration = Duration::from_secs(1);
const MAX_NOTES: usize = 100;

pub(super) struct Server {
    catalog: Catalog,
    /// Apart from the catalog's, since llama.cpp closes a connection after a stream.
    answers: Client,
    watch: Watch,
    shared: Arc<(Settings, Servers)>,
    clock: Clock,
    plan: OnceLock<Plan>,
    streams: Semaphore,
    most_streams: usize,
    /// Infers share it, and the fixed prompts take it whole.
    quiet: RwLock<()>,
    quizzed: Mutex<Quizzed>,
    activity: Mutex<Activity>,
    conversations: Mutex<Waiting>,
    refusals: Refusals,
    /// The models that must be put back.
    touched: Mutex<BTreeMap<String, Mover>>,
    /// Those that we last told to go.
    dismissed: Mutex<BTreeSet<String>>,
    /// How many adapters vLLM has been told to unload.
    unloaded_adapters: AtomicU32,
    /// It is emptied several times a second.
    notices: Mutex<Vec<Notice>>,
    noted: Mutex<BTreeSet<String>>,
}

impl Server {
    pub fn new(
        catalog: Catalog,
        answers: Client,
        gauges: Gauges,
        most_streams: usize,
        shared: &Arc<(Settings, Servers)>,
        clock: Clock,
    ) -> Self {
        Self {
            catalog,
            answers,
            watch: Watch::new(gauges),
            shared: shared.clone(),
            clock,
            plan: OnceLock::new(),
            streams: Semaphore::new(most_streams),
            most_streams,
            quiet: RwLock::default(),
            quizzed: Mutex::default(),
            activity: Mutex::default(),
            conversations: Mutex::default(),
            refusals: Refusals::default(),
            touched: Mutex::default(),
            dismissed: Mutex::default(),
            unloaded_adapters: 0.into(),
            notices: Mutex::default(),
            noted: Mutex::default(),
        }
    }

    /// Does what takes too long for a handshake.
    pub async fn prepare(&self, deadline: Instant) -> Result<(), LinkFailure> {
        patiently(deadline, || self.connect()).await?;
        self.probe_all().await.map_err(|error| link_failure(&error))
    }

    fn settings(&self) -> &Settings {
        &self.shared.0
    }

    fn options(&self) -> &Servers {
        &self.shared.1
    }

    fn plan(&self) -> &Plan {
        self.plan.get().expect("orders come only once it has connected")
    }

    fn now(&self) -> Time {
        Time(self.clock.now_ns() - self.clock.started_ns())
    }

    fn note(&self, note: impl Into<String>) {
        let (note, mut noted) = (note.into(), self.noted.lock());
        if noted.len() < MAX_NOTES && noted.insert(note.clone()) {
            self.notices.lock().push(Notice::Note(note));
        }
    }

    /// The places in the run's list of the models that are loaded.
    async fn resident(&self) -> Result<Vec<i32>, HttpError> {
        let states = self.catalog.states().await?;
        let is_loaded = |target: &Target| states.get(&target.name).is_some_and(Listed::is_loaded);
        let targets = self.plan().targets.iter().zip(0..);
        Ok(targets.filter(|(target, _)| is_loaded(target)).map(|(_, entry)| entry).collect())
    }

    async fn inventory(
        &self,
        wants_residency: bool,
        wants_probe: bool,
    ) -> Result<Ending, HttpError> {
        if wants_probe {
            self.probe_all().await?;
        }
        // An overloaded llama.cpp has no thread left to answer with.
        let is_lively = self.activity.lock().gave_token_since(self.now() - LATELY);
        let resident =
            if wants_residency || !is_lively { self.resident().await? } else { Vec::new() };
        let identity = self.catalog.identity();
        let mut facts = vec![("name".into(), identity.flavour.name().into())];
        facts.extend(identity.version.clone().map(|version| ("version".into(), version)));
        let gpu = ListedGpu { resident, facts, ..Default::default() };
        let names = self.settings().models.iter().map(|model| model.path.clone());
        Ok(Ending::Described(Box::new(Inventory::of_server(gpu, names, self.settings().batch))))
    }

    #[cold]
    async fn failure(
        &self,
        kind: ActionKind,
        target: Option<&Target>,
        error: HttpError,
    ) -> Result<Ending, LinkFailure> {
        let subject = target.map(|target| format!(" of {:?}", target.name)).unwrap_or_default();
        let about = |message: &str| format!("{}{subject}: {message}", kind.name());
        let is_shed = match kind {
            ActionKind::Infer => {
                self.refusals.is_shedding(&error, self.settings().thresholds.stall)
            }
            _ => kind == ActionKind::GetWorkerState && error.is_shedding(),
        };
        let failed = if is_shed { Ending::Shed } else { Ending::Failed };
        Ok(match error {
            HttpError::Malformed(flaw) => {
                Ending::Malformed(self.answers.fit_to_show(&about(&flaw)))
            }
            HttpError::Status(status, text) => failed(Status(status.as_u16().into()), about(&text)),
            // One connection of many may break while the server lives on.
            HttpError::Transport(cause) => match self.catalog.states().await {
                Err(HttpError::Transport(_)) => return Err(LinkFailure::Closed(cause)),
                _ => failed(Status::CANCELLED, about(&cause)),
            },
            error => failed(Status::INVALID_ACTION, about(&error.to_string())),
        })
    }
}

impl Backend for Server {
    async fn connect(&self) -> Result<Connected, LinkFailure> {
        let listing = self.catalog.survey().await.map_err(|error| link_failure(&error))?;
        if self.plan.get().is_none() {
            let plan =
                Plan::new(&self.catalog, listing.clone(), self.settings(), self.options()).await?;
            let is_loading =
                |it: &&Target| listing.get(&it.name).is_some_and(|it| it.state == State::Loading);
            if let Some(Target { name, .. }) = plan.targets.iter().find(is_loading) {
                return Err(LinkFailure::Closed(format!("{name:?} is loading")));
            }
            self.begin_watching().await?;
            if self.catalog.identity().flavour.is_llama_cpp() && self.options().llm().streams() {
                self.answers.stop_reusing_connections();
            }
            self.plan.get_or_init(|| plan);
        }
        let (plan, mut fixed) = (self.plan(), Vec::new());
        for (target, entry) in plan.targets.iter().zip(0..).filter(|(it, _)| it.mover.is_none()) {
            if !listing.get(&target.name).is_some_and(Listed::is_loaded) {
                return Err(LinkFailure::Closed(format!("{:?} is no longer loaded", target.name)));
            }
            fixed.push(entry);
        }
        let (can_load, streams) = (plan.can_load(), self.options().llm().streams());
        let capabilities = Capabilities {
            can_load,
            room: self.catalog.identity().room,
            kind: gpu_health::WorkerKind::LlmServer { streams },
            ..Capabilities::SERVER
        };
        Ok(Connected { capabilities, fixed, notes: plan.notes.clone() })
    }

    /// What is rare is boxed, since every open stream holds this future.
    async fn perform(&self, order: &Order) -> Result<Answer, LinkFailure> {
        let (mut extras, mut target) = (Box::<Extras>::default(), None);
        let performed = match &order.task {
            &Task::Describe { wants_residency, wants_probe } => {
                Box::pin(self.inventory(wants_residency, wants_probe)).await
            }
            Task::Run(job) => {
                let target = *target.insert(&self.plan().targets[job.model as usize]);
                match job.kind {
                    ActionKind::Infer => self.infer(target, job, &mut extras).await,
                    kind => Box::pin(self.make_move(kind, job.model as u32, &mut extras)).await,
                }
            }
            Task::Register(_) => Err(HttpError::Unfit("a server registers no models".into())),
        };
        let ending = match performed {
            Ok(ending) => ending,
            Err(error) => Box::pin(self.failure(order.task.kind(), target, error)).await?,
        };
        Ok(Answer { extras: Some(extras), ..Answer::to(order, ending) })
    }

    async fn count_all(&self) -> Vec<(u32, Counted)> {
        self.read_queue().await;
        Vec::new()
    }

    fn changes(&self) -> Vec<Notice> {
        std::mem::take(&mut self.notices.lock())
    }

    fn has_moved_models(&self) -> bool {
        !self.touched.lock().is_empty()
    }

    async fn restore(&self, time_limit: Duration) -> Vec<String> {
        self.put_all_back(time_limit).await
    }
}
