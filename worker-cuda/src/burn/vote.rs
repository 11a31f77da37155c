//! Decides which SMs answered one problem wrongly.
//!
//! The right answer is the commonest one that the CPU admits. Every block must have its very bits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use bytemuck::{Pod, Zeroable};
use gpu_health::text::Count;

use super::{
    problems::{Expected, Problems},
    sms::Wrong,
};
use crate::kernels::THREADS;

const THREAD_COUNT: usize = THREADS as usize;
/// If none of so many answers is right, the card is past telling which SMs are sound.
const MOST_ANSWERS_READ: usize = 8;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockReport {
    pub sm: u32,
    rounds: u32,
    pub digest: u32,
    changes: u32,
    changed_thread: u32,
}

/// One block's results, as `kernels/rounds.cuh` lays them out.
pub struct Answer(Vec<u64>);

impl Answer {
    pub fn new(bytes: &[u8], result_bytes: usize) -> Self {
        Self(match result_bytes {
            8 => bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it).into()).collect(),
        })
    }

    /// Those of its first round, in the order of [`Problems::expected`].
    fn first(&self) -> impl Iterator<Item = u64> {
        self.0.chunks(THREAD_COUNT + 1).flat_map(|row| &row[..THREAD_COUNT]).copied()
    }

    /// With the results of the thread that changed in place of its first ones.
    fn changed(mut self, thread: u32) -> Self {
        let thread = thread as usize % THREAD_COUNT;
        self.0.chunks_mut(THREAD_COUNT + 1).for_each(|row| row[thread] = row[THREAD_COUNT]);
        self
    }
}

pub struct Vote<'a> {
    pub problems: &'a dyn Problems,
    pub expected: &'a [Expected],
    pub reports: &'a [BlockReport],
    /// How many each block should have made.
    pub rounds: u32,
}

impl Vote<'_> {
    /// `read` gives a block's answer. If all agree, it is asked only for the first block's.
    pub fn judge<E>(
        &self,
        mut read: impl FnMut(usize) -> Result<Answer, E>,
    ) -> Result<Option<Wrong>, E> {
        let reports = self.reports;
        let silent = reports.iter().filter(|report| report.rounds != self.rounds).count();
        if silent > 0 {
            return Ok(Some(Wrong::silent(silent, reports.len())));
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        (0..reports.len())
            .for_each(|block| groups.entry(reports[block].digest).or_default().push(block));
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|blocks| Reverse(blocks.len()));

        let mut first_refusal = None;
        for blocks in groups.iter().take(MOST_ANSWERS_READ) {
            let answer = read(blocks[0])?;
            if let Some(refusal) = self.differences(&answer, self.expected.iter().copied()) {
                first_refusal.get_or_insert(refusal);
                continue;
            }
            let digest = reports[blocks[0]].digest;
            let is_wrong = |report: &BlockReport| report.digest != digest || report.changes > 0;
            let Some(block) = reports.iter().position(is_wrong) else { return Ok(None) };
            let wrong = match reports[block].digest == digest {
                true => read(block)?.changed(reports[block].changed_thread),
                false => read(block)?,
            };
            let what = self.differences(&wrong, answer.first().map(Expected::Bits));
            return Ok(Some(Wrong {
                sms: reports.iter().filter(|it| is_wrong(it)).map(|it| it.sm).collect(),
                is_alike_on_all: false,
                what: what.unwrap_or_else(|| "in the digest of its results".into()),
            }));
        }
        Ok(Some(Wrong {
            sms: BTreeSet::from_iter(reports.iter().map(|report| report.sm)),
            is_alike_on_all: groups.len() == 1,
            what: first_refusal.unwrap_or_default(),
        }))
    }

    /// How many results are not as expected, and the first of them.
    fn differences(
        &self,
        answer: &Answer,
        expected: impl Iterator<Item = Expected>,
    ) -> Option<String> {
        let numbers =
            Vec::from_iter((0..self.problems.results()).map(|it| self.problems.number(it)));
        let all = answer.first().zip(expected).enumerate();
        let mut wrong =
            all.filter(|&(at, (bits, it))| !it.admits(numbers[at / THREAD_COUNT], bits));
        let (at, (bits, expected)) = wrong.next()?;
        let (count, number) = (1 + wrong.count() as u64, numbers[at / THREAD_COUNT]);
        Some(format!(
            "in {} of {} results: {} came to {} instead of {}",
            Count(count),
            Count(self.expected.len() as u64),
            self.problems.place(at / THREAD_COUNT, at % THREAD_COUNT),
            number.spell(bits),
            expected.spell(number)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{format::Format, products::Products},
        *,
    };

    /// Each block gives one value for every result, and may give another in a later round. The CPU
    /// admits 0.5 to 1.5.
    fn judge(blocks: &[(f32, Option<f32>)], rounds: u32) -> Option<Wrong> {
        let report = |(&(value, later), sm): (&(f32, Option<f32>), u32)| BlockReport {
            sm,
            rounds: if sm == 0 { rounds } else { 2 },
            digest: value.to_bits(),
            changes: later.is_some().into(),
            changed_thread: 5,
        };
        let vote = Vote {
            problems: &Products::Scalar(Format::FP32),
            expected: &vec![Expected::Near { value: 1.0, within: 0.5 }; 32 * THREAD_COUNT],
            reports: &Vec::from_iter(blocks.iter().zip(0..).map(report)),
            rounds: 2,
        };
        let read = |block: usize| {
            let (value, later) = blocks[block];
            let row = [vec![value; THREAD_COUNT], vec![later.unwrap_or(f32::NAN)]].concat();
            Ok::<_, ()>(Answer::new(bytemuck::cast_slice(&row.repeat(32)), 4))
        };
        vote.judge(read).unwrap()
    }

    fn blamed(values: &[f32]) -> Option<(Vec<u32>, bool)> {
        let wrong = judge(&Vec::from_iter(values.iter().map(|&value| (value, None))), 2)?;
        Some((wrong.sms.into_iter().collect(), wrong.is_alike_on_all))
    }

    #[test]
    fn the_commonest_answer_wins_only_if_the_cpu_admits_it() {
        assert_eq!(blamed(&[1.25, 1.25, 1.25]), None);
        assert_eq!(blamed(&[1.0, 1.25, 1.25]), Some((vec![0], false)));
        assert_eq!(blamed(&[2.0, 2.0, 1.25]), Some((vec![0, 1], false)));
        assert_eq!(blamed(&[2.0, 2.0]), Some((vec![0, 1], true)));
        assert_eq!(blamed(&[2.0, f32::NAN]), Some((vec![0, 1], false)));
    }

    #[test]
    fn a_later_round_that_differs_is_named_with_its_values() {
        let wrong = judge(&[(1.0, None), (1.0, Some(1.25))], 2).unwrap();
        let what = "in 32 of 4,096 results: row 1, column 2 came to 1.25 (0x3fa00000) instead of 1.0 (0x3f800000)";
        assert_eq!((Vec::from_iter(wrong.sms), &*wrong.what), (vec![1], what));
    }

    #[test]
    fn a_block_that_did_less_than_it_was_asked_is_no_pass() {
        for rounds in [0, 1] {
            let wrong = judge(&[(1.0, None); 2], rounds).unwrap();
            assert_eq!(wrong.what, "1 of 2 blocks gave no whole answer");
        }
    }
}
