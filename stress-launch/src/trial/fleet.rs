//! A worker on each node of a check, for as long as the launcher lives. No directory is kept.

use std::{
    collections::BTreeMap,
    env, fs,
    io::Write,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use clockwork_io::Secret;
use parking_lot::Mutex;
use stress_controller::Endpoint;
use stress_report::hosts;
use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;

use super::{
    order::{IDLE_TICK, Order, Owner, Port, TOLD_TO_STOP},
    remote::{Remote, Transport, binary::Binary, srun},
    secret::Source,
    store::{self, Mode},
    worker_command::SECRET_ON_STDIN,
};
use crate::{Failure, messages::say, text::printable, worker_list::node_name};

/// For registering models and draining, beyond the check's own length.
const SLURM_MARGIN: Duration = Duration::from_secs(15 * 60);
/// The pipes of a session and of a tunnel, the program while it is copied, and the connection.
const FILES_PER_NODE: usize = 6;
const FIRST_NEWS: Duration = Duration::from_secs(5);
const SLOWEST_NEWS: Duration = Duration::from_secs(60);

pub struct Request<'a> {
    pub mode: Mode,
    pub nodes: &'a [String],
    /// This program's arguments for being the worker.
    pub worker: &'a [String],
    /// More variables for its environment.
    pub env: Vec<(String, String)>,
    pub has_secret: bool,
    pub start_timeout: Duration,
    /// How long the workers are needed once all have come.
    pub length: Duration,
    pub partition: Option<&'a str>,
    pub srun: &'a [String],
}

pub struct Node {
    /// Where its worker listens, or why it has none.
    pub route: Result<Endpoint, String>,
    /// As many as Slurm says that it has.
    pub gpus: Option<u32>,
}

/// Dropping it stops the workers, and waits until they have gone.
pub struct Fleet {
    /// In the order asked for.
    pub nodes: Vec<Node>,
    pub secret: Option<Secret>,
    stop: CancellationToken,
    supervisors: Vec<JoinHandle<()>>,
}

/// By the node's place in the list.
type News = (usize, Result<Endpoint, String>);

struct Supervisor {
    place: usize,
    /// Until its worker listens.
    update: Option<mpsc::Sender<News>>,
    node: Arc<Starting>,
}

/// A node that has no worker yet.
struct Starting {
    stop: CancellationToken,
    state: Mutex<&'static str>,
}

impl Fleet {
    /// Starts them all at once, and names those that are left out. Fails if none comes.
    pub fn start(request: &Request<'_>, interrupt: &CancellationToken) -> Result<Self, Failure> {
        let names: Vec<_> = request.nodes.iter().map(|node| node_name(node)).collect();
        clockwork_io::reserve_open_files(FILES_PER_NODE * names.len())
            .map_err(Failure::could_not_start)?;
        let jobs = (request.mode == Mode::Slurm).then(|| srun::Jobs {
            name: format!("stressctl-check.{}", store::random_id()),
            time: request.start_timeout.saturating_add(request.length + SLURM_MARGIN),
            partition: request.partition,
            users_options: request.srun,
        });
        let known = jobs.as_ref().map(|_| srun::nodes()).transpose()?.unwrap_or_default();
        let text = request.has_secret.then(Secret::invent).transpose();
        let text = text.map_err(Failure::could_not_start)?;
        let secret = text.as_ref().map(|text| Secret::new(text.as_bytes())).transpose();
        let secret = secret.map_err(Failure::could_not_start)?;
        // srun does not encrypt what it carries. The file goes once the workers have read it.
        let file =
            text.as_ref().filter(|_| jobs.is_some()).map(|it| shared_file(it)).transpose()?;
        let source = file.as_ref().map(|file| Source::File(file.path().into()));
        let shared = Arc::new((Binary::own()?, request.order(source.or(text.map(Source::Text)))));

        let stop = CancellationToken::new();
        let mut fleet = Self { nodes: Vec::new(), secret, stop, supervisors: Vec::new() };
        let (update, heard) = mpsc::channel();
        let mut awaited = BTreeMap::new();
        say(format!("starting a worker on {} node(s)", names.len()));
        for (place, (node, &name)) in request.nodes.iter().zip(&names).enumerate() {
            let transport = match (&jobs, known.get(name)) {
                (None, _) => Ok(Transport::Ssh(node.clone())),
                (Some(_), None) => Err("Slurm has no such node in any partition".into()),
                (Some(jobs), Some(node)) => {
                    node.obstacle.clone().map_or(Ok(Transport::Srun(jobs.options(name, node))), Err)
                }
            };
            let state = if jobs.is_some() { "waiting for Slurm" } else { "no answer to ssh yet" };
            let node = Arc::new(Starting { stop: fleet.stop.child_token(), state: state.into() });
            awaited.insert(place, node.clone());
            let supervisor = Supervisor { place, update: Some(update.clone()), node };
            match transport.and_then(|transport| supervisor.spawn(name, transport, shared.clone()))
            {
                Ok(thread) => fleet.supervisors.push(thread),
                Err(cause) => drop(update.send((place, Err(cause)))),
            }
            let gpus = known.get(name).and_then(|node| node.gpus);
            fleet.nodes.push(Node { route: Err("its supervisor failed".into()), gpus });
        }
        drop(update);
        let wait = Wait { names, awaited, jobs, limit: request.start_timeout };
        wait.gather(&heard, &mut fleet.nodes, interrupt)?;
        match fleet.nodes.iter().any(|node| node.route.is_ok()) {
            true => Ok(fleet),
            false => Err(Failure::could_not_start(format!(
                "no node has a worker, so nothing was tested\nbad hosts: {}",
                hosts::range(request.nodes.iter().map(|node| node_name(node)))
            ))),
        }
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.stop.cancel();
        self.supervisors.drain(..).for_each(|supervisor| drop(supervisor.join()));
    }
}

impl Request<'_> {
    fn order(&self, secret: Option<Source>) -> Order {
        let words = ["stressctl"]
            .into_iter()
            .chain(self.worker.iter().map(String::as_str))
            .chain(["--listen={address}"]);
        let words = words.chain(secret.as_ref().map(|_| SECRET_ON_STDIN));
        Order {
            mode: self.mode,
            program: "stressctl".into(),
            words: words.map(String::from).collect(),
            env: self.env.clone(),
            folder: ".".into(),
            index: 0,
            port: Port::Announced,
            secret,
        }
    }
}

/// In the current folder or else at home, and readable by its owner alone.
fn shared_file(secret: &str) -> Result<NamedTempFile, Failure> {
    let make = |folder| tempfile::Builder::new().prefix(".stressctl-secret.").tempfile_in(folder);
    let file =
        fs::canonicalize(".").and_then(make).or_else(|error| make(env::home_dir().ok_or(error)?));
    let written = file.and_then(|mut file| {
        file.write_all(secret.as_bytes()).and_then(|()| file.as_file().sync_all()).map(|()| file)
    });
    written.map_err(|error| Failure::could_not_start(format!("cannot store the secret: {error}")))
}

impl Supervisor {
    fn spawn(
        mut self,
        name: &str,
        transport: Transport,
        shared: Arc<(Binary, Order)>,
    ) -> Result<JoinHandle<()>, String> {
        let name = name.to_owned();
        let keep = move || {
            let remote = Remote { transport, binary: &shared.0, order: &shared.1, log: None };
            let cause = remote.run(&mut self).unwrap_or_else(|failure| failure.message);
            match self.update {
                Some(update) => drop(update.send((self.place, Err(format!("its worker {cause}"))))),
                None if self.node.stop.is_cancelled() => {}
                None => say(printable(&format!("{name}: its worker {cause}"))),
            }
        };
        thread::Builder::new().spawn(keep).map_err(|error| format!("no thread for it: {error}"))
    }
}

impl Owner for Supervisor {
    fn wants_it_stopped(&mut self) -> bool {
        self.node.stop.is_cancelled()
    }

    fn starting(&mut self, state: &'static str) {
        *self.node.state.lock() = state;
    }

    fn listening(&mut self, address: String, _: u32) -> Result<(), Failure> {
        let address = address.parse().map_err(Failure::failed)?;
        if !self.node.stop.is_cancelled() {
            let _ = self.update.take().map(|update| update.send((self.place, Ok(address))));
        }
        Ok(())
    }
}

struct Wait<'a> {
    names: Vec<&'a str>,
    /// By place.
    awaited: BTreeMap<usize, Arc<Starting>>,
    jobs: Option<srun::Jobs<'a>>,
    limit: Duration,
}

impl Wait<'_> {
    fn gather(
        mut self,
        heard: &mpsc::Receiver<News>,
        nodes: &mut [Node],
        interrupt: &CancellationToken,
    ) -> Result<(), Failure> {
        let (began, mut next_news) = (Instant::now(), FIRST_NEWS);
        let mut late = None;
        while !self.awaited.is_empty() {
            if interrupt.is_cancelled() {
                return Err(Failure::failed("it was stopped before the workers had come"));
            }
            if late.is_none() && began.elapsed() >= self.limit {
                late = Some(self.reasons());
                self.awaited.values().for_each(|node| node.stop.cancel());
            } else if late.is_none() && began.elapsed() >= next_news {
                self.tell_who_is_awaited();
                next_news += next_news.min(SLOWEST_NEWS);
            }
            let (place, mut route) = match heard.recv_timeout(IDLE_TICK) {
                Ok(update) => update,
                Err(mpsc::RecvTimeoutError::Timeout) => continue,
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            };
            if let Some(reasons) = &late {
                let never = format!("never came in {}", humantime::format_duration(self.limit));
                route = Err(match (reasons.get(self.names[place]), route) {
                    (Some(reason), _) => format!("its worker {never}: {reason}"),
                    (None, Err(cause)) => cause.replace(TOLD_TO_STOP, &never),
                    (None, Ok(_)) => format!("its worker {never}"),
                });
            }
            if let Err(cause) = &route {
                say(printable(&format!("{} is left out: {cause}", self.names[place])));
            }
            self.awaited.remove(&place);
            nodes[place].route = route;
        }
        Ok(())
    }

    fn reasons(&self) -> std::collections::HashMap<String, String> {
        self.jobs.as_ref().map(srun::Jobs::waiting).unwrap_or_default()
    }

    fn tell_who_is_awaited(&self) {
        let reasons = self.reasons();
        let mut by_state = BTreeMap::<_, Vec<_>>::new();
        for (&place, node) in &self.awaited {
            let (name, state) = (self.names[place], *node.state.lock());
            by_state.entry(reasons.get(name).map_or(state, String::as_str)).or_default().push(name);
        }
        say(format!("waiting for {} node(s):", self.awaited.len()));
        for (state, names) in by_state {
            say(printable(&format!("  {}: {state}", hosts::range(names.into_iter()))));
        }
    }
}
