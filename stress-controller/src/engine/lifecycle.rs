//! Takes a run from phase to phase, and does what is due at fixed times.

use std::time::Duration;

use super::{
    Engine, Event,
    pending::{Pending, Purpose, Sending},
    schedule::{Phase, Schedule},
    worker::Connection,
};
use crate::{
    detectors::{News, WINDOW},
    report::observer::Report,
    types::{ActionKind, GpuId, LANES, LinkCommand, Outcome, Time},
};

/// They come closer together at first, so that the last covers half of a killed run or more.
const FIRST_CHECKPOINT: Duration = Duration::from_secs(5);
const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);
/// What the drain gets beyond the timeout.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn is_drained(&self) -> bool {
        self.schedule.phase == Phase::Draining
            && (self.pending.len() == 0 || self.now >= self.schedule.drain_until)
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
        let late = now - self.schedule.next_boundary;
        if late >= WINDOW {
            self.schedule.stood_still_until = now;
            if self.schedule.phase == Phase::Measuring {
                self.judge.tell(&News::WokeLate(late), now);
            }
        }
        while now >= self.schedule.next_boundary {
            self.now = self.now.max(self.schedule.next_boundary);
            match self.schedule.phase {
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
        schedule.phase = Phase::WarmingUp;
        self.reporter.reports.push(Report::Started(self.fleet()));
        self.events.push_back(Event::Started);
        let gpus = self.workers.iter().flat_map(|worker| worker.gpus.values());
        self.events.extend(
            gpus.filter(|gpu| self.gpus[gpu.index()].is_ready)
                .map(|&gpu: &GpuId| Event::GpuReady(gpu)),
        );
        self.set_time(now);
    }

    pub fn set_measured_from(&mut self, at: Time) {
        if self.schedule.is_draining() || self.now > self.schedule.measured_from {
            return;
        }
        let (at, schedule) = (at.max(self.now), &mut self.schedule);
        schedule.mid_warmup = self.now + (at - self.now) / 2;
        schedule.measured_until = self.settings.duration.map_or(Time::MAX, |length| at + length);
        (schedule.measured_from, schedule.next_boundary) = (at, at);
        self.schedule.phase = Phase::WarmingUp;
        self.set_time(self.now);
    }

    fn begin_measuring(&mut self) {
        let (now, schedule) = (self.now, &mut self.schedule);
        (schedule.interval_from, schedule.interval_until) = (now, now + self.settings.interval);
        (schedule.window_until, schedule.checkpoint) = (now + WINDOW, now + FIRST_CHECKPOINT);
        self.schedule.phase = Phase::Measuring;
        self.read_lanes();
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
            self.close_window();
        }
        if now >= self.schedule.measured_until {
            return self.begin_drain();
        }
        if now >= self.schedule.interval_until {
            self.schedule.interval_until = now + self.settings.interval;
            self.close_interval();
        }
        if now >= self.schedule.checkpoint && self.reporter.wanted.intervals {
            let measured = now - self.schedule.measured_from;
            self.schedule.checkpoint = now + measured.clamp(FIRST_CHECKPOINT, CHECKPOINT_EVERY);
            let summary = Box::new(self.summary(None));
            self.reporter.reports.push(Report::Checkpoint(summary));
        }
        self.plan_boundary();
    }

    /// Tells the checks for how long each lane was kept waiting, unless that was the controller's doing.
    fn read_lanes(&mut self) {
        let stood_still = self.schedule.stood_still_until > self.now - WINDOW;
        for (gpu, record) in self.gpus.iter_mut().zip(&mut self.judge.records.gpus) {
            let backlogged_at = self.workers[gpu.worker as usize].backlogged_at;
            let is_backlogged = backlogged_at.is_some_and(|at| self.now - at < 4 * WINDOW);
            for kind in LANES {
                let lane = &mut gpu.lanes[kind];
                let is_excused =
                    lane.scheduled_until > self.now - WINDOW || is_backlogged || stood_still;
                record.lanes[kind].window.is_backlogged = is_backlogged;
                let wanted = lane.take_wanted(self.now);
                record.lanes[kind].window.wanted = if is_excused { Duration::ZERO } else { wanted };
            }
        }
    }

    fn close_window(&mut self) {
        self.read_lanes();
        self.judge.close_window(self.now);
        self.reporter.flush_action_log();
        for (gpu, record) in self.gpus.iter_mut().zip(&mut self.judge.records.gpus) {
            let running = Some(gpu.pause).filter(|pause| self.now < pause.until);
            gpu.pause = record.pause.take().or(running).unwrap_or_default();
            if self.now >= gpu.shrunk_until {
                gpu.usable_pages = gpu.total_pages;
            }
        }
    }

    /// The policy has done what it meant to.
    pub fn finish(&mut self) {
        self.begin_drain();
    }

    /// Someone outside wants the run to end, which is how a run without a duration is meant to.
    pub fn stop(&mut self) {
        if self.settings.duration.is_some() || !self.schedule.has_started() {
            self.abort("it was told to stop".into());
        }
        self.begin_drain();
    }

    pub fn abort(&mut self, reason: String) {
        if !self.schedule.is_draining() {
            self.judge.records.cut_short = Some(reason);
            self.schedule.start_error = None;
            self.begin_drain();
        }
    }

    /// Clockwork's workers abort when a connection closes on actions in flight, so wait for those.
    pub(super) fn begin_drain(&mut self) {
        if self.schedule.is_draining() {
            return;
        }
        let schedule = &mut self.schedule;
        schedule.measured_until = self.now;
        schedule.drain_until = self.now + self.settings.timeout + DRAIN_GRACE;
        schedule.next_boundary = schedule.drain_until;
        if self.schedule.phase == Phase::Measuring {
            self.record_samples();
            self.close_interval();
        }
        self.schedule.phase = Phase::Draining;
        if !self.schedule.has_started() {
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

    /// A server's load, or an Infer behind a backlog of inputs, may rightly need longer than the drain.
    pub fn close_if_drained(&mut self) {
        if !self.is_drained() || (self.pending.len() == 0 && self.begin_last_quiz()) {
            return;
        }
        let needs_longer = |action: &Pending| {
            let capabilities = &self.workers[action.worker as usize].capabilities;
            matches!(action.purpose, Purpose::Work(work) if work.sending != Sending::AtOnce)
                || self.settings.limit_of(action.kind, capabilities) > self.settings.timeout
        };
        let longest = match &self.judge.records.capabilities {
            llm if llm.is_llm => self.settings.limit_of(ActionKind::LoadWeights, llm),
            _ => self.settings.load_timeout,
        };
        let limit = self.schedule.measured_until + longest + DRAIN_GRACE;
        if self.now >= limit || !self.pending.iter().any(needs_longer) {
            return self.close();
        }
        self.reporter.note("waiting for loads or Infers that are still under way");
        let (schedule, until) = (&mut self.schedule, self.now + WINDOW);
        (schedule.drain_until, schedule.next_boundary, schedule.submits_while_draining) =
            (until, until, false);
    }

    /// Ends the run now. What is still outstanding is lost.
    pub fn close(&mut self) {
        self.schedule.phase = Phase::Over;
        for (session, worker) in self.workers.iter_mut().zip(0..) {
            session.connection = Connection::Down;
            self.link_commands.push((worker, LinkCommand::Disconnect));
        }
        let actions = self.pending.take_where(|_| true);
        self.abandon(actions, Outcome::Lost);
        self.timers.close();
        self.reporter.flush_action_log();
        if self.schedule.has_started() {
            self.events.push_back(Event::Finished);
        }
    }
}
