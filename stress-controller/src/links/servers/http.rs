//! The transport that every protocol over HTTP shares. The driver runs Infers itself, which costs
//! least. Every other order is a task, whose answer it collects.

pub(super) mod client;
pub(super) mod connections;
pub(super) mod discovery;
pub(super) mod gauges;
#[cfg_attr(not(feature = "grpc"), path = "http/no_grpc.rs")]
pub(super) mod grpc;
mod headers;
pub(super) mod options;
pub(super) mod refusals;
pub(super) mod samples;

use std::{
    future::pending,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
    time::Duration,
};

use clockwork_io::Clock;
use clockwork_proto::{ActionKind, Status};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use nix::time::{ClockId, clock_gettime};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::links::{Links, Restoring, sync_clock};
use crate::{
    engine::{Engine, Session},
    settings::Settings,
    types::{
        Answer, Capabilities, Counted, Ending, LinkCommand, LinkFailure, Notice, Order, Task, Time,
    },
};

pub use self::options::{Api, Servers};

const COUNTERS_EVERY: Duration = Duration::from_millis(250);
const CPU_TIME_EVERY: Duration = Duration::from_millis(10);

/// One protocol, as spoken to one server.
pub(crate) trait Backend: Send + Sync + 'static {
    fn connect(&self) -> impl Future<Output = Result<Connected, LinkFailure>> + Send;

    /// An error is the end of the connection.
    fn perform(&self, order: &Order) -> impl Future<Output = Result<Answer, LinkFailure>> + Send;

    /// What the server has counted for each model that has served since the last time.
    fn count_all(&self) -> impl Future<Output = Vec<(u32, Counted)>> + Send;

    /// What it has learnt apart from any order, since the last time.
    fn changes(&self) -> Vec<Notice> {
        Vec::new()
    }

    fn has_moved_models(&self) -> bool;

    /// Puts the models back as they were found, and returns what could not be.
    fn restore(&self, time_limit: Duration) -> impl Future<Output = Vec<String>> + Send;
}

pub(crate) struct Connected {
    pub capabilities: Capabilities,
    /// The entries of the settings' models that stay loaded, even if others come and go.
    pub fixed: Vec<u32>,
    pub notes: Vec<String>,
}

enum LinkState {
    Connected(Connected),
    Answered(Answer),
    Counted {
        models: Vec<(u32, Counted)>,
        is_regular: bool,
    },
    Failed(LinkFailure),
    /// The engine gave the action up long ago.
    Abandoned,
}

/// A worker's index, which of its connections it is about, and what happened.
type Ended = (u32, u64, LinkState);

struct Link<B> {
    server: Arc<B>,
    connection: u64,
    capabilities: Capabilities,
    /// Ends this connection's tasks, other than its loads and unloads.
    cancel: CancellationToken,
}

pub(crate) struct HttpLinks<B> {
    links: Vec<Link<B>>,
    settings: Settings,
    clock: Clock,
    infers: FuturesUnordered<BoxFuture<'static, Ended>>,
    /// Ends every task, when the run is dropped.
    cancel: CancellationToken,
    _cancel_on_drop: DropGuard,
    /// All must end before the models can be put back.
    tasks: TaskTracker,
    /// It holds at most one for each task, and those are bounded by the outstanding actions.
    ended: (mpsc::UnboundedSender<Ended>, mpsc::UnboundedReceiver<Ended>),
    /// When the driver's thread was last asked, which one it was, and its CPU time.
    last_cpu: Option<(Time, ThreadId, Duration)>,
}

impl<B: Backend> HttpLinks<B> {
    /// One for each share of the servers.
    pub fn shared(
        servers: Vec<B>,
        shares: &[Range<usize>],
        settings: &Settings,
        clock: Clock,
    ) -> Vec<Box<dyn Links>> {
        let mut servers = servers.into_iter();
        let links = |share: &Range<usize>| {
            let own = servers.by_ref().take(share.len()).collect();
            Box::new(Self::new(own, settings.clone(), clock)) as _
        };
        shares.iter().map(links).collect()
    }

    fn new(servers: Vec<B>, settings: Settings, clock: Clock) -> Self {
        let cancel = CancellationToken::new();
        let link = |server| Link {
            server: Arc::new(server),
            connection: 0,
            capabilities: Capabilities::SERVER,
            cancel: cancel.child_token(),
        };
        Self {
            links: servers.into_iter().map(link).collect(),
            settings,
            clock,
            // A set that has polled all of its futures asks to be polled again. An idle one prevents that.
            infers: [pending().boxed()].into_iter().collect(),
            _cancel_on_drop: cancel.clone().drop_guard(),
            cancel,
            tasks: TaskTracker::new(),
            ended: mpsc::unbounded_channel(),
            last_cpu: None,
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
            engine.journal.time_spent.cpu += spent.saturating_sub(earlier);
        }
    }

    fn next(&mut self, cx: &mut Context<'_>) -> Option<Ended> {
        self.next_infer(cx).or_else(|| match self.ended.1.poll_recv(cx) {
            Poll::Ready(ended) => ended,
            Poll::Pending => None,
        })
    }

    fn next_infer(&mut self, cx: &mut Context<'_>) -> Option<Ended> {
        match self.infers.poll_next_unpin(cx) {
            Poll::Ready(ended) => ended,
            Poll::Pending => None,
        }
    }

    fn spawn(
        &self,
        worker: u32,
        cancel: &CancellationToken,
        work: impl Future<Output = LinkState> + Send + 'static,
    ) {
        let (connection, ended) = (self.links[worker as usize].connection, self.ended.0.clone());
        // Sending fails only once the run has been dropped.
        let work = work.map(move |progress| drop(ended.send((worker, connection, progress))));
        self.tasks.spawn(cancel.clone().run_until_cancelled_owned(work));
    }

    fn tell(&mut self, engine: &mut Engine, worker: u32, progress: LinkState) {
        match progress {
            LinkState::Connected(Connected { capabilities, fixed, notes }) => {
                notes.iter().for_each(|note| engine.journal.note(note));
                self.links[worker as usize].capabilities = capabilities;
                engine.fix_models(worker, fixed);
                engine.link_up(worker, capabilities);
                self.read_counters(worker, true);
            }
            LinkState::Answered(answer) => {
                if answer.kind == Some(ActionKind::LoadWeights) {
                    self.read_counters(worker, false);
                }
                let may_have_news = answer.kind != Some(ActionKind::Infer);
                engine.answered(worker, answer);
                if may_have_news {
                    engine.take_notices(worker, || self.links[worker as usize].server.changes());
                }
            }
            LinkState::Counted { models, is_regular } => {
                models.iter().for_each(|(entry, counted)| engine.counted(worker, *entry, counted));
                engine.take_notices(worker, || self.links[worker as usize].server.changes());
                if is_regular {
                    self.read_counters(worker, true);
                }
            }
            LinkState::Failed(failure) => engine.drop_link(worker, failure),
            LinkState::Abandoned => {}
        }
    }

    /// They are also read at once at either end of a load, to tell the Infers beside it from the rest.
    fn read_counters(&self, worker: u32, is_regular: bool) {
        let Link { server, cancel, .. } = &self.links[worker as usize];
        let (server, pause) = (server.clone(), COUNTERS_EVERY.min(self.settings.interval / 2));
        self.spawn(worker, cancel, async move {
            if is_regular {
                sleep(pause).await;
            }
            LinkState::Counted { models: server.count_all().await, is_regular }
        });
    }

    fn start(&mut self, worker: u32, order: Order) {
        let Link { server, connection, capabilities, cancel } = &self.links[worker as usize];
        let (server, connection, clock, kind) =
            (server.clone(), *connection, self.clock, order.task.kind());
        // Longer than the engine waits, so that it can count late results.
        let time_limit =
            2 * self.settings.limit_of(kind, capabilities) + self.settings.connect_timeout;
        let performing = async move { in_its_time(&*server, &order, clock, time_limit).await };
        if kind == ActionKind::LoadWeights {
            self.read_counters(worker, false);
        }
        match kind {
            ActionKind::Infer => self
                .infers
                .push(Box::pin(performing.map(move |progress| (worker, connection, progress)))),
            ActionKind::LoadWeights | ActionKind::EvictWeights => {
                self.spawn(worker, &self.cancel, performing)
            }
            _ => self.spawn(worker, cancel, performing),
        }
    }
}

impl<B: Backend> Links for HttpLinks<B> {
    fn receive(&mut self, session: &mut Session, task: &Waker) {
        self.count_cpu(&mut session.engine);
        while let Some((worker, connection, progress)) = self.next(&mut Context::from_waker(task)) {
            if connection == self.links[worker as usize].connection {
                sync_clock(&self.clock, &mut session.engine);
                self.tell(&mut session.engine, worker, progress);
                session.dispatch();
            }
        }
    }

    fn send(&mut self, engine: &mut Engine, task: &Waker) -> bool {
        let infers_before = self.infers.len();
        engine.out.orders.drain(..).for_each(|(worker, order)| self.start(worker, order));
        if self.infers.len() > infers_before {
            while let Some(ended) = self.next_infer(&mut Context::from_waker(task)) {
                // It cannot fail, since the other end is here too.
                let _ = self.ended.0.send(ended);
            }
        }
        for (worker, command) in engine.out.link_commands.drain(..) {
            let link = &mut self.links[worker as usize];
            link.connection += 1;
            std::mem::replace(&mut link.cancel, self.cancel.child_token()).cancel();
            if command == LinkCommand::Connect {
                let (server, cancel) = (link.server.clone(), link.cancel.clone());
                self.spawn(worker, &cancel, async move {
                    server.connect().await.map_or_else(LinkState::Failed, LinkState::Connected)
                });
            }
        }
        true
    }

    fn restore(&mut self) -> Option<Restoring<'_>> {
        self.infers.clear();
        self.links.iter().for_each(|link| link.cancel.cancel());
        self.tasks.close();
        let (links, tasks, time_limit) = (&self.links, &self.tasks, self.settings.load_timeout);
        links.iter().any(|link| link.server.has_moved_models()).then(|| {
            let restoring = async move {
                let _ = timeout(time_limit, tasks.wait()).await;
                let problems =
                    join_all(links.iter().map(|link| link.server.restore(time_limit))).await;
                let of_worker =
                    |(all, worker): (Vec<_>, u32)| all.into_iter().map(move |one| (worker, one));
                problems.into_iter().zip(0..).flat_map(of_worker).collect()
            };
            restoring.boxed()
        })
    }
}

/// Servers know no deadlines, so a job's are kept here, as far as sending it goes.
async fn in_its_time(
    server: &impl Backend,
    order: &Order,
    clock: Clock,
    time_limit: Duration,
) -> LinkState {
    if let Task::Run(job) = &order.task {
        let now = Time(clock.now_ns() - clock.started_ns());
        let start = job.earliest.map_or(now, |earliest| earliest.max(now));
        if start > job.latest {
            let status = match job.kind {
                ActionKind::Infer => Status::EXEC_TOO_LATE,
                ActionKind::LoadWeights => Status::LOAD_TOO_LATE,
                _ => Status::EVICT_TOO_LATE,
            };
            let ending = Ending::Failed(status, "it could not be sent in time".into());
            return LinkState::Answered(Answer::to(order, ending));
        }
        if start > now {
            Box::pin(sleep(start - now)).await;
        }
    }
    match timeout(time_limit, server.perform(order)).await {
        Ok(performed) => performed.map_or_else(LinkState::Failed, LinkState::Answered),
        Err(_) => LinkState::Abandoned,
    }
}
