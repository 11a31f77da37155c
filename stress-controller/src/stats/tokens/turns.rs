//! TTFT by an answer's place in its conversation, which is where a prefix cache shows.

use std::collections::BTreeMap;

use super::{Sketch, Times, Total};
use crate::{
    report::Turn,
    types::{Answered, nanos},
};

const MOST_TURNS: u16 = 64;

#[derive(Default)]
struct TurnTally {
    answers: u64,
    input: Total,
    cached: Total,
    ttft: Times<Sketch>,
}

#[derive(Default)]
pub(super) struct Turns(BTreeMap<u16, TurnTally>);

impl Turns {
    pub fn add(&mut self, answer: &Answered) {
        let Some(turn) = answer.turn.filter(|&turn| turn <= MOST_TURNS) else { return };
        let tally = self.0.entry(turn).or_default();
        tally.answers += 1;
        tally.input.add(answer.counted.prompt);
        tally.cached.add(answer.cached);
        tally.ttft.extend(answer.stream.as_ref().map(|stream| nanos(stream.to_first)));
    }

    pub fn report(&self) -> Vec<Turn> {
        let report = |(&turn, tally): (&u16, &TurnTally)| Turn {
            turn: turn.into(),
            answers: tally.answers,
            input: tally.input.get().map(|sum| sum as u64),
            cached: tally.cached.get().map(|sum| sum as u64),
            ttft_ns: tally.ttft.0.distribution(|share| Some(tally.ttft.1.quantile(share))),
        };
        self.0.iter().map(report).collect()
    }
}
