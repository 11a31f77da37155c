//! The controller without a policy: async code submits actions and awaits them.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use clockwork_io::Clock;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{
    controller::{Controller, Signal, Stopper},
    events::{GpuEvents, Relay},
    launch::Launch,
};
use crate::{
    engine::{Hooked, Session, TimerId},
    links::sync_clock,
    report::Summary,
    types::{
        Action, Completion, GpuId, ModelId, Profile, Refused, Request, Residency, StartError, Time,
    },
};

/// Submits actions from async code, from [`Controller::connect`]. Clones share the one run, which
/// is stopped when the last is dropped.
///
/// Methods that only read panic if given another controller's ids.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub session: Arc<Mutex<Session<Hooked<Relay>>>>,
    /// `None` in virtual time.
    pub clock: Option<Clock>,
    pub stopper: Stopper,
    pub signal: Arc<Signal>,
    pub summary: watch::Receiver<Option<Summary>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}

/// Completes what is outstanding if the runtime drops the driver's task before the run is over.
struct CloseOnDrop(Arc<Mutex<Session>>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let mut session = self.0.lock();
        if !session.engine.schedule.is_over() {
            session.engine.abort("its runtime shut down".into());
            session.engine.close();
            session.dispatch();
        }
    }
}

impl Handle {
    pub(crate) async fn connect(controller: Controller) -> Result<Self, StartError> {
        let (stopper, signal) = (controller.stopper(), controller.signal.clone());
        let (launch, mut engines) = Launch::prepare(controller, 1).await?;
        let session = Arc::new(Mutex::new(Session::new(engines.remove(0), Relay::default())));
        let (clock, mut driver) = (Some(launch.clock), launch.into_driver(session.clone())?);
        driver.run_until(|engine| engine.schedule.has_started()).await;
        let (publish, summary) = watch::channel(None);
        if session.lock().engine.schedule.is_over() {
            publish.send_replace(Some(driver.conclude().await?));
        } else {
            let close = CloseOnDrop(session.clone());
            tokio::spawn(async move {
                let _close = close;
                driver.run_until(|_| false).await;
                publish.send_replace(driver.conclude().await.ok());
            });
        }
        Ok(Self(Arc::new(Shared { session, clock, stopper, signal, summary })))
    }

    /// Acts on the session at the present time, and has the driver follow it up.
    fn act<T>(&self, action: impl FnOnce(&mut Session<Hooked<Relay>>) -> T) -> T {
        let mut session = self.0.session.lock();
        if let Some(clock) = &self.0.clock {
            sync_clock(clock, &mut session.engine);
        }
        let outcome = action(&mut session);
        drop(session);
        self.0.signal.wake();
        outcome
    }

    /// Sends an action. It goes whether or not the future is awaited, and completes exactly once.
    pub fn submit(&self, gpu: GpuId, action: Action) -> Result<Submitted, Refused> {
        let (complete, completion) = oneshot::channel();
        self.act(|session| {
            session.context().submit_then(gpu, action, |_, _, done| {
                // The caller need not wait for it.
                let _ = complete.send(done);
                Ok(())
            })
        })?;
        Ok(Submitted(completion))
    }

    /// See [`Context::record`](crate::Context::record).
    pub fn record(&self, request: Request) {
        self.act(|session| session.context().record(request));
    }

    /// See [`Context::set_figure`](crate::Context::set_figure).
    pub fn set_figure(&self, name: &str, value: f64) {
        self.0.session.lock().engine.journal.set_figure(name, value);
    }

    /// Waits on the controller's clock, real or virtual. It is refused if the run ends first.
    pub async fn sleep_until(&self, time: Time) -> Result<(), Refused> {
        let (wake, woken) = oneshot::channel();
        let timer = self.act(|session| {
            session.context().set_timer_then(time, |_, _| {
                // The sleeper may be giving up just now.
                let _ = wake.send(());
                Ok(())
            })
        })?;
        let _cancel = CancelOnDrop(self, timer);
        woken.await.map_err(|_| Refused::Stopping)
    }

    /// What happens to GPUs from now on.
    pub fn events(&self) -> GpuEvents {
        let session = &mut *self.0.session.lock();
        session.hooks.policy.subscribe(session.engine.schedule.is_over())
    }

    /// Drains the run and ends it, as planned: it is not `incomplete`.
    pub async fn finish(&self) -> Summary {
        self.act(|session| session.engine.finish());
        let published =
            self.0.summary.clone().wait_for(Option::is_some).await.map(|summary| summary.clone());
        published.ok().flatten().unwrap_or_else(|| self.0.session.lock().engine.summary())
    }

    /// The present time.
    pub fn now(&self) -> Time {
        let real = |clock: Clock| Time(clock.now_ns() - clock.started_ns());
        self.0.clock.map_or_else(|| self.0.session.lock().engine.now, real)
    }

    /// The GPUs that take actions at present.
    pub fn gpus(&self) -> Vec<GpuId> {
        let engine = &self.0.session.lock().engine;
        (0..)
            .map(GpuId)
            .zip(&engine.gpus)
            .filter(|(_, state)| state.is_ready)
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
        self.0.session.lock().context().models().collect()
    }

    /// The path of the model of which this is a copy.
    pub fn model_path(&self, model: ModelId) -> String {
        self.0.session.lock().context().model_path(model).into()
    }

    /// Whether the GPU holds the model.
    pub fn residency(&self, gpu: GpuId, model: ModelId) -> Residency {
        self.0.session.lock().engine.gpu(gpu).residency(model)
    }

    /// See [`Gpu::free_pages`](crate::Gpu::free_pages).
    pub fn free_pages(&self, gpu: GpuId) -> Option<u32> {
        self.0.session.lock().engine.gpu(gpu).free_pages()
    }

    /// See [`Gpu::facts`](crate::Gpu::facts).
    pub fn facts(&self, gpu: GpuId) -> BTreeMap<String, String> {
        self.0.session.lock().engine.gpu(gpu).facts().clone()
    }

    /// The profile of the model that the GPU's worker gave.
    pub fn profile(&self, gpu: GpuId, model: ModelId) -> Profile {
        self.0.session.lock().engine.gpu(gpu).profile(model).clone()
    }
}

struct CancelOnDrop<'a>(&'a Handle, TimerId);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.0.session.lock().context().cancel_timer(self.1);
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
