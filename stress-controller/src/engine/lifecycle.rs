//! A run's phases, and what happens at fixed times within them.

use std::time::Duration;

use super::{Engine, Event, LinkCommand, connection::Link};
use crate::{GpuId, Outcome, StartError, Time, findings::WINDOW, observer::Report};

/// They come closer together at first, so that the last covers half of a killed run or more.
const FIRST_CHECKPOINT: Duration = Duration::from_secs(5);
const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);
/// What the drain gets beyond the timeout.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Connecting,
    WarmingUp,
    Measuring,
    Draining,
    Over,
}

/// Times that have not been set, or no longer apply, are [`Time::MAX`].
pub(crate) struct Schedule {
    pub(super) started: Time,
    pub(super) mid_warmup: Time,
    pub measured_from: Time,
    pub measured_until: Time,
    pub(super) interval_from: Time,
    interval_until: Time,
    window_until: Time,
    checkpoint: Time,
    drain_until: Time,
    /// The earliest of those that the present phase waits for.
    pub(super) next_boundary: Time,
}

impl Schedule {
    pub(super) fn unstarted() -> Self {
        Self {
            started: Time::MAX,
            mid_warmup: Time::MAX,
            measured_from: Time::MAX,
            measured_until: Time::MAX,
            interval_from: Time::MAX,
            interval_until: Time::MAX,
            window_until: Time::MAX,
            checkpoint: Time::MAX,
            drain_until: Time::MAX,
            next_boundary: Time::MAX,
        }
    }
}

impl Engine {
    pub fn has_started(&self) -> bool {
        self.schedule.started != Time::MAX
    }

    #[inline]
    pub(super) fn takes_actions(&self) -> bool {
        matches!(self.phase, Phase::WarmingUp | Phase::Measuring)
            || (self.phase == Phase::Draining && self.submits_while_draining)
    }

    pub(super) fn is_draining(&self) -> bool {
        self.phase >= Phase::Draining
    }

    pub(super) fn is_drained(&self) -> bool {
        self.phase == Phase::Draining
            && (self.pending.len() == 0 || self.now >= self.schedule.drain_until)
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    pub fn take_start_error(&mut self) -> Option<StartError> {
        self.start_error.take()
    }

    /// Moves the clock on. Boundaries are passed first, so each result lands in the right period.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        if now >= self.schedule.next_boundary {
            self.pass_boundaries(now);
        }
        self.now = self.now.max(now);
    }

    #[cold]
    fn pass_boundaries(&mut self, now: Time) {
        if now - self.schedule.next_boundary >= WINDOW {
            self.stood_still_until = now;
        }
        if self.phase == Phase::Measuring {
            self.judge.woke_late(now - self.schedule.next_boundary, now);
        }
        while now >= self.schedule.next_boundary {
            self.now = self.now.max(self.schedule.next_boundary);
            match self.phase {
                Phase::WarmingUp => self.begin_measuring(),
                Phase::Measuring => self.pass_measured_boundary(),
                _ => self.schedule.next_boundary = Time::MAX,
            }
        }
    }

    pub(super) fn start(&mut self) {
        let (now, warmup, schedule) = (self.now, self.settings.warmup, &mut self.schedule);
        (schedule.started, schedule.mid_warmup, schedule.measured_from) =
            (now, now + warmup / 2, now + warmup);
        schedule.measured_until =
            self.settings.duration.map_or(Time::MAX, |duration| now + warmup + duration);
        schedule.next_boundary = schedule.measured_from;
        self.phase = Phase::WarmingUp;
        self.reports.push(Report::Started(self.fleet()));
        self.events.push_back(Event::Started);
        let gpus = self.workers.iter().flat_map(|worker| worker.gpus.values());
        self.events.extend(
            gpus.filter(|gpu| self.gpus[gpu.index()].is_ready)
                .map(|&gpu: &GpuId| Event::GpuReady(gpu)),
        );
        self.set_time(now);
    }

    pub fn set_measured_from(&mut self, at: Time) {
        if self.is_draining() || self.now > self.schedule.measured_from {
            return;
        }
        let (at, schedule) = (at.max(self.now), &mut self.schedule);
        schedule.mid_warmup = self.now + (at - self.now) / 2;
        schedule.measured_until = self.settings.duration.map_or(Time::MAX, |length| at + length);
        (schedule.measured_from, schedule.next_boundary) = (at, at);
        self.phase = Phase::WarmingUp;
        self.set_time(self.now);
    }

    fn begin_measuring(&mut self) {
        let (now, schedule) = (self.now, &mut self.schedule);
        (schedule.interval_from, schedule.interval_until) = (now, now + self.settings.interval);
        (schedule.window_until, schedule.checkpoint) = (now + WINDOW, now + FIRST_CHECKPOINT);
        self.phase = Phase::Measuring;
        self.judge.begin_measuring(now);
        self.plan_boundary();
    }

    fn plan_boundary(&mut self) {
        let Schedule { measured_until, interval_until, window_until, .. } = self.schedule;
        self.schedule.next_boundary = measured_until.min(interval_until).min(window_until);
    }

    fn pass_measured_boundary(&mut self) {
        self.record_samples();
        let now = self.now;
        if now >= self.schedule.window_until {
            self.schedule.window_until = now + WINDOW;
            self.judge.close_window(now);
            self.flush_action_log();
            for gpu in self.gpus.iter_mut().filter(|gpu| now >= gpu.shrunk_until) {
                gpu.usable_pages = gpu.total_pages;
            }
        }
        if now >= self.schedule.measured_until {
            return self.begin_drain();
        }
        if now >= self.schedule.interval_until {
            self.schedule.interval_until = now + self.settings.interval;
            self.close_interval();
        }
        if now >= self.schedule.checkpoint && self.wanted.intervals {
            let measured = now - self.schedule.measured_from;
            self.schedule.checkpoint = now + measured.clamp(FIRST_CHECKPOINT, CHECKPOINT_EVERY);
            self.reports.push(Report::Checkpoint(Box::new(self.summary(None))));
        }
        self.plan_boundary();
    }

    /// The policy has done what it meant to.
    pub fn finish(&mut self) {
        self.begin_drain();
    }

    /// Someone outside wants the run to end, which is how a run without a duration is meant to.
    pub fn stop(&mut self) {
        if self.settings.duration.is_some() || !self.has_started() {
            self.abort("it was told to stop".into());
        }
        self.begin_drain();
    }

    pub fn abort(&mut self, reason: String) {
        if !self.is_draining() {
            self.cut_short = Some(reason);
            self.start_error = None;
            self.begin_drain();
        }
    }

    /// Clockwork's workers abort when a connection closes on actions in flight, so wait for those.
    pub(super) fn begin_drain(&mut self) {
        if self.is_draining() {
            return;
        }
        let schedule = &mut self.schedule;
        schedule.measured_until = self.now;
        schedule.drain_until = self.now + self.settings.timeout + DRAIN_GRACE;
        schedule.next_boundary = schedule.drain_until;
        if self.phase == Phase::Measuring {
            self.record_samples();
            self.close_interval();
        }
        self.phase = Phase::Draining;
        if !self.has_started() {
            return;
        }
        self.events.push_back(Event::Stopping);
        // The cards' last word, for errors that they counted since the last probe.
        for worker in 0..self.workers.len() {
            if self.workers[worker]
                .gpus
                .values()
                .any(|gpu| !self.gpus[gpu.index()].facts.is_empty())
            {
                self.send_probe(worker as u32);
            }
        }
    }

    pub fn close_if_drained(&mut self) {
        if self.is_drained() {
            self.close();
        }
    }

    /// Ends the run now. What is still outstanding is lost.
    pub fn close(&mut self) {
        self.phase = Phase::Over;
        for (books, worker) in self.workers.iter_mut().zip(0..) {
            books.link = Link::Down;
            self.link_commands.push((worker, LinkCommand::Disconnect));
        }
        let actions = self.pending.take_where(|_| true);
        self.abandon(actions, Outcome::Lost);
        self.timers.clear();
        self.flush_action_log();
        if self.has_started() {
            self.events.push_back(Event::Finished);
        }
    }
}
