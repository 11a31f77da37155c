//! Relates the two ends' clocks from the words that every frame carries.

use std::collections::VecDeque;

/// How many of the latest frames the estimates cover.
const WINDOW_FRAMES: u64 = 1024;
/// Word 5 of an end that has received nothing yet.
const UNKNOWN: i64 = i64::MAX;

/// The clock words of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The sender's clock at sending, in Unix nanoseconds.
    pub sent_ns: u64,
    /// The least (own clock at receipt − `sent_ns`) that the sender saw lately; `i64::MAX` if none.
    pub least_delay_ns: i64,
}

/// One connection's estimate of the peer's clock.
#[derive(Clone, Debug, Default)]
pub struct ClockSync {
    frames: u64,
    mine: SlidingMinimum,
    theirs: SlidingMinimum,
}

impl ClockSync {
    /// The state of a new connection.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes in a frame that arrived at `now_ns` on our clock.
    #[inline]
    pub fn observe(&mut self, stamp: Stamp, now_ns: u64) {
        let delay = i128::from(now_ns) - i128::from(stamp.sent_ns);
        self.frames += 1;
        self.mine.push(self.frames, delay.clamp(i64::MIN.into(), (UNKNOWN - 1).into()) as i64);
        self.theirs.push(self.frames, stamp.least_delay_ns);
    }

    /// The words for a frame sent at `now_ns` on our clock.
    #[inline]
    pub fn stamp(&self, now_ns: u64) -> Stamp {
        Stamp { sent_ns: now_ns, least_delay_ns: self.mine.least() }
    }

    /// Our clock less the peer's; 0 until both ends have heard from each other.
    #[inline]
    pub fn offset_ns(&self) -> i64 {
        self.delays()
            .map_or(0, |(mine, theirs)| ((i128::from(mine) - i128::from(theirs)) / 2) as i64)
    }

    /// The shortest recent round trip, once both ends have heard from each other.
    pub fn round_trip_ns(&self) -> Option<i64> {
        self.delays().map(|(mine, theirs)| mine.saturating_add(theirs))
    }

    #[inline]
    fn delays(&self) -> Option<(i64, i64)> {
        let theirs = self.theirs.least();
        (theirs != UNKNOWN).then(|| (self.mine.least(), theirs))
    }
}

/// Moves a timestamp, saturating. 0 and `u64::MAX` mean "none" and stay.
#[inline]
pub(crate) fn shift(time_ns: &mut u64, by_ns: i64) {
    if *time_ns != 0 && *time_ns != u64::MAX {
        *time_ns = time_ns.saturating_add_signed(by_ns);
    }
}

/// The values that can still become the window's least, ascending, each with its frame number.
#[derive(Clone, Debug, Default)]
struct SlidingMinimum(VecDeque<(u64, i64)>);

impl SlidingMinimum {
    #[inline]
    fn push(&mut self, frame: u64, value: i64) {
        while self.0.back().is_some_and(|&(_, kept)| kept >= value) {
            self.0.pop_back();
        }
        if self.0.front().is_some_and(|&(oldest, _)| frame - oldest >= WINDOW_FRAMES) {
            self.0.pop_front();
        }
        self.0.push_back((frame, value));
    }

    #[inline]
    fn least(&self) -> i64 {
        self.0.front().map_or(UNKNOWN, |&(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_exchange_finds_the_offset_and_the_round_trip() {
        // The worker's clock is 5,000 ahead and each way takes 100.
        let (mut controller, mut worker) = (ClockSync::new(), ClockSync::new());
        worker.observe(controller.stamp(1_000), 6_100);
        assert_eq!((worker.offset_ns(), worker.round_trip_ns()), (0, None));
        controller.observe(worker.stamp(6_200), 1_300);
        worker.observe(controller.stamp(1_400), 6_500);
        assert_eq!((controller.offset_ns(), worker.offset_ns()), (-5_000, 5_000));
        assert_eq!(worker.round_trip_ns(), Some(200));
    }

    #[test]
    fn the_least_delay_is_forgotten_after_1024_frames() {
        let mut clock = ClockSync::new();
        let stamp = Stamp { sent_ns: 0, least_delay_ns: UNKNOWN };
        clock.observe(stamp, 5);
        for delay in 100..1123 {
            clock.observe(stamp, delay);
        }
        assert_eq!(clock.stamp(0).least_delay_ns, 5);
        clock.observe(stamp, 2_000);
        assert_eq!(clock.stamp(0).least_delay_ns, 100);
    }

    #[test]
    fn extreme_words_saturate() {
        let mut clock = ClockSync::new();
        clock.observe(Stamp { sent_ns: u64::MAX, least_delay_ns: i64::MIN }, 0);
        assert_eq!((clock.offset_ns(), clock.round_trip_ns()), (0, Some(i64::MIN)));
        for (mut time, by, expected) in
            [(0, 9, 0), (u64::MAX, -9, u64::MAX), (5, -9, 0), (20, -9, 11)]
        {
            shift(&mut time, by);
            assert_eq!(time, expected);
        }
    }
}
