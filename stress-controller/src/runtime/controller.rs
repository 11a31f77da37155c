//! Starts a run, and reaches into it from outside.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Waker},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{builder::Builder, handle::Handle, launch::Launch, threads};
use crate::{
    engine::{Closure, Context, Mail, Policy, Session},
    report::Summary,
    types::{Capabilities, MAX_OUTSTANDING, Refused, StartError},
};

/// A run that is ready to start. It needs a Tokio runtime with I/O enabled, and takes one task
/// unless it is given [threads](Builder::threads).
#[must_use]
pub struct Controller {
    pub(crate) builder: Builder,
    pub(super) capabilities: Capabilities,
    pub(super) stop: CancellationToken,
    pub(super) signal: Arc<Signal>,
}

impl Controller {
    /// Starts with no workers, no models and the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(super) fn new(builder: Builder, capabilities: Capabilities) -> Self {
        Self { builder, capabilities, stop: CancellationToken::new(), signal: Arc::default() }
    }

    /// Something that can stop the run from any thread.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.stop.clone())
    }

    /// Connects and runs the policy. Awaiting it gives the summary, and the policy back.
    pub fn run<P: Policy>(mut self, policy: P) -> Run<P> {
        let mailbox = Mailbox {
            messages: Arc::new(Mutex::new(Some(Vec::new()))),
            signal: self.signal.clone(),
        };
        let inbox = Inbox(mailbox.clone());
        let future = Box::pin(async move {
            let Builder { settings, workers, threads, .. } = &mut self.builder;
            settings.batch = settings.batch.max(policy.largest_batch());
            let policies = threads.policies(policy, workers.len(), &self.capabilities);
            let (launch, engines) = Launch::prepare(self, policies.len()).await?;
            let session = |(engine, policy)| Arc::new(Mutex::new(Session::new(engine, policy)));
            let sessions: Vec<_> = engines.into_iter().zip(policies).map(session).collect();
            sessions[0].lock().hooks.mail = Some(inbox.into_mail());
            let summary = launch.run(sessions.iter().map(|it| it.clone() as _).collect()).await?;
            let policies = sessions.into_iter().map(|session| {
                Arc::into_inner(session).expect("its driver has ended").into_inner().hooks.policy
            });
            Ok((summary, threads::join(policies)))
        });
        Run { future, mailbox }
    }

    /// Connects, and leaves the deciding to async code that holds the handle.
    pub async fn connect(self) -> Result<Handle, StartError> {
        Handle::connect(self).await
    }
}

type Ending<P> = Result<(Summary, P), StartError>;

/// A policy's run, which does nothing until it is awaited. Dropping it closes the connections at
/// once; a [`Stopper`] drains them first.
#[must_use = "a run does nothing until it is awaited"]
pub struct Run<P> {
    future: Pin<Box<dyn Future<Output = Ending<P>> + Send>>,
    mailbox: Mailbox<P>,
}

impl<P> Run<P> {
    /// A way to send the policy messages from other tasks and threads. Its forks get none.
    pub fn mailbox(&self) -> Mailbox<P> {
        self.mailbox.clone()
    }
}

impl<P> Future for Run<P> {
    type Output = Result<(Summary, P), StartError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.future.as_mut().poll(cx)
    }
}

/// Wakes the driver from outside.
#[derive(Debug, Default)]
pub(crate) struct Signal(Mutex<Option<Waker>>);

impl Signal {
    pub fn wake(&self) {
        let task = self.0.lock().take();
        task.into_iter().for_each(Waker::wake);
    }

    /// Has `task` woken next time. Returns whether it was woken since the last call, or is new.
    pub fn register(&self, task: &Waker) -> bool {
        let mut known = self.0.lock();
        let is_new = !known.as_ref().is_some_and(|known| known.will_wake(task));
        if is_new {
            *known = Some(task.clone());
        }
        is_new
    }
}

/// Stops a run from outside.
#[derive(Clone, Debug)]
pub struct Stopper(pub(super) CancellationToken);

impl Stopper {
    /// Drains the run and ends it. One that had a duration to go is `incomplete`.
    pub fn stop(&self) {
        self.0.cancel();
    }
}

/// Sends messages to a running policy. A message is a closure, which runs like a hook.
pub struct Mailbox<P> {
    /// `None` once the run has ended.
    messages: Arc<Mutex<Option<Vec<Closure<P>>>>>,
    signal: Arc<Signal>,
}

impl<P> Clone for Mailbox<P> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), signal: self.signal.clone() }
    }
}

impl<P> Mailbox<P> {
    /// Queues a message. They run in order once the run has started, and are dropped if it ends first.
    pub fn send(
        &self,
        message: impl FnOnce(&mut P, &mut Context<'_, P>) -> Result<(), Refused> + Send + 'static,
    ) -> Result<(), Refused> {
        match &mut *self.messages.lock() {
            None => return Err(Refused::Stopping),
            Some(messages) if messages.len() >= MAX_OUTSTANDING => return Err(Refused::Full),
            Some(messages) => messages.push(Box::new(message)),
        }
        self.signal.wake();
        Ok(())
    }
}

/// The policy's end of a mailbox. Dropping it closes the mailbox.
struct Inbox<P>(Mailbox<P>);

impl<P: Policy> Inbox<P> {
    fn into_mail(self) -> Mail<P> {
        Box::new(move || self.take_all())
    }

    fn take_all(&self) -> Vec<Closure<P>> {
        self.0.messages.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl<P> Drop for Inbox<P> {
    fn drop(&mut self) {
        let undelivered = self.0.messages.lock().take();
        drop(undelivered);
    }
}
