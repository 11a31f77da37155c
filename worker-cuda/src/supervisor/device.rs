//! The GPUs' processes as a [`Device`]. Threads do the talking, so the server never waits.

use std::{
    io::{self, BufReader},
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::Arc,
    task::{Context, Poll},
    thread::{self, JoinHandle},
    time::Duration,
};

use borsh::BorshDeserialize;
use clockwork_io::Clock;
use clockwork_proto::Fact;
use crossbeam_channel::Receiver;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use worker_core::{Device, Finished, Job, Lane};

use super::{
    collectives,
    dispatch::{Dispatch, Gpu},
    health::Health,
    process::Process,
    registration::Model,
    start::{Absence, Started},
};
use crate::messages::{self, Direction, FoundNccl, INFER_DEPTH, MOVE_DEPTH, Report, Request, Run};

const INSPECTION_PERIOD: Duration = Duration::from_millis(100);
/// For a process to take a request. Its main thread does nothing but read them.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Supervised {
    cache_pages: Vec<u32>,
    shared: Arc<Shared>,
    outcomes: mpsc::UnboundedReceiver<(Lane, Finished<Model>)>,
}

struct Shared {
    healths: Vec<Arc<Health>>,
    dispatch: Mutex<Dispatch>,
    /// Each ends when its process has.
    writers: Mutex<Vec<JoinHandle<()>>>,
}

impl Supervised {
    pub fn new(
        cards: Vec<Started>,
        nccl: FoundNccl,
        hang_limit: Duration,
        clock: Clock,
    ) -> io::Result<Self> {
        let (sender, outcomes) = mpsc::unbounded_channel();
        let healths: Vec<_> = cards.iter().map(|card| card.health.clone()).collect();
        let connect = |health: &Arc<Health>| {
            // The lanes' depths bound this.
            let (sender, requests) = crossbeam_channel::unbounded();
            (Gpu::new(health.clone(), sender), requests)
        };
        let (gpus, requests): (_, Vec<_>) = healths.iter().map(connect).unzip();
        // Each GPU's lane has one order at a time.
        let (orders, tasks) = crossbeam_channel::unbounded();
        let version = nccl.clone().map(|(_, version)| (orders, version));
        let dispatch = Dispatch::new(gpus, version, sender, clock).into();
        let shared = Arc::new(Shared { healths, dispatch, writers: Mutex::default() });

        let cache_pages = cards.iter().map(|card| card.cache_pages).collect();
        for (id, (card, requests)) in cards.into_iter().zip(requests).enumerate() {
            match card.process {
                Ok(process) => shared.attend(id, process, requests)?,
                Err(Absence::Lost(why)) => shared.dispatch.lock().lose(id, &why),
                Err(Absence::LeftAlone(why)) => shared.dispatch.lock().leave_alone(id, &why),
            }
        }
        if let (Ok((library, _)), shared) = (nccl, shared.clone()) {
            let reply = move |id, reply| shared.dispatch.lock().finish_collective(id, &reply);
            thread::Builder::new()
                .name("collectives".into())
                .spawn(|| collectives::serve(library, tasks, reply))?;
        }
        let inspected = shared.clone();
        thread::Builder::new().name("inspector".into()).spawn(move || {
            loop {
                thread::sleep(INSPECTION_PERIOD);
                inspected.dispatch.lock().inspect(hang_limit);
            }
        })?;
        Ok(Self { cache_pages, shared, outcomes })
    }

    /// Ends the processes and waits for them, so that the cards are free once the worker has gone.
    pub fn stopper(&self) -> impl FnOnce() + use<> {
        let shared = self.shared.clone();
        move || {
            shared.dispatch.lock().shut_down();
            shared.writers.lock().drain(..).for_each(|writer| drop(writer.join()));
        }
    }
}

impl Shared {
    fn attend(
        self: &Arc<Self>,
        id: usize,
        process: Process,
        requests: Receiver<Request>,
    ) -> io::Result<()> {
        let socket = process.socket.get_ref();
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        // Nothing is left in the process's own buffer: it reports only when it is asked.
        let (reports, socket) = (BufReader::new(socket.try_clone()?), socket.try_clone()?);
        let process = Arc::new(Mutex::new(process));
        let thread = |role| thread::Builder::new().name(format!("gpu{id}-{role}"));

        let (shared, dying) = (self.clone(), process.clone());
        thread("reader").spawn(move || {
            shared.read_reports(id, reports);
            let why = dying.lock().await_end();
            shared.healths[id].monitor.process_ended();
            shared.dispatch.lock().lose(id, &why);
        })?;
        let writer = thread("writer").spawn(move || {
            let _ = requests.iter().try_for_each(|request| messages::send(&socket, &request));
            // It exits when it sees this, unless it is stuck.
            let _ = socket.shutdown(Shutdown::Write);
            let mut process = process.lock();
            process.await_end();
            process.kill();
        })?;
        self.writers.lock().push(writer);
        Ok(())
    }

    fn read_reports(&self, id: usize, mut reports: BufReader<UnixStream>) {
        while let Ok(report) = Report::deserialize_reader(&mut reports) {
            self.dispatch.lock().on_report(id, report);
        }
    }
}

impl Device for Supervised {
    type Model = Model;

    fn cache_pages(&self) -> Vec<u32> {
        self.cache_pages.clone()
    }

    fn facts(&mut self, gpu: u32, _now_ns: u64) -> Vec<Fact> {
        self.shared.healths[gpu as usize].to_wire()
    }

    fn depth(&self, lane: Lane) -> usize {
        match lane {
            Lane::Registry => 1,
            Lane::Weights(_) => MOVE_DEPTH,
            Lane::Execution(_) => INFER_DEPTH,
        }
    }

    fn start(&mut self, lane: Lane, _at_ns: u64, job: Job<'_, Model>) -> Option<Finished<Model>> {
        let (id, mut dispatch) = (lane.gpu() as usize, self.shared.dispatch.lock());
        match job {
            Job::Register { path, max_batch_size } => dispatch.register(path, max_batch_size),
            Job::Load { model, pages } => dispatch.move_weights(id, *model, Direction::Load, pages),
            Job::Evict { model, pages } => {
                dispatch.move_weights(id, *model, Direction::Evict, pages)
            }
            Job::Infer { model, pages, padded_batch_size: padded_batch, input, .. } => {
                let run = Run { pages: pages.into(), padded_batch, input, peers: Vec::new() };
                dispatch.infer(id, *model, run);
            }
        }
        None
    }

    fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<(Lane, Finished<Model>)> {
        match self.outcomes.poll_recv(cx) {
            Poll::Ready(Some(outcome)) => Poll::Ready(outcome),
            _ => Poll::Pending,
        }
    }
}
