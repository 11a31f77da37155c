//! Actions that get no result in time, and results that come for no outstanding action.

use std::time::Duration;

use super::{
    Engine,
    pending::{Pending, Purpose, Sending, Work},
    worker::Connection,
};
use crate::{
    detectors::Incident,
    types::{Job, Outcome},
};

/// An Infer that waits this long to be sent says nothing of its GPU.
const LONG_HELD: Duration = Duration::from_millis(100);
/// For this long after connecting, a result without timestamps may be an earlier run's.
const UNDATED_LEFTOVERS_FOR: Duration = Duration::from_secs(1);
/// A timestamp further than an hour from the connection's start is no date at all.
const OLDEST_LEFTOVER_NS: u64 = 3_600_000_000_000;

impl Engine {
    /// The link holds an Infer back, since it has a backlog of inputs to send.
    pub fn held(&mut self, worker: u32, id: i32) {
        if let Some(Pending { purpose: Purpose::Work(work), .. }) = self.pending.get_mut(id, worker)
        {
            work.sending = Sending::Held;
        }
    }

    /// Its turn has come, and its timeout starts afresh. Returns whether it is still wanted.
    pub fn released(&mut self, worker: u32, id: i32, job: &mut Job) -> bool {
        let Some(Pending { purpose: Purpose::Work(work), submitted, expires, .. }) =
            self.pending.get_mut(id, worker)
        else {
            // The order of a collective keeps its own time limit.
            return self.pending.get_mut(id, worker).is_some();
        };
        let session = &mut self.workers[worker as usize];
        (work.sending, session.last_released) = (Sending::Released, self.now);
        if self.now - *submitted > LONG_HELD {
            session.backlogged_at = Some(self.now);
        }
        let has_own_deadline =
            job.latest != job.earliest.unwrap_or_default().max(*submitted) + self.settings.timeout;
        *expires = (self.now + self.settings.timeout).max(*expires);
        if !has_own_deadline {
            job.latest = *expires;
        }
        true
    }

    pub(super) fn expire_actions(&mut self) {
        // While a backlog moves, waiting in it is no fault of the worker's.
        let expired = self.pending.take_expired(self.now, |action| {
            if matches!(action.purpose, Purpose::Work(Work { sending: Sending::Held, .. })) {
                let moved_at = self.workers[action.worker as usize].last_released;
                action.expires = action.expires.max(moved_at + self.settings.timeout);
            }
        });
        self.abandon(expired, Outcome::TimedOut);
    }

    pub(super) fn abandon(&mut self, actions: Vec<Pending>, outcome: Outcome) {
        // The engine's own go last, since their failure can close a connection.
        let (work, own): (Vec<_>, Vec<_>) =
            actions.into_iter().partition(|action| matches!(action.purpose, Purpose::Work(_)));
        for action in work.into_iter().chain(own) {
            if let Some(worker) = self.pending.add_overdue(&action) {
                self.workers[worker as usize].may_owe_forgotten = true;
            }
            self.complete(&action, outcome, String::new(), None);
        }
    }

    #[cold]
    pub(super) fn stray_result(&mut self, worker: u32, id: i32, received_ns: u64) {
        if let Some(moved) = self.pending.take_overdue(id, worker) {
            tracing::debug!(parent: &self.workers[worker as usize].span, id, "a result came late");
            self.journal.totals.counts.late += 1;
            if let Some((gpu, model)) = moved {
                self.mark_unknown(gpu, model, true);
            }
            return;
        }
        let was_sent = self.pending.has_passed(id);
        let is_late = if was_sent {
            self.workers[worker as usize].may_owe_forgotten
        } else {
            self.is_leftover(worker, received_ns)
        };
        if is_late {
            self.journal.totals.counts.late += 1;
            return;
        }
        let (cause, what) = if was_sent {
            ("repeated-result", "was answered already")
        } else {
            ("unknown-id", "was never sent")
        };
        let sample = format!("a result came for action {id}, which {what}");
        self.incident(self.workers.place_of(worker), Incident::Protocol(cause), sample);
    }

    /// Clockwork's workers send an earlier connection's results to the newest one.
    fn is_leftover(&self, worker: u32, received_ns: u64) -> bool {
        let session = &self.workers[worker as usize];
        let connected_ns = self.epoch_ns + session.connected_at.0;
        match session.connection {
            Connection::Ready if received_ns.abs_diff(connected_ns) < OLDEST_LEFTOVER_NS => {
                received_ns < connected_ns
            }
            Connection::Ready => self.now < session.connected_at + UNDATED_LEFTOVERS_FOR,
            _ => true,
        }
    }
}
