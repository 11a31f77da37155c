//! Runs a session in real time: one task that gives the engine its clock, links and timer.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use clockwork_io::{Clock, Timer, reserve_open_files};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use procfs::process::Process;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::{
    builder::Builder,
    controller::{Controller, Inbox, Signal},
    observer::ObserverThread,
};
use crate::{
    engine::{Engine, Policy, Session},
    links::{Links, clockwork::tcp::TcpLinks, sync_clock},
    report::{Summary, Usage, observer::Report},
    types::{StartError, Time},
};

pub(crate) struct Driver<P> {
    /// Locked once a turn. Only a [`Handle`](crate::Handle) ever contends for it.
    pub session: Arc<Mutex<Session<P>>>,
    pub clock: Clock,
    signal: Arc<Signal>,
    inbox: Inbox<P>,
    stopped: Pin<Box<WaitForCancellationFutureOwned>>,
    links: Box<dyn Links<P>>,
    timer: Timer,
    observers: Vec<ObserverThread>,
    usage_before: Option<Usage>,
}

impl<P: Policy> Driver<P> {
    pub async fn new(
        controller: Controller,
        inbox: Inbox<P>,
        policy: P,
    ) -> Result<Self, StartError> {
        let Controller { mut builder, capabilities, stop, signal } = controller;
        builder.settings.batch = builder.settings.batch.max(policy.largest_batch());
        reserve_open_files(builder.workers.len()).map_err(StartError::System)?;
        let (clock, usage_before) = (Clock::start(), usage_since(Some(&Usage::default())));
        let names: Vec<_> = builder.workers.iter().map(ToString::to_string).collect();
        // Only servers are asked anything before the engine runs. Other runs end with a summary.
        let interrupt = if capabilities.has_profile { Default::default() } else { stop.clone() };
        let opened = interrupt.run_until_cancelled(open_links(&mut builder, clock)).await;
        let (links, notes) = opened.unwrap_or_else(|| {
            let stopped = |name: &String| (name.clone(), "the run was told to stop".into());
            Err(StartError::Unreachable { workers: names.iter().map(stopped).collect() })
        })?;
        let mut engine = builder.engine(names, capabilities, clock.started_ns());
        notes.iter().for_each(|note| engine.reporter.note(note));
        Ok(Self {
            session: Arc::new(Mutex::new(Session::new(engine, policy))),
            clock,
            signal,
            inbox,
            stopped: Box::pin(stop.cancelled_owned()),
            links,
            timer: Timer::new().map_err(StartError::System)?,
            observers: (builder.observers.into_iter())
                .map(ObserverThread::spawn)
                .collect::<io::Result<_>>()
                .map_err(StartError::System)?,
            usage_before,
        })
    }

    /// Drives the session until `is_enough` or the end of the run.
    pub async fn run_until(&mut self, is_enough: impl Fn(&Engine) -> bool) {
        // A turn reads each socket once and then yields, so it needs no budget to be fair.
        tokio::task::coop::unconstrained(poll_fn(|cx| {
            if self.turn(cx, &is_enough) { Poll::Ready(()) } else { Poll::Pending }
        }))
        .await;
    }

    fn turn(&mut self, cx: &mut Context<'_>, is_enough: impl Fn(&Engine) -> bool) -> bool {
        let session = &mut *self.session.lock();
        sync_clock(&self.clock, &mut session.engine);
        let began = session.engine.now;
        self.signal.register(cx.waker());
        if self.stopped.as_mut().poll(cx).is_ready() {
            session.engine.stop();
        }
        session.dispatch();
        self.links.receive(session, cx.waker());
        if session.engine.schedule.has_started() {
            self.inbox.deliver(session);
        }
        session.tick();
        let is_flushed = self.links.send(&mut session.engine, cx.waker());

        let engine = &mut session.engine;
        for report in engine.reporter.reports.drain(..) {
            publish(&mut self.observers, report, self.usage_before.as_ref());
        }
        let now = Time(self.clock.now_ns() - self.clock.started_ns());
        engine.judge.records.controller.worked(began, now);
        if is_flushed && engine.wants_flushed {
            engine.flushed();
        }
        if engine.schedule.is_over() || is_enough(engine) {
            return true;
        }
        let deadline = engine.next_deadline();
        if deadline <= now || !engine.events.is_empty() || !engine.link_commands.is_empty() {
            cx.waker().wake_by_ref();
        } else if let Err(error) = self.timer.wake_by(cx, deadline.0, now.0) {
            engine.abort(format!("its timer failed: {error}"));
            engine.close();
            cx.waker().wake_by_ref();
        }
        false
    }

    /// Once the run is over: its summary, after the observers have seen it.
    pub async fn conclude(&mut self) -> Result<Summary, StartError> {
        if let Some(restoring) = self.links.restore() {
            let note = Report::Note("putting the models back as they were found".into());
            publish(&mut self.observers, note, None);
            for (worker, problem) in restoring.await {
                self.session.lock().engine.not_restored(worker, problem);
            }
        }
        let outcome = {
            let engine = &mut self.session.lock().engine;
            engine
                .schedule
                .start_error
                .take()
                .map_or_else(|| Ok(engine.summary(usage_since(self.usage_before.as_ref()))), Err)
        };
        let mut observers = std::mem::take(&mut self.observers);
        if !observers.is_empty() {
            if let Ok(summary) = &outcome {
                publish(&mut observers, Report::Finished(Box::new(summary.clone())), None);
            } else if let Err(StartError::Unreachable { workers }) = &outcome {
                publish(&mut observers, Report::Unreachable(workers.clone()), None);
            }
            // It fails only if the runtime is shutting down, and then nobody waits for us either.
            let _ = tokio::task::spawn_blocking(|| {
                observers.into_iter().for_each(ObserverThread::join)
            })
            .await;
        }
        outcome
    }
}

/// Servers may be asked for their models, which then join the settings, with notes.
async fn open_links<P: Policy>(
    builder: &mut Builder,
    clock: Clock,
) -> Result<(Box<dyn Links<P>>, Vec<String>), StartError> {
    #[cfg(feature = "http")]
    if builder.workers.iter().any(crate::types::Endpoint::is_server) {
        let Builder { workers, servers, settings, .. } = builder;
        return crate::links::servers::open(workers, servers, settings, clock).await;
    }
    Ok((
        Box::new(TcpLinks::new(builder.workers.clone(), builder.access.clone(), clock)),
        Vec::new(),
    ))
}

fn publish(observers: &mut [ObserverThread], mut report: Report, usage_before: Option<&Usage>) {
    if let Report::Checkpoint(summary) = &mut report {
        summary.controller = usage_since(usage_before);
    }
    let report = Arc::new(report);
    observers.iter_mut().for_each(|observer| observer.offer(&report));
}

fn usage_since(before: Option<&Usage>) -> Option<Usage> {
    let (before, now) = (before?, getrusage(UsageWho::RUSAGE_SELF).ok()?);
    Some(Usage {
        cpu_user_ns: (now.user_time().num_nanoseconds() as u64).saturating_sub(before.cpu_user_ns),
        cpu_system_ns: (now.system_time().num_nanoseconds() as u64)
            .saturating_sub(before.cpu_system_ns),
        max_rss_bytes: peak_rss_bytes().unwrap_or(now.max_rss() as u64 * 1024),
    })
}

/// `getrusage` counts the parent's memory before `exec` too, which can be far more than ours.
fn peak_rss_bytes() -> Option<u64> {
    Some(Process::myself().ok()?.status().ok()?.vmhwm? * 1024)
}
