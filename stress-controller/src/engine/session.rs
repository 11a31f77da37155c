//! Joins the engine to a policy: hands the engine's events to hooks and callbacks, one at a time.
//!
//! Only [`Hooked`] knows the policy's type. So the links and the driver are compiled once, here,
//! and are as fast in a program that is itself built without optimisation.

use std::collections::HashMap;

use slab::Slab;

use super::{
    Engine, Event, Sink,
    context::Context,
    policy::Policy,
    timers::{Alarm, TimerId},
};
use crate::types::{Completion, GpuId, Refused, Success};

type Callback<P> =
    Box<dyn FnOnce(&mut P, &mut Context<'_, P>, Completion) -> Result<(), Refused> + Send>;
/// Runs like a hook.
pub(crate) type Closure<P> =
    Box<dyn FnOnce(&mut P, &mut Context<'_, P>) -> Result<(), Refused> + Send>;
/// Fetches what a policy keeps of these GPUs, whose actions are about to complete.
pub(crate) type Prefetch<P> = fn(&P, &[GpuId]);
/// Gives the messages that wait for a policy.
pub(crate) type Mail<P> = Box<dyn FnMut() -> Vec<Closure<P>> + Send>;

pub(crate) struct Callbacks<P> {
    pub(super) actions: Slab<Callback<P>>,
    pub(super) timers: HashMap<TimerId, Closure<P>>,
    pub(super) prefetch: Prefetch<P>,
}

pub(crate) trait Hooks: Send {
    fn completed(&mut self, engine: &mut Engine, done: Completion) -> Result<(), Refused>;

    fn on_event(&mut self, engine: &mut Engine, event: Event) -> Result<(), Refused>;

    fn read_mail(&mut self, engine: &mut Engine);

    fn prefetch(&self, gpus: &[GpuId]);
}

pub(crate) struct Hooked<P> {
    pub policy: P,
    pub mail: Option<Mail<P>>,
    callbacks: Callbacks<P>,
}

pub(crate) struct Session<H: ?Sized = dyn Hooks> {
    pub engine: Engine,
    pub hooks: H,
}

impl<P: Policy> Session<Hooked<P>> {
    pub fn new(engine: Engine, policy: P) -> Self {
        let callbacks =
            Callbacks { actions: Slab::new(), timers: HashMap::new(), prefetch: |_, _| {} };
        Self { engine, hooks: Hooked { policy, mail: None, callbacks } }
    }

    pub fn context(&mut self) -> Context<'_, P> {
        Context { engine: &mut self.engine, callbacks: &mut self.hooks.callbacks }
    }
}

impl<P: Policy> Hooks for Hooked<P> {
    fn completed(&mut self, engine: &mut Engine, done: Completion) -> Result<(), Refused> {
        self.policy.completed(&mut Context { engine, callbacks: &mut self.callbacks }, done)
    }

    fn on_event(&mut self, engine: &mut Engine, event: Event) -> Result<(), Refused> {
        let (policy, cx) =
            (&mut self.policy, &mut Context { engine, callbacks: &mut self.callbacks });
        match event {
            Event::Completed(done, Sink::Policy) => policy.completed(cx, done),
            Event::Completed(done, Sink::Callback(key)) => {
                cx.callbacks.actions.remove(key as usize)(policy, cx, done)
            }
            Event::Started => {
                let outcome = policy.started(cx);
                cx.engine.confirm_warmup();
                outcome
            }
            Event::GpuReady(gpu) => policy.gpu_ready(cx, gpu),
            Event::GpuLost(gpu) => policy.gpu_lost(cx, gpu),
            Event::ResidencyChanged(gpu, model) => policy.residency_changed(cx, gpu, model),
            Event::Timer(Alarm::Token(token)) => policy.timer(cx, token),
            // It may have been cancelled since it fell due.
            Event::Timer(Alarm::Callback(id)) => {
                cx.callbacks.timers.remove(&id).map_or(Ok(()), |then| then(policy, cx))
            }
            Event::Flushed => policy.flushed(cx),
            Event::Stopping => {
                policy.stopping(cx);
                Ok(())
            }
            Event::Finished => {
                policy.finished(cx);
                cx.callbacks.timers.clear();
                Ok(())
            }
        }
    }

    fn prefetch(&self, gpus: &[GpuId]) {
        (self.callbacks.prefetch)(&self.policy, gpus);
    }

    fn read_mail(&mut self, engine: &mut Engine) {
        for message in self.mail.as_mut().map(|mail| mail()).unwrap_or_default() {
            let cx = &mut Context { engine, callbacks: &mut self.callbacks };
            let outcome = message(&mut self.policy, cx);
            engine.settle(outcome);
            dispatch(engine, self);
        }
    }
}

fn dispatch(engine: &mut Engine, hooks: &mut dyn Hooks) {
    while let Some(event) = engine.out.events.pop_front() {
        let outcome = hooks.on_event(engine, event);
        engine.settle(outcome);
    }
}

impl Engine {
    #[inline]
    fn settle(&mut self, outcome: Result<(), Refused>) {
        match outcome {
            Ok(()) | Err(Refused::GpuGone | Refused::Stopping) => {}
            Err(refused) => self.give_up(refused),
        }
    }

    #[cold]
    fn give_up(&mut self, refused: Refused) {
        self.abort(format!("the policy gave up: {refused}"));
    }
}

impl Session {
    /// Delivers every event that waits, and those that the hooks cause.
    #[inline]
    pub fn dispatch(&mut self) {
        if !self.engine.out.events.is_empty() {
            dispatch(&mut self.engine, &mut self.hooks);
        }
    }

    /// The short way for the usual answer. If it returns false it has done nothing, and the answer
    /// must go to [`Engine::answered`]. No event may be waiting, or this one would overtake it.
    #[inline(always)]
    pub fn succeeded(&mut self, worker: u32, success: Success) -> bool {
        let Some(done) = self.engine.succeeded(worker, success) else { return false };
        let outcome = self.hooks.completed(&mut self.engine, done);
        self.engine.settle(outcome);
        self.dispatch();
        true
    }

    pub fn read_mail(&mut self) {
        self.hooks.read_mail(&mut self.engine);
    }

    /// Does all that is due at the engine's time.
    pub fn tick(&mut self) {
        self.engine.tick();
        self.dispatch();
        self.engine.close_if_drained();
        self.dispatch();
    }
}
