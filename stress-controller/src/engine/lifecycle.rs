//! Takes a run from phase to phase, and does what is due at fixed times.

use std::time::Duration;

use gpu_health::evidence::WINDOW;

use super::{
    Engine, Event, Reader,
    pending::{Pending, Purpose, Sending},
    schedule::{Phase, Schedule},
    worker::Connection,
};
use crate::{
    collector::{Entry, Mark, Waits},
    detectors::Pause,
    types::{ActionKind, ByLane, GpuId, LinkCommand, Outcome, Time},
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
                self.write(Entry::WokeLate(late));
            }
        }
        while now >= self.schedule.next_boundary {
            let at = self.schedule.next_boundary;
            self.now = self.now.max(at);
            match self.schedule.phase {
                Phase::WarmingUp if self.membership.begin_measuring(at) => self.begin_measuring(at),
                Phase::Measuring => self.pass_measured_boundary(at),
                // In the warm-up, another engine has yet to agree, and the coordinator will say when it has.
                _ => self.schedule.next_boundary = Time::MAX,
            }
        }
    }

    /// Acts on what the run's engines have decided together.
    #[inline]
    pub fn follow(&mut self) {
        if self.membership.has_changes() {
            self.follow_changes();
        }
    }

    fn follow_changes(&mut self) {
        let (decisions, pauses) = self.membership.changes();
        self.pause_loads(pauses);
        if let (Phase::Connecting, Some(at)) = (self.schedule.phase, decisions.started) {
            self.start(at);
        }
        if let (Phase::WarmingUp, Some(at)) = (self.schedule.phase, decisions.measured_from) {
            self.plan_measuring(at);
        }
        self.schedule.is_cut_short |= decisions.is_cut_short;
        if decisions.must_drain {
            self.begin_drain();
        }
    }

    fn start(&mut self, at: Time) {
        self.membership.count_gpus();
        self.go_without_missing_workers();
        self.schedule.started = at;
        self.schedule.phase = Phase::WarmingUp;
        self.plan_measuring(at + self.settings.warmup);
        self.mark(Mark::Start, at);
        self.out.events.push_back(Event::Started);
        let gpus = self.workers.iter().flat_map(|worker| worker.gpus.values());
        self.out.events.extend(
            gpus.filter(|gpu| self.gpus[gpu.index()].is_ready)
                .map(|&gpu: &GpuId| Event::GpuReady(gpu)),
        );
    }

    fn plan_measuring(&mut self, at: Time) {
        let schedule = &mut self.schedule;
        if at != schedule.measured_from {
            schedule.mid_warmup = self.now + (at - self.now) / 2;
        }
        let length =
            self.settings.duration.filter(|_| self.settings.collectives().next().is_none());
        schedule.measured_until = length.map_or(Time::MAX, |length| at + length);
        (schedule.measured_from, schedule.next_boundary) = (at, at);
    }

    /// The policy has started, and has had its chance to move the end of the warm-up.
    pub(super) fn confirm_warmup(&mut self) {
        if !self.schedule.is_warmup_set {
            self.membership.measure_from(self.schedule.measured_from);
        }
    }

    pub fn set_measured_from(&mut self, at: Time) {
        let Schedule { phase, measured_from, .. } = self.schedule;
        if self.schedule.is_draining() || (phase == Phase::Measuring && self.now > measured_from) {
            return;
        }
        self.schedule.is_warmup_set = true;
        let agreed = self.membership.measure_from(at.max(self.now));
        if agreed != measured_from {
            self.schedule.phase = Phase::WarmingUp;
            self.plan_measuring(agreed);
        }
        self.set_time(self.now);
    }

    fn begin_measuring(&mut self, at: Time) {
        let schedule = &mut self.schedule;
        schedule.interval_until = at + self.settings.interval;
        (schedule.window_until, schedule.checkpoint) = (at + WINDOW, at + FIRST_CHECKPOINT);
        self.schedule.phase = Phase::Measuring;
        self.read_lanes();
        self.hand_over(false);
        self.mark(Mark::MeasuringBegins, at);
        self.journal.time_spent.begin(at);
        self.plan_boundary();
    }

    fn plan_boundary(&mut self) {
        let Schedule { measured_until, interval_until, window_until, .. } = self.schedule;
        self.schedule.next_boundary = measured_until.min(interval_until).min(window_until);
    }

    fn pass_measured_boundary(&mut self, at: Time) {
        let Schedule { measured_until, interval_until, window_until, checkpoint, .. } =
            self.schedule;
        let has_checkpoint = at >= checkpoint && self.journal.wanted.intervals;
        self.hand_over(has_checkpoint);
        if at >= window_until {
            self.schedule.window_until = at + WINDOW;
            self.close_window(at);
        }
        if at >= measured_until {
            return self.begin_drain_at(at);
        }
        if at >= interval_until {
            self.schedule.interval_until = at + self.settings.interval;
            self.mark(Mark::Interval, at);
        }
        if has_checkpoint {
            let measured = at - self.schedule.measured_from;
            self.schedule.checkpoint = at + measured.clamp(FIRST_CHECKPOINT, CHECKPOINT_EVERY);
            self.mark(Mark::Checkpoint, at);
        }
        self.plan_boundary();
    }

    /// For how long each lane was kept waiting, unless that was the controller's doing.
    fn read_lanes(&mut self) -> Vec<Waits> {
        let stood_still = self.schedule.stood_still_until > self.now - WINDOW;
        let waits = self.gpus.iter_mut().map(|gpu| {
            let backlogged_at = self.workers[gpu.worker as usize].backlogged_at;
            let is_backlogged = backlogged_at.is_some_and(|at| self.now - at < 4 * WINDOW);
            let [load, infer] = [&mut gpu.lanes.load, &mut gpu.lanes.infer].map(|lane| {
                let is_excused =
                    lane.scheduled_until > self.now - WINDOW || is_backlogged || stood_still;
                let wanted = lane.take_wanted(self.now);
                if is_excused { Duration::ZERO } else { wanted }
            });
            Waits { wanted: ByLane { load, infer }, is_backlogged }
        });
        waits.collect()
    }

    fn close_window(&mut self, at: Time) {
        let waits = self.read_lanes();
        self.write(Entry::Waits(waits, self.journal.time_spent));
        self.journal.time_spent.begin(at);
        self.mark(Mark::Window, at);
        self.journal.flush_action_log();
        for gpu in &mut self.gpus {
            if self.now >= gpu.pause.until {
                gpu.pause = Pause::default();
            }
            if self.now >= gpu.shrunk_until {
                gpu.usable_pages = gpu.total_pages;
            }
        }
        if let Reader::Here(collector) = &mut self.journal.reader {
            let pauses = collector.take_pauses(0);
            self.pause_loads(pauses);
        }
    }

    fn pause_loads(&mut self, pauses: Vec<(GpuId, Pause)>) {
        pauses.into_iter().for_each(|(gpu, pause)| self.gpus[gpu.index()].pause = pause);
    }

    /// The policy has done what it meant to.
    pub fn finish(&mut self) {
        if !std::mem::replace(&mut self.schedule.has_finished, true) {
            self.membership.finish();
            self.follow();
        }
    }

    /// Someone outside wants the run to end, which is how a run without a duration is meant to.
    pub fn stop(&mut self) {
        if self.settings.duration.is_some()
            || self.settings.level.is_some()
            || !self.schedule.has_started()
        {
            self.abort("it was told to stop".into());
        }
        self.begin_drain();
    }

    pub fn abort(&mut self, reason: String) {
        if !self.schedule.is_draining() {
            self.cut_short(reason);
            self.membership.abort();
            self.begin_drain();
        }
    }

    /// Gives the run an `incomplete` finding.
    pub(super) fn cut_short(&mut self, reason: String) {
        if !std::mem::replace(&mut self.schedule.has_given_reason, true) {
            self.schedule.is_cut_short = true;
            self.write(Entry::CutShort(reason));
        }
    }

    fn begin_drain(&mut self) {
        self.begin_drain_at(self.now);
    }

    /// Clockwork's workers abort when a connection closes on actions in flight, so wait for those.
    fn begin_drain_at(&mut self, at: Time) {
        if self.schedule.is_draining() {
            return;
        }
        let schedule = &mut self.schedule;
        schedule.measured_until = at;
        schedule.drain_until = self.now + self.settings.timeout + DRAIN_GRACE;
        schedule.next_boundary = schedule.drain_until;
        self.hand_over(false);
        self.mark(Mark::End { was_measuring: self.schedule.phase == Phase::Measuring }, at);
        self.schedule.phase = Phase::Draining;
        if !self.schedule.has_started() {
            return;
        }
        self.out.events.push_back(Event::Stopping);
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
        if !self.is_drained() || (self.pending.len() == 0 && self.begin_last_probe()) {
            return;
        }
        let needs_longer = |action: &Pending| {
            let capabilities = &self.workers[action.worker as usize].capabilities;
            matches!(action.purpose, Purpose::Work(work) if work.sending != Sending::AtOnce)
                || self.settings.limit_of(action.kind, capabilities) > self.settings.timeout
        };
        let longest = match &self.workers.capabilities {
            llm if llm.kind.is_llm() => self.settings.limit_of(ActionKind::LoadWeights, llm),
            _ => self.settings.load_timeout,
        };
        let limit = self.schedule.measured_until + longest + DRAIN_GRACE;
        if self.now >= limit || !self.pending.iter().any(needs_longer) {
            return self.close();
        }
        self.journal.note("waiting for loads or Infers that are still under way");
        let (schedule, until) = (&mut self.schedule, self.now + WINDOW);
        (schedule.drain_until, schedule.next_boundary, schedule.submits_while_draining) =
            (until, until, false);
    }

    /// Ends the run now. What is still outstanding is lost.
    pub fn close(&mut self) {
        self.schedule.phase = Phase::Over;
        for (session, worker) in self.workers.iter_mut().zip(0..) {
            session.connection = Connection::Down;
            self.out.link_commands.push((worker, LinkCommand::Disconnect));
        }
        let actions = self.pending.take_where(|_| true);
        self.abandon(actions, Outcome::Lost);
        self.timers.close();
        self.journal.flush_action_log();
        if self.schedule.has_started() {
            self.out.events.push_back(Event::Finished);
        }
    }
}
