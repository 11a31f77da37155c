//! Runs TLS handshakes on a thread of their own, so that unauthenticated connections take none of a
//! worker's time or connection slots.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::LazyLock,
    task::{Context, Poll, ready},
    thread,
    time::Duration,
};

use tokio::{
    net::TcpListener,
    runtime::{self, Handle},
    sync::mpsc,
    task::{self, AbortHandle, JoinSet},
    time,
};

use super::{PrivateStream, Secret};

/// Beyond this the oldest is dropped, so idle connections cannot keep a controller out.
pub(super) const MOST_HANDSHAKES: usize = 256;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// `accept` fails while files run short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// One for all the acceptors of a process, which may simulate thousands of workers.
static RUNTIME: LazyLock<io::Result<Handle>> = LazyLock::new(|| {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let serve = move || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new().name("handshakes".into()).spawn(serve).map(|_| handle)
});

type Admitted = (PrivateStream, SocketAddr);

/// It closes when this is dropped.
#[derive(Debug)]
pub(crate) struct Acceptor {
    admitted: mpsc::Receiver<Admitted>,
    task: AbortHandle,
}

impl Acceptor {
    pub fn open(listener: std::net::TcpListener, secret: Secret) -> io::Result<Self> {
        let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        let _entered = runtime.enter();
        let (sender, admitted) = mpsc::channel(1);
        let task = task::spawn(admit(TcpListener::from_std(listener)?, secret, sender));
        Ok(Self { admitted, task: task.abort_handle() })
    }

    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Admitted>> {
        let admitted = ready!(self.admitted.poll_recv(cx));
        let (mut stream, peer) = admitted.ok_or_else(|| io::Error::other("its task ended"))?;
        Poll::Ready(stream.move_here().map(|()| (stream, peer)))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn admit(listener: TcpListener, secret: Secret, admitted: mpsc::Sender<Admitted>) {
    let (mut handshakes, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let Ok((tcp, peer)) = listener.accept().await else {
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while handshakes.try_join_next().is_some() {}
        oldest_first.retain(|handshake| !handshake.is_finished());
        if oldest_first.len() == MOST_HANDSHAKES {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        let (secret, admitted) = (secret.clone(), admitted.clone());
        oldest_first.push_back(handshakes.spawn(async move {
            if let Ok(Ok(stream)) = time::timeout(HANDSHAKE_LIMIT, secret.accept(tcp)).await {
                let _ = admitted.send((stream, peer)).await;
            }
        }));
        // A burst of connections must not evict a handshake before it has been polled.
        task::yield_now().await;
    }
}
