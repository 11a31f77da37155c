//! Joins the engine to a policy: hands the engine's events to hooks and callbacks, one at a time.

use std::collections::HashMap;

use slab::Slab;

use super::{
    Engine, Event, Sink,
    context::Context,
    policy::Policy,
    timers::{Alarm, TimerId},
};
use crate::types::{Completion, Refused};

type Callback<P> =
    Box<dyn FnOnce(&mut P, &mut Context<'_, P>, Completion) -> Result<(), Refused> + Send>;
/// Runs like a hook.
pub(crate) type Closure<P> =
    Box<dyn FnOnce(&mut P, &mut Context<'_, P>) -> Result<(), Refused> + Send>;

pub(crate) struct Callbacks<P> {
    pub(super) actions: Slab<Callback<P>>,
    pub(super) timers: HashMap<TimerId, Closure<P>>,
}

pub(crate) struct Session<P> {
    pub engine: Engine,
    pub policy: P,
    callbacks: Callbacks<P>,
}

impl<P: Policy> Session<P> {
    pub fn new(engine: Engine, policy: P) -> Self {
        Self {
            engine,
            policy,
            callbacks: Callbacks { actions: Slab::new(), timers: HashMap::new() },
        }
    }

    #[inline]
    pub fn split(&mut self) -> (&mut P, Context<'_, P>) {
        (&mut self.policy, Context { engine: &mut self.engine, callbacks: &mut self.callbacks })
    }

    /// Delivers every event that waits, and those that the hooks cause.
    #[inline]
    pub fn dispatch(&mut self) {
        while let Some(event) = self.engine.events.pop_front() {
            let (policy, mut cx) = self.split();
            let cx = &mut cx;
            let outcome = match event {
                Event::Completed(done, Sink::Policy) => policy.completed(cx, done),
                Event::Completed(done, Sink::Callback(key)) => {
                    cx.callbacks.actions.remove(key)(policy, cx, done)
                }
                Event::Started => policy.started(cx),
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
            };
            self.settle(outcome);
        }
    }

    #[inline]
    pub fn settle(&mut self, outcome: Result<(), Refused>) {
        match outcome {
            Ok(()) | Err(Refused::GpuGone | Refused::Stopping) => {}
            Err(refused) => self.engine.abort(format!("the policy gave up: {refused}")),
        }
    }

    /// Does all that is due at the engine's time.
    pub fn tick(&mut self) {
        self.engine.tick();
        self.dispatch();
        self.engine.close_if_drained();
        self.dispatch();
    }
}
