//! What a server's streams know of each other, and of its loads.

use std::time::Duration;

use crate::types::{Gap, Stream, Time};

#[derive(Default)]
pub(super) struct Activity {
    last_token: Time,
    /// When the latest request to have had a token was sent.
    newest_begun: Time,
    moves_under_way: u32,
    last_move_ended: Time,
}

impl Activity {
    /// A chunk with tokens came `now`, for a request that was due and sent at those times.
    pub fn token(&mut self, stream: &mut Option<Stream>, [due, sent]: [Time; 2], now: Time) {
        let silence = now - std::mem::replace(&mut self.last_token, now).max(sent);
        let Some(stream) = stream else {
            self.newest_begun = self.newest_begun.max(sent);
            let (to_first, first, last) = (now - due, now, now);
            return *stream = Some(Stream { to_first, first, last, silence, ..Default::default() });
        };
        let is_beside_move = self.moves_under_way > 0 || self.last_move_ended > stream.last;
        stream.gaps.push(Gap::new(now - stream.last, is_beside_move));
        (stream.last, stream.silence) = (now, stream.silence.max(silence));
    }

    pub fn gave_token_since(&self, time: Time) -> bool {
        self.last_token > time
    }

    /// Whether a request that has had no token for `waited` is only in a queue: the server is at
    /// work, and has begun none that was sent much later.
    pub fn is_queued(&self, sent: Time, waited: Duration) -> bool {
        let halfway = sent + waited / 2;
        self.gave_token_since(halfway) && self.newest_begun < halfway
    }

    pub fn move_began(&mut self) {
        self.moves_under_way += 1;
    }

    pub fn move_ended(&mut self, now: Time) {
        (self.moves_under_way, self.last_move_ended) = (self.moves_under_way - 1, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> Time {
        Time(ms * 1_000_000)
    }

    #[test]
    fn a_gap_is_a_streams_own_and_a_silence_is_the_servers() {
        let (mut activity, mut one, mut other) = (Activity::default(), None, None);
        activity.token(&mut one, [at(5), at(10)], at(30));
        activity.move_began();
        activity.token(&mut other, [at(40); 2], at(70));
        activity.move_ended(at(80));
        [100, 110].into_iter().for_each(|ms| activity.token(&mut one, [at(5), at(10)], at(ms)));
        let Stream { to_first, gaps, silence, .. } = one.unwrap();
        let gaps: Vec<_> = gaps.iter().map(|gap| (Time(gap.ns()), gap.is_beside_move())).collect();
        assert_eq!(gaps, [(at(70), true), (at(10), false)]);
        assert_eq!((to_first.as_millis(), silence.as_millis()), (25, 30));
    }

    #[test]
    fn a_request_is_not_queued_on_a_silent_server_nor_once_later_ones_have_passed_it() {
        for (other_sent, token_at, is_queued) in
            [(90, 190, true), (90, 120, false), (180, 190, false)]
        {
            let mut activity = Activity::default();
            activity.token(&mut None, [at(other_sent); 2], at(token_at));
            assert_eq!(activity.is_queued(at(100), Duration::from_millis(100)), is_queued);
        }
    }
}
