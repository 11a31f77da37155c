//! Actions that get no result in time, and results that come for no outstanding action.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use clockwork_proto::{ActionKind, Reply};

use super::{
    Engine,
    connection::Link,
    pending::{Pending, Purpose},
};
use crate::{
    GpuId, ModelId, Outcome, Time,
    findings::{Cause, Place},
};

const MAX_OVERDUE: usize = 1 << 16;
/// For this long after connecting, a result without timestamps may be an earlier run's.
const UNDATED_LEFTOVERS_FOR: Duration = Duration::from_secs(1);
/// A timestamp further than an hour from the connection's start is no date at all.
const OLDEST_LEFTOVER_NS: u64 = 3_600_000_000_000;

/// The latest actions that timed out or were lost, whose results may still come.
#[derive(Default)]
pub(super) struct Overdue {
    /// By worker and id; for a load or an evict, what it moves.
    actions: HashMap<(u32, i32), Option<(GpuId, ModelId)>>,
    order: VecDeque<(u32, i32)>,
}

impl Engine {
    /// One pass over the table costs less than keeping every action in a heap, since in a healthy
    /// run it happens once for each timeout's length.
    pub(super) fn expire_actions(&mut self) {
        let (now, mut next) = (self.now, Time::MAX);
        let expired = self.pending.take_where(|action| {
            if action.expires > now {
                next = next.min(action.expires);
            }
            action.expires <= now
        });
        // Spaced out by the table's size, so that passes never take much of the time.
        self.next_expiry =
            next.max(now + Duration::from_nanos(200 * self.pending.capacity() as u64));
        self.abandon(expired, Outcome::TimedOut);
    }

    pub(super) fn abandon(&mut self, actions: Vec<Pending>, outcome: Outcome) {
        // The engine's own go last, since their failure can close a connection.
        let (work, own): (Vec<_>, Vec<_>) =
            actions.into_iter().partition(|action| matches!(action.purpose, Purpose::Work(_)));
        for action in work.into_iter().chain(own) {
            let moves = match action.purpose {
                Purpose::Work(work) if action.kind != ActionKind::Infer => {
                    Some((work.gpu, work.model))
                }
                _ => None,
            };
            let Overdue { actions, order } = &mut self.overdue;
            actions.insert((action.worker, action.id), moves);
            order.push_back((action.worker, action.id));
            if order.len() > MAX_OVERDUE
                && let Some(oldest) = order.pop_front()
                && actions.remove(&oldest).is_some()
            {
                self.workers[oldest.0 as usize].may_owe_forgotten = true;
            }
            self.complete(&action, outcome, String::new(), None);
        }
    }

    #[cold]
    pub(super) fn stray_result(&mut self, worker: u32, reply: &Reply) {
        let id = reply.id();
        if let Some(moves) = self.overdue.actions.remove(&(worker, id)) {
            self.counts.late += 1;
            if let Some((gpu, model)) = moves {
                self.doubt(gpu, model, true);
            }
            return;
        }
        let was_sent = self.pending.has_passed(id);
        let is_late = if was_sent {
            self.workers[worker as usize].may_owe_forgotten
        } else {
            self.is_leftover(worker, reply)
        };
        if is_late {
            self.counts.late += 1;
            return;
        }
        let (cause, what) = if was_sent {
            ("repeated-result", "was answered already")
        } else {
            ("unknown-id", "was never sent")
        };
        let sample = || format!("a result came for action {id}, which {what}");
        self.judge.incident(Place { worker, gpu: None }, Cause::Protocol(cause), self.now, sample);
    }

    /// Clockwork's workers send an earlier connection's results to the newest one.
    fn is_leftover(&self, worker: u32, reply: &Reply) -> bool {
        let books = &self.workers[worker as usize];
        let (connected_ns, received_ns) =
            (self.wire_time(books.connected_at), reply.action_received());
        match books.link {
            Link::Ready if received_ns.abs_diff(connected_ns) < OLDEST_LEFTOVER_NS => {
                received_ns < connected_ns
            }
            Link::Ready => self.now < books.connected_at + UNDATED_LEFTOVERS_FOR,
            _ => true,
        }
    }
}
