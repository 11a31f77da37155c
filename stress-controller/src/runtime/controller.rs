//! Starts a run, and reaches into it from outside.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Waker},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{builder::Builder, driver::Driver, handle::Handle};
use crate::{
    engine::{Closure, Context, Policy, Session},
    report::Summary,
    types::{Capabilities, MAX_OUTSTANDING, Refused, StartError},
};

/// A run that is ready to start. It needs a Tokio runtime with I/O enabled, and takes one task.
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
    pub fn run<P: Policy>(self, policy: P) -> Run<P> {
        let mailbox = Mailbox {
            messages: Arc::new(Mutex::new(Some(Vec::new()))),
            signal: self.signal.clone(),
        };
        let inbox = Inbox(Some(mailbox.clone()));
        let future = Box::pin(async move {
            let mut driver = Driver::new(self, inbox, policy).await?;
            driver.run_until(|_| false).await;
            let summary = driver.conclude().await?;
            let session =
                Arc::into_inner(driver.session).expect("only a Handle shares the session");
            Ok((summary, session.into_inner().policy))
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
    /// A way to send the policy messages from other tasks and threads.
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

    /// Has `task` woken next time.
    pub fn register(&self, task: &Waker) {
        self.0.lock().get_or_insert_with(|| task.clone()).clone_from(task);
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

/// The driver's end of a mailbox, if it has one. Dropping it closes the mailbox.
pub(crate) struct Inbox<P>(pub Option<Mailbox<P>>);

impl<P: Policy> Inbox<P> {
    pub fn deliver(&self, session: &mut Session<P>) {
        let messages = self
            .0
            .as_ref()
            .and_then(|mailbox| mailbox.messages.lock().as_mut().map(std::mem::take));
        for message in messages.into_iter().flatten() {
            let (policy, mut cx) = session.split();
            let outcome = message(policy, &mut cx);
            session.settle(outcome);
            session.dispatch();
        }
    }
}

impl<P> Drop for Inbox<P> {
    fn drop(&mut self) {
        let undelivered = self.0.as_ref().map(|mailbox| mailbox.messages.lock().take());
        drop(undelivered);
    }
}
