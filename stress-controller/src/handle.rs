//! The controller without a policy: async code submits actions and awaits them.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use clockwork_io::Clock;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::{
    Action, Completion, Controller, GpuId, ModelId, Policy, Profile, Refused, Request, Residency,
    StartError, Stopper, Time, controller::Inbox, driver::Driver, engine::Engine, report::Summary,
    session::Session,
};

/// Every action has a callback, so no hook has anything to do.
struct NoPolicy;

impl Policy for NoPolicy {}

/// Submits actions from async code, from [`Controller::connect`]. Clones share the one run, which
/// is stopped when the last is dropped.
///
/// Methods that only read panic if given another controller's ids.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    session: Arc<Mutex<Session<NoPolicy>>>,
    clock: Clock,
    stopper: Stopper,
    summary: watch::Receiver<Option<Summary>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}

/// Completes what is outstanding if the runtime drops the driver's task before the run is over.
struct CloseOnDrop(Arc<Mutex<Session<NoPolicy>>>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let mut session = self.0.lock();
        if !session.engine.is_over() {
            session.engine.abort("its runtime shut down".into());
            session.engine.close();
            session.dispatch();
        }
    }
}

impl Handle {
    pub(crate) async fn connect(controller: Controller) -> Result<Self, StartError> {
        let stopper = controller.stopper();
        let mut driver =
            Driver::new(controller.builder, controller.signal, Inbox(None), NoPolicy).await?;
        driver.run_until(Engine::has_started).await;
        let (publish, summary) = watch::channel(None);
        let (session, clock) = (driver.session.clone(), driver.clock);
        if session.lock().engine.is_over() {
            publish.send_replace(Some(driver.conclude().await?));
        } else {
            let close = CloseOnDrop(session.clone());
            tokio::spawn(async move {
                let _close = close;
                driver.run_until(|_| false).await;
                publish.send_replace(driver.conclude().await.ok());
            });
        }
        Ok(Self(Arc::new(Shared { session, clock, stopper, summary })))
    }

    /// Acts on the session at the present time, and has the driver follow it up.
    fn act<T>(&self, action: impl FnOnce(&mut Session<NoPolicy>) -> T) -> T {
        let mut session = self.0.session.lock();
        session.engine.set_time(self.now());
        let outcome = action(&mut session);
        drop(session);
        self.0.stopper.0.wake();
        outcome
    }

    /// Sends an action. It goes whether or not the future is awaited, and completes exactly once.
    pub fn submit(&self, gpu: GpuId, action: Action) -> Result<Submitted, Refused> {
        let (complete, completion) = oneshot::channel();
        self.act(|session| {
            session.split().1.submit_then(gpu, action, |_, _, done| {
                // The caller need not wait for it.
                let _ = complete.send(done);
                Ok(())
            })
        })?;
        Ok(Submitted(completion))
    }

    /// See [`Context::record`](crate::Context::record).
    pub fn record(&self, request: Request) {
        self.act(|session| session.engine.record_request(request));
    }

    /// Drains the run and ends it, as planned: it is not `incomplete`.
    pub async fn finish(&self) -> Summary {
        self.act(|session| session.engine.finish());
        let published =
            self.0.summary.clone().wait_for(Option::is_some).await.map(|summary| summary.clone());
        published.ok().flatten().unwrap_or_else(|| self.0.session.lock().engine.summary(None))
    }

    /// The present time.
    pub fn now(&self) -> Time {
        Time(self.0.clock.now_ns() - self.0.clock.started_ns())
    }

    /// The GPUs that take actions at present.
    pub fn gpus(&self) -> Vec<GpuId> {
        let engine = &self.0.session.lock().engine;
        (0..)
            .map(GpuId)
            .zip(&engine.gpus)
            .filter(|(_, books)| books.is_ready)
            .map(|(gpu, _)| gpu)
            .collect()
    }

    /// A GPU's worker, as its address was spelled, and its number there.
    pub fn location(&self, gpu: GpuId) -> (String, u32) {
        let engine = &self.0.session.lock().engine;
        (engine.gpu(gpu).worker().into(), engine.gpu(gpu).number())
    }

    /// Every copy of every model.
    pub fn models(&self) -> Vec<ModelId> {
        self.0.session.lock().split().1.models().collect()
    }

    /// The path of the model of which this is a copy.
    pub fn model_path(&self, model: ModelId) -> String {
        self.0.session.lock().split().1.model_path(model).into()
    }

    /// Whether the GPU holds the model.
    pub fn residency(&self, gpu: GpuId, model: ModelId) -> Residency {
        self.0.session.lock().engine.gpu(gpu).residency(model)
    }

    /// The profile of the model that the GPU's worker gave.
    pub fn profile(&self, gpu: GpuId, model: ModelId) -> Profile {
        self.0.session.lock().engine.gpu(gpu).profile(model).clone()
    }
}

/// An accepted action. Awaiting it gives its completion; dropping it does not cancel it.
#[derive(Debug)]
pub struct Submitted(oneshot::Receiver<Completion>);

impl Future for Submitted {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Completion> {
        Pin::new(&mut self.0)
            .poll(cx)
            .map(|done| done.expect("the session completes every action before it is dropped"))
    }
}
