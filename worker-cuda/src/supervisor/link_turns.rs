//! Lets one card at a time test its links. Cards share PCIe switches and each other's NVLinks, so
//! two at once would each seem slow.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// After this the next card goes ahead, so that one that hangs cannot hold up the others.
const LONGEST_TURN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct LinkTurns {
    holder: Option<(usize, Instant)>,
    waiting: VecDeque<usize>,
}

impl LinkTurns {
    /// Whether the card may begin now. If not, it has a place in the line and must ask again.
    pub fn take(&mut self, gpu: usize, now: Instant) -> bool {
        if !self.waiting.contains(&gpu) {
            self.waiting.push_back(gpu);
        }
        let is_free = self.holder.is_none_or(|(_, since)| now - since > LONGEST_TURN);
        let begins = is_free && self.waiting.pop_front_if(|first| *first == gpu).is_some();
        if begins {
            self.holder = Some((gpu, now));
        }
        begins
    }

    /// Gives up the card's turn, or its place.
    pub fn leave(&mut self, gpu: usize) {
        self.holder.take_if(|(holder, _)| *holder == gpu);
        self.waiting.retain(|&waiting| waiting != gpu);
    }

    pub fn next(&self) -> Option<usize> {
        self.waiting.front().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_go_one_at_a_time_in_the_order_in_which_they_asked() {
        let (mut turns, now) = (LinkTurns::default(), Instant::now());
        assert_eq!([0, 2, 1].map(|gpu| turns.take(gpu, now)), [true, false, false]);
        turns.leave(0);
        assert_eq!([0, 1, 2].map(|gpu| turns.take(gpu, now)), [false, false, true]);
    }

    #[test]
    fn a_card_that_hangs_loses_its_turn_and_cannot_end_the_next_ones() {
        let (mut turns, now) = (LinkTurns::default(), Instant::now());
        let later = now + 2 * LONGEST_TURN;
        assert!(turns.take(0, now) && turns.take(1, later));
        turns.leave(0);
        assert!(!turns.take(2, later));
    }
}
