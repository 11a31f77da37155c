use std::{
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    task::{Context, Poll, ready},
    time::Duration,
};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::{Interest, unix::AsyncFd};

/// A longer wait is cut into pieces, which keeps it inside the kernel's range.
const LONGEST_WAIT_NS: u64 = 3_600_000_000_000;

struct Descriptor(TimerFd);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// Wakes a task within microseconds of a deadline. Tokio's own timers round up to 1 ms.
pub struct Timer {
    descriptor: AsyncFd<Descriptor>,
    armed_for_ns: Option<u64>,
}

impl Timer {
    /// Needs a Tokio runtime with I/O enabled.
    pub fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let descriptor = Descriptor(TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?);
        // SAFETY: `Descriptor` owns its file descriptor, and nothing closes or replaces it.
        #[allow(unsafe_code)]
        let descriptor =
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self { descriptor, armed_for_ns: None })
    }

    /// Wakes the task no later than `deadline_ns`, and perhaps earlier: a timer that is already
    /// set for an earlier time is left alone, which saves a system call on most turns.
    pub fn wake_by(
        &mut self,
        cx: &mut Context<'_>,
        deadline_ns: u64,
        now_ns: u64,
    ) -> io::Result<()> {
        while let Poll::Ready(fired) = self.poll_fired(cx) {
            fired?;
            self.armed_for_ns = None;
        }
        if self.armed_for_ns.is_none_or(|armed| deadline_ns < armed) {
            // A wait of 0 would disarm it.
            let wait_ns = deadline_ns.saturating_sub(now_ns).clamp(1, LONGEST_WAIT_NS);
            let expiration = Expiration::OneShot(Duration::from_nanos(wait_ns).into());
            self.descriptor.get_ref().0.set(expiration, TimerSetTimeFlags::empty())?;
            self.armed_for_ns = Some(now_ns + wait_ns);
        }
        Ok(())
    }

    /// Setting the timer resets its count, so it need not be read.
    fn poll_fired(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.descriptor.poll_read_ready(cx))?.clear_ready();
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Clock;

    #[tokio::test]
    async fn an_earlier_deadline_replaces_a_later_one_and_the_timer_can_be_reused() {
        let (clock, mut timer) = (Clock::start(), Timer::new().unwrap());
        for _ in 0..3 {
            let deadline = clock.now_ns() + 2_000_000;
            let mut polls = 0;
            let waiting = std::future::poll_fn(|cx| {
                let now = clock.now_ns();
                polls += 1;
                if now >= deadline {
                    return Poll::Ready(());
                }
                timer.wake_by(cx, u64::MAX, now).unwrap();
                timer.wake_by(cx, deadline, now).unwrap();
                Poll::Pending
            });
            tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap();
            assert!(polls < 10, "it spun {polls} times");
            assert!(clock.now_ns() - deadline < 50_000_000_000, "only the timeout woke it");
        }
    }
}
