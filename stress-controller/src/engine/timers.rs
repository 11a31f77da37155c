//! The policy's timers.

use std::collections::BTreeMap;

use crate::types::{MAX_OUTSTANDING, Refused, Time};

/// Names a timer from [`Context::set_timer_then`](crate::Context::set_timer_then), to cancel it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId {
    due: Time,
    /// Keeps equal times in the order in which they were set.
    number: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Alarm {
    Token(u64),
    Callback(TimerId),
}

#[derive(Default)]
pub(super) struct Timers {
    /// Each with its token, unless it has a callback.
    set: BTreeMap<TimerId, Option<u64>>,
    count: u64,
    is_closed: bool,
}

impl Timers {
    pub fn set(&mut self, due: Time, token: Option<u64>) -> Result<TimerId, Refused> {
        if self.is_closed {
            return Err(Refused::Stopping);
        }
        if self.set.len() >= MAX_OUTSTANDING {
            return Err(Refused::Full);
        }
        self.count += 1;
        let id = TimerId { due, number: self.count };
        self.set.insert(id, token);
        Ok(id)
    }

    pub fn cancel(&mut self, id: TimerId) {
        self.set.remove(&id);
    }

    pub fn close(&mut self) {
        (self.set, self.is_closed) = (BTreeMap::new(), true);
    }

    #[inline]
    pub fn next_due(&self) -> Time {
        self.set.first_key_value().map_or(Time::MAX, |(id, _)| id.due)
    }

    #[inline]
    pub fn pop_due(&mut self, now: Time) -> Option<(Time, Alarm)> {
        let (id, token) =
            self.set.first_entry().filter(|first| first.key().due <= now)?.remove_entry();
        Some((id.due, token.map_or(Alarm::Callback(id), Alarm::Token)))
    }
}
