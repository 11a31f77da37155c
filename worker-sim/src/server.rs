//! Runs simulated workers on a thread of their own.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    thread::JoinHandle,
};

use clockwork_io::{Clock, Secret, reserve_open_files};
use tokio::{sync::oneshot, task::JoinSet};

use crate::Simulator;

/// A listener, a timer and one connection.
const FILES_PER_WORKER: usize = 3;

/// Simulated workers that are listening. Dropping it stops them and closes their connections.
#[derive(Debug)]
#[must_use = "the workers stop when this is dropped"]
pub struct Server {
    addresses: Vec<SocketAddr>,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Option<io::Error>>>,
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
        reserve_open_files(FILES_PER_WORKER * self.workers as usize)?;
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

        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (stop, stopped) = oneshot::channel();
        let (clock, mut tasks) = (Clock::start(), JoinSet::new());
        for (listener, worker) in listeners.into_iter().zip(0..) {
            let serving = worker_core::serve(listener, secret.clone(), self.service(worker), clock);
            tasks.spawn_on(async { serving.await.err() }, runtime.handle());
        }
        tasks.spawn_on(async { stopped.await.map_or(None, |()| None) }, runtime.handle());
        let thread = std::thread::Builder::new().name("worker-sim".into()).spawn(move || {
            runtime
                .block_on(tasks.join_next())?
                .unwrap_or_else(|panic| Some(io::Error::other(panic)))
        })?;
        Ok(Server { addresses, stop: Some(stop), thread: Some(thread) })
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
        let error = self.thread.take().and_then(|thread| thread.join().ok()).flatten();
        error.unwrap_or_else(|| io::Error::other("its thread ended"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.stop.take());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
