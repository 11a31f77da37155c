//! Runs a session in real time: one task that gives the engine its clock, links and timer.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use clockwork_io::{Clock, Timer};
use crossbeam_channel::Sender;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{controller::Signal, observer::Observers};
use crate::{
    collector::Entry,
    engine::{Engine, Reader, Session},
    links::{Links, sync_clock},
    report::Summary,
    types::{StartError, Time},
};

/// Where what the engine has to tell goes.
pub(super) enum Outlet {
    /// It has the collector, and so makes reports.
    Observers(Observers),
    /// Sending blocks while the collector is far behind, which counts as the engine's being busy.
    Collector(Sender<Vec<(Time, Entry)>>),
}

/// One engine's share of a run.
pub(super) struct Part {
    /// Locked once a turn. Only a [`Handle`](crate::Handle) ever contends for it.
    pub session: Arc<Mutex<Session>>,
    pub links: Box<dyn Links>,
    pub clock: Clock,
    pub signal: Arc<Signal>,
    pub stop: CancellationToken,
}

pub(super) struct Driver {
    part: Part,
    stopped: Pin<Box<WaitForCancellationFutureOwned>>,
    timer: Timer,
    outlet: Outlet,
    may_have_mail: bool,
}

impl Driver {
    /// It belongs to the runtime in which it is made.
    pub fn new(part: Part, outlet: Outlet) -> io::Result<Self> {
        let stopped = Box::pin(part.stop.clone().cancelled_owned());
        Ok(Self { part, stopped, timer: Timer::new()?, outlet, may_have_mail: false })
    }

    /// Drives the session until `is_enough` or the end of the run.
    pub async fn run_until(&mut self, is_enough: fn(&Engine) -> bool) {
        // A turn reads each socket once and then yields, so it needs no budget to be fair.
        tokio::task::coop::unconstrained(poll_fn(|cx| {
            if self.turn(cx, is_enough) { Poll::Ready(()) } else { Poll::Pending }
        }))
        .await;
    }

    fn turn(&mut self, cx: &mut Context<'_>, is_enough: fn(&Engine) -> bool) -> bool {
        let Part { session, links, clock, signal, .. } = &mut self.part;
        let session = &mut *session.lock();
        sync_clock(clock, &mut session.engine);
        let began = session.engine.now;
        let is_signalled = signal.register(cx.waker());
        if is_signalled {
            session.engine.membership.wake_on_change(cx.waker());
        }
        if self.stopped.as_mut().poll(cx).is_ready() {
            session.engine.stop();
        }
        session.engine.follow();
        session.dispatch();
        links.receive(session, cx.waker());
        self.may_have_mail |= is_signalled;
        if session.engine.schedule.has_started() && std::mem::take(&mut self.may_have_mail) {
            session.read_mail();
        }
        session.tick();
        let is_flushed = links.send(&mut session.engine, cx.waker());

        let engine = &mut session.engine;
        self.outlet.take_from(engine, false);
        let now = Time(clock.now_ns() - clock.started_ns());
        engine.journal.time_spent.worked(began, now);
        if is_flushed && engine.out.wants_flushed {
            engine.out.flushed();
        }
        if engine.schedule.is_over() || is_enough(engine) {
            return true;
        }
        let deadline = engine.next_deadline();
        if deadline <= now || !engine.out.events.is_empty() || !engine.out.link_commands.is_empty()
        {
            cx.waker().wake_by_ref();
        } else if let Err(error) = self.timer.wake_by(cx, deadline.0, now.0) {
            engine.abort(format!("its timer failed: {error}"));
            engine.close();
            cx.waker().wake_by_ref();
        }
        false
    }

    /// Once the run is over: puts the workers back, and has the engine tell the rest.
    pub async fn wind_up(&mut self) {
        let Part { session, links, .. } = &mut self.part;
        if let Some(restoring) = links.restore() {
            session.lock().engine.journal.progress("putting the models back as they were found");
            self.outlet.take_from(&mut session.lock().engine, true);
            for (worker, problem) in restoring.await {
                session.lock().engine.not_restored(worker, problem);
            }
        }
        let engine = &mut session.lock().engine;
        engine.hand_over(true);
        self.outlet.take_from(engine, true);
    }

    /// For a run's only engine: winds up, and gives the summary after the observers have seen it.
    pub async fn conclude(mut self) -> Result<Summary, StartError> {
        self.wind_up().await;
        let outcome = self.part.session.lock().engine.outcome();
        let Outlet::Observers(mut observers) = self.outlet else { return outcome };
        let outcome = observers.finish(outcome);
        if !observers.is_empty() {
            // It fails only if the runtime is shutting down, and then nobody waits for us either.
            let _ = tokio::task::spawn_blocking(|| observers.join()).await;
        }
        outcome.map(Arc::unwrap_or_clone)
    }
}

impl Outlet {
    fn take_from(&mut self, engine: &mut Engine, takes_all: bool) {
        match (self, &mut engine.journal.reader) {
            (Self::Observers(observers), Reader::Here(collector)) => {
                collector.reports.drain(..).for_each(|report| observers.publish(report))
            }
            (Self::Collector(collector), _) => {
                // It fails only once the run has been abandoned.
                engine
                    .journal
                    .take_batch(takes_all)
                    .into_iter()
                    .for_each(|it| _ = collector.send(it))
            }
            _ => {}
        }
    }
}
