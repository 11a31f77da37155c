//! Takes each round's groups through their two orders. A group may span threads, so they share this.

use std::{collections::HashMap, time::Duration};

use gpu_health::{
    Test,
    collective::{Group, Order, Planner, Reply},
    evidence::Left,
};

/// A node gets this many of the run's timeouts to start NCCL and connect, which is a minute by default.
const TIMEOUTS_TO_CONNECT: u32 = 6;
const FLEET_TIMEOUTS_TO_CONNECT: u32 = 30;

#[derive(Debug)]
pub(super) struct Rounds {
    pub planner: Planner,
    measure: Duration,
    timeout: Duration,
    running: Vec<Running>,
    /// By worker, until the thread that has it takes them.
    pub orders: HashMap<String, (Test, Order, Duration)>,
    /// By worker: its reply, or why there is none.
    pub replies: HashMap<String, Result<Reply, String>>,
    /// How many rounds have ended.
    pub ended: usize,
    pub is_over: bool,
}

#[derive(Debug)]
struct Running {
    group: Group,
    is_prepared: bool,
}

impl Rounds {
    pub fn new(planner: Planner, measure: Duration, timeout: Duration) -> Self {
        let (running, orders, replies) = Default::default();
        Self { planner, measure, timeout, running, orders, replies, ended: 0, is_over: false }
    }

    /// Acts on the groups whose members have all replied, and begins the next round after the last.
    pub fn advance(&mut self) {
        for Running { group, is_prepared } in std::mem::take(&mut self.running) {
            if !group.members.iter().all(|(worker, _)| self.replies.contains_key(worker)) {
                self.running.push(Running { group, is_prepared });
                continue;
            }
            let replies = self.take_replies(&group, is_prepared);
            match &replies[..] {
                // One has left, which says nothing of the others.
                _ if replies.len() < group.members.len() => {}
                [Reply::Ready(id), ..] if !is_prepared => self.run(group, id),
                _ => self.planner.record(&group, &replies),
            }
        }
        if self.running.is_empty() && !self.is_over {
            self.planner.next_round().into_iter().for_each(|group| self.prepare(group));
            (self.ended, self.is_over) = (self.ended + 1, self.running.is_empty());
        }
    }

    /// Those of the members that can go on.
    fn take_replies(&mut self, group: &Group, is_prepared: bool) -> Vec<Reply> {
        let take = |(worker, _): &(String, _)| {
            let why = match self.replies.remove(worker)? {
                Ok(Reply::Ready(id)) if !is_prepared && id.len() <= Order::MAX_ID_BYTES => {
                    return Some(Reply::Ready(id));
                }
                Ok(reply @ (Reply::Measured(_) | Reply::Failed(_))) if is_prepared => {
                    return Some(reply);
                }
                Ok(Reply::Unable(why)) => Left::Unable(why),
                Ok(Reply::Failed(why)) | Err(why) => Left::Absent(why),
                Ok(_) => Left::Absent("its worker's reply does not fit the order".into()),
            };
            self.planner.leave(worker, group.test, why);
            None
        };
        group.members.iter().filter_map(take).collect()
    }

    fn prepare(&mut self, group: Group) {
        let limit = self.timeout * TIMEOUTS_TO_CONNECT;
        for (place, (worker, gpus)) in group.members.iter().enumerate() {
            let limit_ms = Order::limit_ms(limit);
            let order = Order::Prepare { gpus: gpus.clone(), makes_id: place == 0, limit_ms };
            self.orders.insert(worker.clone(), (group.test, order, limit));
        }
        self.running.push(Running { group, is_prepared: false });
    }

    fn run(&mut self, group: Group, id: &[u8]) {
        let timeouts =
            if group.is_fleet() { FLEET_TIMEOUTS_TO_CONNECT } else { TIMEOUTS_TO_CONNECT };
        let limit = self.timeout * timeouts + self.measure;
        let [measure_ms, limit_ms] = [self.measure, limit].map(Order::limit_ms);
        let (mut first_rank, ranks) = (0, group.members.iter().map(|it| it.1.len() as u32).sum());
        for (worker, gpus) in &group.members {
            let order = Order::Run { id: id.into(), first_rank, ranks, measure_ms, limit_ms };
            self.orders.insert(worker.clone(), (group.test, order, limit));
            first_rank += gpus.len() as u32;
        }
        self.running.push(Running { group, is_prepared: true });
    }
}
