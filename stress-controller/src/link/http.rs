//! The links to inference servers. The driver runs Infers itself, which costs least. Every other
//! action is a task, whose answer it collects.

mod client;
mod connections;
mod discovery;
mod gauges;
mod model;
mod outputs;
mod repository;
mod server;
mod tensors;

use std::{
    future::pending,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
    time::Duration,
};

use clockwork_io::{Clock, reserve_open_files};
use clockwork_proto::{Action, Reply, Status};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use self::{
    client::Client,
    gauges::{Gauges, ProcessTree},
    repository::Repository,
    server::{Connected, Server},
};
use crate::{
    Endpoint, Policy, StartError, Time,
    builder::{ModelSpec, Settings},
    engine::{Engine, LinkCommand, LinkFailure, servers::Answer},
    session::Session,
    stats::Counted,
};

/// Infers to one server beyond this many wait for a connection.
const MAX_CONNECTIONS: usize = 4096;
const COUNTERS_EVERY: Duration = Duration::from_millis(250);
const CPU_TIME_EVERY: Duration = Duration::from_millis(10);

enum News {
    Connected(Connected),
    Answered(Box<Answer>),
    /// And whether it was the regular reading.
    Counted(Vec<(u32, Counted)>, bool),
    Failed(LinkFailure),
    /// The engine gave the action up long ago.
    Abandoned,
}

/// A worker's index, which of its connections it is about, and what happened.
type Ended = (u32, u64, News);

struct Link {
    server: Arc<Server>,
    connection: u64,
    connecting: Option<AbortHandle>,
}

pub(crate) struct HttpLinks {
    links: Vec<Link>,
    settings: Arc<Settings>,
    clock: Clock,
    infers: FuturesUnordered<BoxFuture<'static, Ended>>,
    tasks: JoinSet<Ended>,
    /// Loads and unloads, which must end before the models can be put back.
    moves: JoinSet<Ended>,
    note: Option<String>,
    /// Infers that ended as soon as they were started.
    ended: Vec<Ended>,
    /// When the driver's thread was last asked, which one it was, and its CPU time.
    last_cpu: Option<(Time, ThreadId, Duration)>,
}

impl HttpLinks {
    /// Fills in the settings' models if there are none.
    pub async fn open(
        workers: &[Endpoint],
        settings: &mut Settings,
        clock: Clock,
    ) -> Result<Self, StartError> {
        // Few runs come near the limit, so a system that allows fewer files is no reason to refuse.
        let _ = [MAX_CONNECTIONS, MAX_CONNECTIONS / 8, 8]
            .into_iter()
            .find(|each| reserve_open_files(each * workers.len()).is_ok());
        let options = settings.servers.clone();
        let needs_tls = workers.iter().chain(&options.metrics).any(Endpoint::is_secure);
        let connector = connections::connector(needs_tls).map_err(StartError::System)?;
        let named: Vec<_> = settings.models.iter().map(|spec| spec.path.clone()).collect();
        let repository = |worker| {
            let client = Client::new(&connector, worker, options.token.as_ref());
            Arc::new(Repository::new(client, named.clone()))
        };
        let repositories: Vec<_> = workers.iter().map(repository).collect();
        let mut note = None;
        if named.is_empty() {
            let names;
            (names, note) = discovery::common_models(workers, &repositories, settings).await?;
            settings.models = names.into_iter().map(|path| ModelSpec { path, copies: 1 }).collect();
        }

        let (settings, pantry) = (Arc::new(settings.clone()), Arc::default());
        let link = |(index, repository): (usize, Arc<Repository>)| {
            let page = options.metrics.get(index).map(|page| {
                // The token is for the server, and another port may be anybody's.
                let token = options.token.as_ref().filter(|_| page.shares_origin(&workers[index]));
                Client::new(&connector, page, token)
            });
            let tree = options.pids.get(index).map(|&pid| Mutex::new(ProcessTree::new(pid)).into());
            let gauges = Gauges { page, tree };
            let server = Server::new(repository, gauges, settings.clone(), Arc::clone(&pantry));
            Link { server: Arc::new(server), connection: 0, connecting: None }
        };
        let links = repositories.into_iter().enumerate().map(link).collect();
        let (tasks, moves) = (JoinSet::new(), JoinSet::new());
        // A set that has polled all of its futures asks to be polled again. An idle one prevents that.
        let infers = [pending().boxed()].into_iter().collect();
        Ok(Self {
            links,
            settings,
            clock,
            infers,
            tasks,
            moves,
            note,
            ended: Vec::new(),
            last_cpu: None,
        })
    }

    pub fn sync(&self, engine: &mut Engine) {
        engine.set_time(Time(self.clock.now_ns() - self.clock.started_ns()));
    }

    pub fn receive<P: Policy>(&mut self, session: &mut Session<P>, task: &Waker) {
        self.count_cpu(&mut session.engine);
        let cx = &mut Context::from_waker(task);
        while let Some(ended) = self.next(cx) {
            let (worker, connection, news) = ended;
            if connection == self.links[worker as usize].connection {
                self.sync(&mut session.engine);
                self.tell(&mut session.engine, worker, news);
                session.dispatch();
            }
        }
    }

    /// The tasks and the runtime work between the driver's turns. Asking takes a system call.
    fn count_cpu(&mut self, engine: &mut Engine) {
        if self.last_cpu.is_some_and(|(asked, ..)| engine.now - asked < CPU_TIME_EVERY) {
            return;
        }
        let Ok(spent) = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID) else { return };
        let (thread, spent) = (thread::current().id(), Duration::from(spent));
        if let Some((_, before, earlier)) = self.last_cpu.replace((engine.now, thread, spent))
            && before == thread
        {
            engine.judge.bottleneck.spent_cpu(spent.saturating_sub(earlier));
        }
    }

    fn next(&mut self, cx: &mut Context<'_>) -> Option<Ended> {
        (self.ended.pop().or_else(|| self.next_infer(cx)))
            .or_else(|| next_task(&mut self.tasks, cx))
            .or_else(|| next_task(&mut self.moves, cx))
    }

    fn next_infer(&mut self, cx: &mut Context<'_>) -> Option<Ended> {
        match self.infers.poll_next_unpin(cx) {
            Poll::Ready(ended) => ended,
            Poll::Pending => None,
        }
    }

    fn tell(&mut self, engine: &mut Engine, worker: u32, news: News) {
        match news {
            News::Connected(Connected { can_load, notes }) => {
                self.note.take().iter().chain(&notes).for_each(|note| engine.note(note));
                engine.server_up(worker, can_load);
                self.read_counters(worker, true);
            }
            News::Answered(answer) => {
                if matches!(answer.reply, Ok(Reply::LoadWeights(_))) {
                    self.read_counters(worker, false);
                }
                engine.server_answered(worker, *answer);
            }
            News::Counted(all, is_regular) => {
                all.iter()
                    .for_each(|(entry, counted)| engine.server_counted(worker, *entry, counted));
                if is_regular {
                    self.read_counters(worker, true);
                }
            }
            News::Failed(failure) => engine.drop_link(worker, failure),
            News::Abandoned => {}
        }
    }

    /// They are also read at once at either end of a load, to tell the Infers beside it from the rest.
    fn read_counters(&mut self, worker: u32, is_regular: bool) {
        let Link { server, connection, .. } = &self.links[worker as usize];
        let (server, connection) = (server.clone(), *connection);
        let pause = COUNTERS_EVERY.min(self.settings.interval / 2);
        self.tasks.spawn(async move {
            if is_regular {
                sleep(pause).await;
            }
            (worker, connection, News::Counted(server.count_all().await, is_regular))
        });
    }

    /// Starts all that the engine asks for, and has `task` woken when any of it ends.
    pub fn send(&mut self, engine: &mut Engine, task: &Waker) {
        let were_empty = [self.tasks.is_empty(), self.moves.is_empty()];
        let (mut outbox, infers_before) = (std::mem::take(&mut engine.outbox), self.infers.len());
        for (worker, action) in outbox.drain(..) {
            if matches!(action, Action::LoadWeights(_)) {
                self.read_counters(worker, false);
            }
            let Link { server, connection, .. } = &self.links[worker as usize];
            let (server, connection, clock) = (server.clone(), *connection, self.clock);
            let is_infer = matches!(action, Action::Infer(_));
            let is_move = matches!(action, Action::LoadWeights(_) | Action::EvictWeights(_));
            // Longer than the engine waits, so that it can count late results.
            let patience =
                2 * self.settings.timeout_of(action.kind()) + self.settings.connect_timeout;
            let wants_index = engine.wants_residency(worker);
            let performing = async move {
                let work = || server.perform(&action, wants_index);
                (worker, connection, in_its_time(work, &action, clock, patience).await)
            };
            if is_infer {
                self.infers.push(Box::pin(performing));
            } else {
                (if is_move { &mut self.moves } else { &mut self.tasks }).spawn(performing);
            }
        }
        engine.outbox = outbox;
        if self.infers.len() > infers_before {
            while let Some(ended) = self.next_infer(&mut Context::from_waker(task)) {
                self.ended.push(ended);
            }
        }
        for (worker, command) in engine.link_commands.drain(..) {
            let link = &mut self.links[worker as usize];
            link.connection += 1;
            link.connecting.take().iter().for_each(AbortHandle::abort);
            if command == LinkCommand::Connect {
                let (server, connection) = (link.server.clone(), link.connection);
                link.connecting = Some(self.tasks.spawn(async move {
                    (
                        worker,
                        connection,
                        server.connect().await.map_or_else(News::Failed, News::Connected),
                    )
                }));
            }
        }
        // A set that was empty when it was polled wakes nobody, so it must be polled again.
        if were_empty != [self.tasks.is_empty(), self.moves.is_empty()] || !self.ended.is_empty() {
            task.wake_by_ref();
        }
    }

    pub fn has_moved_models(&self) -> bool {
        self.links.iter().any(|link| !link.server.repository.as_found().is_empty())
    }

    /// Puts the models back as they were found. Returns what went wrong, and on which worker.
    pub async fn restore(&mut self) -> Vec<(u32, String)> {
        self.infers.clear();
        self.tasks.abort_all();
        let patience = self.settings.load_timeout;
        let _ = timeout(patience, std::mem::take(&mut self.moves).join_all()).await;
        let mut restoring = JoinSet::new();
        for (link, worker) in self.links.iter().zip(0..) {
            let server = link.server.clone();
            restoring.spawn(async move { (worker, server.restore(patience).await) });
        }
        let problems = restoring.join_all().await.into_iter();
        problems.flat_map(|(worker, all)| all.into_iter().map(move |one| (worker, one))).collect()
    }
}

fn next_task(tasks: &mut JoinSet<Ended>, cx: &mut Context<'_>) -> Option<Ended> {
    loop {
        match tasks.poll_join_next(cx) {
            Poll::Ready(Some(Ok(ended))) => return Some(ended),
            Poll::Ready(Some(Err(error))) if error.is_panic() => {
                std::panic::resume_unwind(error.into_panic())
            }
            Poll::Ready(Some(Err(_cancelled))) => {}
            Poll::Ready(None) | Poll::Pending => return None,
        }
    }
}

/// Servers know no deadlines, so an action's are kept here, as far as sending it goes.
async fn in_its_time<F: Future<Output = Result<Answer, LinkFailure>>>(
    work: impl FnOnce() -> F,
    action: &Action,
    clock: Clock,
    patience: Duration,
) -> News {
    let (earliest, latest, too_late) = match action {
        Action::Infer(infer) => (infer.earliest, infer.latest, Status::EXEC_TOO_LATE),
        Action::LoadWeights(load) => (load.earliest, load.latest, Status::LOAD_TOO_LATE),
        Action::EvictWeights(evict) => (evict.earliest, evict.latest, Status::EVICT_TOO_LATE),
        _ => (0, u64::MAX, Status::CANCELLED),
    };
    let now_ns = clock.now_ns();
    if now_ns.max(earliest) > latest {
        let message = "it could not be sent in time".into();
        return News::Answered(Box::new(Answer::error(action, too_late, message)));
    }
    if earliest > now_ns {
        Box::pin(sleep(Duration::from_nanos(earliest - now_ns))).await;
    }
    match timeout(patience, work()).await {
        Ok(Ok(answer)) => News::Answered(Box::new(answer)),
        Ok(Err(failure)) => News::Failed(failure),
        Err(_) => News::Abandoned,
    }
}
