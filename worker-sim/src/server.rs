//! Runs simulated workers on threads of their own, which share nothing but the word to stop.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    thread::JoinHandle,
};

use clockwork_io::{Clock, Secret, reserve_open_files};
use tokio::{sync::watch, task::JoinSet};

use crate::{Simulator, expanding::Expanding};

/// A listener, a timer and one connection.
const FILES_PER_WORKER: usize = 3;
/// Its runtime's poller, twice, and its waker.
const FILES_PER_THREAD: usize = 3;

/// Simulated workers that are listening. Dropping it stops them and closes their connections.
#[derive(Debug)]
#[must_use = "the workers stop when this is dropped"]
pub struct Server {
    addresses: Vec<SocketAddr>,
    stop: watch::Sender<bool>,
    threads: Vec<JoinHandle<Option<io::Error>>>,
}

impl Simulator {
    /// Starts serving over TCP. Port 0 gives each worker a free port; any other is the first of
    /// consecutive ports. The caller needs no async runtime.
    pub fn listen(&self, address: impl ToSocketAddrs) -> io::Result<Server> {
        self.listen_with(address, None)
    }

    pub(crate) fn listen_with(
        &self,
        address: impl ToSocketAddrs,
        secret: Option<Secret>,
    ) -> io::Result<Server> {
        let threads = self.threads.min(self.workers) as usize;
        reserve_open_files(FILES_PER_WORKER * self.workers as usize + FILES_PER_THREAD * threads)?;
        let wanted: Vec<_> = address.to_socket_addrs()?.collect();
        let listeners = (0..self.workers).map(|worker| {
            let mut choices = wanted.clone();
            for choice in choices.iter_mut().filter(|choice| choice.port() != 0) {
                let port = u16::try_from(u32::from(choice.port()) + worker);
                choice.set_port(port.map_err(|_| {
                    io::Error::new(io::ErrorKind::InvalidInput, "the ports would pass 65535")
                })?);
            }
            worker_core::bind(&choices[..])
        });
        let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
        let addresses =
            listeners.iter().map(|listener| listener.local_addr()).collect::<io::Result<_>>()?;

        // Dealt in turn, so that a controller of only the first few still has all the threads.
        let mut shares: Vec<_> = std::iter::repeat_with(Vec::new).take(threads).collect();
        for (listener, worker) in listeners.into_iter().zip(0..) {
            shares[worker as usize % threads].push((worker, listener));
        }
        let (stop, clock) = (watch::Sender::new(false), Clock::start());
        let mut server = Server { addresses, stop, threads: Vec::new() };
        for share in shares {
            server.threads.push(self.spawn(share, secret.clone(), clock, server.stop.clone())?);
        }
        Ok(server)
    }

    /// A thread that serves these workers until `stop` is set, and sets it if one of them fails.
    fn spawn(
        &self,
        workers: Vec<(u32, TcpListener)>,
        secret: Option<Secret>,
        clock: Clock,
        stop: watch::Sender<bool>,
    ) -> io::Result<JoinHandle<Option<io::Error>>> {
        // The thread waits for its helpers, so a single one would gain nothing.
        let helpers = (self.threads / self.workers).max(1) as usize;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .max_blocking_threads(helpers)
            .thread_name("worker-sim-lz4")
            .build()?;
        let (simulator, mut stopped) = (self.clone(), stop.subscribe());
        std::thread::Builder::new().name("worker-sim".into()).spawn(move || {
            let mut tasks = JoinSet::new();
            // Made here, so that no two threads' workers share a cache line.
            for (worker, listener) in workers {
                let mut service = simulator.service(worker);
                service.device_mut().id =
                    Some(format!("{:016x}", RandomState::new().hash_one(worker)));
                let service = Expanding::new(service, helpers > 1);
                let serving = worker_core::serve(listener, secret.clone(), service, clock);
                tasks.spawn_on(async { serving.await.err() }, runtime.handle());
            }
            let stopping = async move { stopped.wait_for(|&stop| stop).await.ok().and(None) };
            tasks.spawn_on(stopping, runtime.handle());
            let ended = runtime.block_on(tasks.join_next());
            stop.send_replace(true);
            ended?.unwrap_or_else(|panic| Some(io::Error::other(panic)))
        })
    }
}

impl Server {
    /// Where the first worker listens.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Where each worker listens.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Blocks for as long as the workers serve, which is for good unless the system fails them.
    pub fn wait(mut self) -> io::Error {
        self.join().unwrap_or_else(|| io::Error::other("its thread ended"))
    }

    fn join(&mut self) -> Option<io::Error> {
        let errors = self.threads.drain(..).filter_map(|thread| thread.join().ok().flatten());
        errors.reduce(|first, _| first)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.send_replace(true);
        self.join();
    }
}
