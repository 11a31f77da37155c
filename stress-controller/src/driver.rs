//! Runs a session in real time: one task that gives the engine its clock, links and timer.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use clockwork_io::{Clock, Timer, reserve_open_files};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;

use crate::{
    Builder, Policy, StartError, Time,
    controller::{Inbox, Signal},
    engine::Engine,
    link::Links,
    observer::{ObserverThread, Report, Wanted},
    report::{Summary, Usage},
    session::Session,
};

pub(crate) struct Driver<P> {
    /// Locked once a turn. Only a [`Handle`](crate::Handle) ever contends for it.
    pub session: Arc<Mutex<Session<P>>>,
    pub clock: Clock,
    signal: Arc<Signal>,
    inbox: Inbox<P>,
    links: Links,
    timer: Timer,
    observers: Vec<ObserverThread>,
    usage_before: Option<Usage>,
}

impl<P: Policy> Driver<P> {
    pub async fn new(
        builder: Builder,
        signal: Arc<Signal>,
        inbox: Inbox<P>,
        policy: P,
    ) -> Result<Self, StartError> {
        let Builder { workers, mut settings, observers } = builder;
        reserve_open_files(workers.len()).map_err(StartError::System)?;
        let (clock, usage_before) = (Clock::start(), usage_since(Some(&Usage::default())));
        let names: Vec<_> = workers.iter().map(ToString::to_string).collect();
        let links = unless_stopped(&signal, Links::open(workers, &mut settings, clock)).await;
        let links = links.unwrap_or_else(|| {
            let stopped = |name: &String| (name.clone(), "the run was told to stop".into());
            Err(StartError::Unreachable { workers: names.iter().map(stopped).collect() })
        })?;
        let engine = Engine::new(settings, names, clock.started_ns(), Wanted::by(&observers));
        Ok(Self {
            session: Arc::new(Mutex::new(Session::new(engine, policy))),
            clock,
            signal,
            inbox,
            links,
            timer: Timer::new().map_err(StartError::System)?,
            observers: observers
                .into_iter()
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
        self.links.sync(&mut session.engine);
        let began = session.engine.now;
        if self.signal.poll(cx.waker()) {
            session.engine.stop();
        }
        session.dispatch();
        self.links.receive(session, cx.waker());
        if session.engine.has_started() {
            self.inbox.deliver(session);
        }
        session.tick();
        let is_flushed = self.links.send(&mut session.engine, cx.waker());

        let engine = &mut session.engine;
        for report in engine.reports.drain(..) {
            publish(&mut self.observers, report, self.usage_before.as_ref());
        }
        let now = Time(self.clock.now_ns() - self.clock.started_ns());
        engine.judge.bottleneck.worked(began, now);
        if is_flushed && engine.wants_flushed {
            engine.flushed();
        }
        if engine.is_over() || is_enough(engine) {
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
        #[cfg(feature = "http")]
        if let Links::Http(links) = &mut self.links {
            if links.has_moved_models() {
                let note = Report::Note("putting the models back as they were found".into());
                publish(&mut self.observers, note, None);
            }
            for (worker, problem) in links.restore().await {
                self.session.lock().engine.not_restored(worker, problem);
            }
        }
        let outcome = {
            let engine = &mut self.session.lock().engine;
            engine
                .take_start_error()
                .map_or_else(|| Ok(engine.summary(usage_since(self.usage_before.as_ref()))), Err)
        };
        let mut observers = std::mem::take(&mut self.observers);
        if !observers.is_empty() {
            if let Ok(summary) = &outcome {
                publish(&mut observers, Report::Finished(Box::new(summary.clone())), None);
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

async fn unless_stopped<T>(signal: &Signal, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending if signal.poll(cx.waker()) => Poll::Ready(None),
        poll => poll.map(Some),
    })
    .await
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
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
