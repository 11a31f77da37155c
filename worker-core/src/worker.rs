//! A worker's state, and the order in which things happen to it.
//!
//! Events are handled at the time for which they were due and not at the time of the wake-up, so
//! late wake-ups do not add up.

mod admit;
mod ahead;
mod run;

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    task::{Context, Poll},
};

use clockwork_proto::{Action, ErrorResult, Reply};

use self::run::Running;
use crate::{
    ConnectionId, Device, Failure, Finished, Lane, Output, Service,
    cache::PageCache,
    few::Few,
    lane::{LaneQueue, Ticket},
    registry::Registry,
};

struct LaneState<M> {
    queue: LaneQueue,
    /// What the device holds, oldest first: at most its [`depth`](Device::depth).
    running: Few<Running>,
    /// How the oldest of those end, once that is known.
    finished: Few<Finished<M>>,
    /// The one entry of `wakeups` that counts for this lane.
    wake_ns: Option<u64>,
}

/// Follows the protocol on top of a [`Device`].
pub struct Worker<D: Device> {
    device: D,
    registry: Registry<D::Model>,
    caches: Vec<PageCache>,
    lanes: Vec<LaneState<D::Model>>,
    wakeups: BinaryHeap<Reverse<(u64, Lane)>>,
    replies: Few<(ConnectionId, Reply)>,
    /// The latest time handled; events never go back before it.
    now_ns: u64,
    actions: usize,
    io_bytes: u64,
}

#[inline]
fn index(lane: Lane) -> usize {
    match lane {
        Lane::Registry => 0,
        Lane::Weights(gpu) => 1 + 2 * gpu as usize,
        Lane::Execution(gpu) => 2 + 2 * gpu as usize,
    }
}

impl<D: Device> Worker<D> {
    /// An idle worker with no models.
    pub fn new(device: D) -> Self {
        let caches: Vec<_> = device.cache_pages().into_iter().map(PageCache::new).collect();
        let idle = || LaneState {
            queue: LaneQueue::default(),
            running: Few::default(),
            finished: Few::default(),
            wake_ns: None,
        };
        Self {
            device,
            registry: Registry::new(),
            lanes: std::iter::repeat_with(idle).take(1 + 2 * caches.len()).collect(),
            caches,
            wakeups: BinaryHeap::new(),
            replies: Few::default(),
            now_ns: 0,
            actions: 0,
            io_bytes: 0,
        }
    }

    /// The device underneath.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The device underneath, to change.
    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// What the device keeps for the model of this id.
    pub fn model(&self, id: i32) -> Option<&D::Model> {
        self.registry.get(id).map(|registered| &registered.model)
    }

    /// Ends the lane's job if it is due, starts the next, and notes when to look again.
    fn step(&mut self, lane: Lane) {
        let now_ns = self.now_ns;
        loop {
            let state = &mut self.lanes[index(lane)];
            if state.finished.front().is_some_and(|finished| finished.at_ns <= now_ns) {
                if let (Some(running), Some(finished)) =
                    (state.running.pop_front(), state.finished.pop_front())
                {
                    self.finish(lane, running, finished);
                }
            } else if (state.running.is_empty() || self.may_start_ahead(lane))
                && let Some(action) = self.lanes[index(lane)].queue.pop_due(now_ns)
            {
                self.start(lane, action);
            } else {
                return self.schedule(lane);
            }
        }
    }

    fn schedule(&mut self, lane: Lane) {
        let state = &mut self.lanes[index(lane)];
        let wake_ns = match state.running.front() {
            Some(_) => state.finished.front().map(|finished| finished.at_ns),
            None => state.queue.earliest_ns(),
        };
        if wake_ns == std::mem::replace(&mut state.wake_ns, wake_ns) {
            return;
        }
        self.wakeups.extend(wake_ns.map(|at_ns| Reverse((at_ns, lane))));
        // A far-off `earliest` that others keep overtaking would otherwise pile up entries.
        if self.wakeups.len() > 4 * self.lanes.len() {
            let mut live = std::mem::take(&mut self.wakeups).into_sorted_vec();
            live.dedup();
            live.retain(|Reverse((at_ns, lane))| self.lanes[index(*lane)].wake_ns == Some(*at_ns));
            self.wakeups = live.into();
        }
    }

    /// Gives an action its one result.
    fn answer(&mut self, ticket: Ticket, outcome: Result<Reply, Failure>) {
        self.forget(ticket);
        let reply = outcome.unwrap_or_else(|Failure { status, message }| {
            Reply::Error(ErrorResult {
                action_id: ticket.action_id,
                action_type: ticket.kind.action_type(),
                status,
                message,
                action_received: ticket.received_ns,
                result_sent: 0,
            })
        });
        self.replies.push_back((ticket.connection, reply));
    }

    fn forget(&mut self, ticket: Ticket) {
        self.actions -= 1;
        self.io_bytes -= ticket.io_bytes;
    }
}

impl<D: Device> Service for Worker<D> {
    fn receive(&mut self, connection: ConnectionId, action: Action, now_ns: u64) {
        self.advance(now_ns);
        self.admit(connection, action);
    }

    fn closed(&mut self, connection: ConnectionId) {
        let dropped: Vec<_> =
            self.lanes.iter_mut().flat_map(|lane| lane.queue.drop_from(connection)).collect();
        for ticket in dropped {
            self.forget(ticket);
        }
    }

    fn advance(&mut self, now_ns: u64) {
        while let Some(&Reverse((at_ns, lane))) =
            self.wakeups.peek().filter(|next| next.0.0 <= now_ns)
        {
            self.wakeups.pop();
            if self.lanes[index(lane)].wake_ns.take_if(|wake_ns| *wake_ns == at_ns).is_some() {
                self.now_ns = self.now_ns.max(at_ns);
                self.step(lane);
            }
        }
        self.now_ns = self.now_ns.max(now_ns);
    }

    fn next_deadline_ns(&self) -> Option<u64> {
        self.wakeups.peek().map(|&Reverse((at_ns, _))| at_ns)
    }

    fn next_output(&mut self) -> Option<(ConnectionId, Output)> {
        self.replies.pop_front().map(|(connection, reply)| (connection, Output::Reply(reply)))
    }

    fn poll_device(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready((lane, finished)) = self.device.poll_finished(cx) {
            self.lanes[index(lane)].finished.push_back(finished);
            self.schedule(lane);
        }
    }
}
