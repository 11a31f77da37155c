use std::time::{Instant, SystemTime};

/// Unix nanoseconds that never step: the wall clock is read once, and a monotonic one after that.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    anchor: Instant,
    anchor_unix_ns: u64,
}

impl Clock {
    /// Anchors a clock at this moment.
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { anchor: Instant::now(), anchor_unix_ns: since_epoch.as_nanos() as u64 }
    }

    /// When the clock was started.
    pub fn started_ns(&self) -> u64 {
        self.anchor_unix_ns
    }

    /// The present time.
    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.anchor_unix_ns + self.anchor.elapsed().as_nanos() as u64
    }
}
