//! Compares outputs: the same model, batch size and input must give the same output.
//!
//! No output is trusted for coming first. Each GPU votes with the output that it gave most, and
//! whatever differs from the majority's is wrong.

mod findings;
mod votes;

use std::{cmp::Reverse, collections::BTreeMap};

use gpu_health::Evidence;
use twox_hash::XxHash3_64;

pub(super) use self::votes::Votes;
use crate::types::{Digest, GpuId, SEEDED_INPUTS};

/// The different outputs that are kept for one question, by one GPU and (with a tolerance) by all.
const MAX_ANSWERS: usize = 8;
const MAX_REFERENCES: usize = 32;

/// Which of the settings' models, the batch size, and which seeded input.
type Question = (u32, u32, u8);
/// Outputs that agree have the same one.
type Fingerprint = u64;

#[derive(Default)]
struct Answers {
    counts: Vec<(Fingerprint, u64)>,
    /// Outputs that were seen once and lost their place in `counts`.
    strays: u64,
}

impl Answers {
    fn total(&self) -> u64 {
        self.strays + self.counts.iter().map(|&(_, count)| count).sum::<u64>()
    }

    fn count(&self, answer: Fingerprint) -> u64 {
        self.counts.iter().find(|&&(known, _)| known == answer).map_or(0, |&(_, count)| count)
    }

    /// The answer that it gave more often than not.
    fn vote(&self) -> Option<Fingerprint> {
        self.counts.iter().find(|&&(_, count)| 2 * count > self.total()).map(|&(answer, _)| answer)
    }
}

#[derive(Default)]
struct GpuAnswers {
    questions: BTreeMap<Question, Answers>,
    /// By model: outputs that are wrong whatever the others say, such as all zeros or NaN.
    unsound: BTreeMap<(u32, &'static str), u64>,
}

#[derive(Default)]
struct Seen {
    total: u64,
    first: Fingerprint,
    /// With a tolerance: the outputs that stand for each answer, and how often each was matched.
    references: Vec<(Fingerprint, Vec<f32>, u64)>,
}

pub(crate) struct Verifier {
    tolerance: Option<f64>,
    gpus: Vec<GpuAnswers>,
    questions: BTreeMap<Question, Seen>,
}

impl Verifier {
    pub(super) fn new(tolerance: Option<f64>) -> Self {
        Self { tolerance, gpus: Vec::new(), questions: BTreeMap::new() }
    }

    pub(super) fn add_gpu(&mut self) {
        self.gpus.push(GpuAnswers::default());
    }

    /// Returns whether the output is suspect.
    pub fn observe(&mut self, gpu: GpuId, question: Question, output: &[u8]) -> bool {
        if output.is_empty() {
            return false;
        }
        let answers = &mut self.gpus[gpu.index()];
        let floats = || output.as_chunks::<4>().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let is_zero = output.iter().all(|&byte| byte == 0);
        let flaw = float_flaw(floats(), self.tolerance.is_some());
        if let Some(flaw) = is_zero.then_some("all zeros").or(flaw) {
            *answers.unsound.entry((question.0, flaw)).or_default() += 1;
            return true;
        }

        let seen = self.questions.entry(question).or_default();
        let answer = match self.tolerance {
            Some(tolerance) if output.len().is_multiple_of(4) => {
                seen.classify(floats().collect(), XxHash3_64::oneshot(output), tolerance)
            }
            _ => XxHash3_64::oneshot(output),
        };
        Self::tally(seen, answers, question, answer)
    }

    /// Like `observe`. Servers run any model, and for some it is right to give zeros.
    pub fn observe_digest(&mut self, gpu: GpuId, entry: u32, batch: u32, digest: Digest) -> bool {
        let (answers, question) = (&mut self.gpus[gpu.index()], (entry, batch, digest.input));
        if let Some(flaw) = digest.flaw {
            *answers.unsound.entry((entry, flaw)).or_default() += 1;
            return true;
        }
        let seen = self.questions.entry(question).or_default();
        let loose = seen.classify(digest.floats, seen.total, self.tolerance.unwrap_or(0.0));
        Self::tally(seen, answers, question, digest.hash ^ loose)
    }

    fn tally(
        seen: &mut Seen,
        answers: &mut GpuAnswers,
        question: Question,
        answer: Fingerprint,
    ) -> bool {
        if seen.total == 0 {
            seen.first = answer;
        }
        seen.total += 1;

        let Answers { counts, strays } = answers.questions.entry(question).or_default();
        if let Some((_, count)) = counts.iter_mut().find(|(known, _)| *known == answer) {
            *count += 1;
        } else if counts.len() < MAX_ANSWERS {
            counts.push((answer, 1));
        } else {
            *strays += 1;
            counts
                .iter_mut()
                .find(|(_, count)| *count == 1)
                .into_iter()
                .for_each(|single| single.0 = answer);
        }
        answer != seen.first
    }

    /// Counts each card's outputs that were judged: compared with another, or unsound in themselves.
    pub(super) fn count_checks(&self, cards: &mut [Evidence]) {
        for (answers, card) in self.gpus.iter().zip(cards) {
            let compared =
                answers.questions.iter().filter(|(question, _)| self.questions[question].total > 1);
            let counts =
                compared.map(|(_, it)| it.total()).chain(answers.unsound.values().copied());
            // An LLM server's are counted by the check of its fixed prompts.
            card.outputs_checked =
                counts.reduce(|all, one| all + one).unwrap_or(card.outputs_checked);
        }
    }

    /// The answer of more than half of the GPUs that agree with themselves.
    fn majority(&self, question: Question) -> Option<Fingerprint> {
        let mut votes: Vec<_> =
            self.gpus.iter().filter_map(|gpu| gpu.questions.get(&question)?.vote()).collect();
        votes.sort_unstable();
        let middle = *votes.get(votes.len() / 2)?;
        (2 * votes.iter().filter(|&&vote| vote == middle).count() > votes.len()).then_some(middle)
    }

    /// For each GPU, and each model that it got wrong: the commonest flaw, and all that were wrong.
    fn wrong_outputs(&self, must_vary: bool) -> Vec<BTreeMap<u32, Wrong>> {
        let majorities: BTreeMap<_, _> =
            self.questions.keys().map(|&question| (question, self.majority(question))).collect();
        let of_gpu = |answers: &GpuAnswers| {
            let mut flaws = answers.unsound.clone();
            let mut checked = BTreeMap::<u32, u64>::new();
            flaws
                .iter()
                .for_each(|((entry, _), count)| *checked.entry(*entry).or_default() += count);
            for (&question, given) in &answers.questions {
                let (flaw, count) = match (majorities[&question], given.vote()) {
                    (Some(_), _) if must_vary && answers.ignores_input(question) => {
                        ("the same for different inputs", given.total())
                    }
                    (Some(right), Some(own)) if own != right => {
                        (UNLIKE_PEERS, given.total() - given.count(right))
                    }
                    (Some(right), _) => (UNLIKE_ITSELF, given.total() - given.count(right)),
                    (None, None) => (UNLIKE_ITSELF, given.total()),
                    (None, Some(_)) => (NO_MAJORITY, given.total()),
                };
                *flaws.entry((question.0, flaw)).or_default() += count;
                *checked.entry(question.0).or_default() += given.total();
            }
            let mut flaws: Vec<_> = flaws.into_iter().filter(|&(_, count)| count > 0).collect();
            flaws.sort_by_key(|&((_, flaw), count)| (flaw == NO_MAJORITY, Reverse(count)));
            let mut by_model = BTreeMap::new();
            for ((entry, flaw), count) in flaws {
                let wrong = Wrong { flaw, count: 0, checked: checked[&entry] };
                let wrong = by_model.entry(entry).or_insert(wrong);
                wrong.count +=
                    if (flaw == NO_MAJORITY) == (wrong.flaw == NO_MAJORITY) { count } else { 0 };
            }
            by_model
        };
        self.gpus.iter().map(of_gpu).collect()
    }
}

pub(crate) const EMPTY: &str = "empty";
const UNLIKE_PEERS: &str = "unlike the other GPUs' for the same input";
const UNLIKE_ITSELF: &str = "unlike its other outputs for the same input";
const NO_MAJORITY: &str =
    "unlike another GPU's for the same input, and there is no majority to tell which is at fault";

#[derive(Clone, Copy)]
struct Wrong {
    flaw: &'static str,
    count: u64,
    checked: u64,
}

/// A mask may hold some infinities, which can be compared bit for bit but not within a tolerance.
pub(crate) fn float_flaw(
    floats: impl Iterator<Item = f32>,
    has_tolerance: bool,
) -> Option<&'static str> {
    let (mut has_nan, mut has_infinity, mut has_finite) = (false, false, false);
    for float in floats {
        has_nan |= float.is_nan();
        has_infinity |= float.is_infinite();
        has_finite |= float.is_finite();
    }
    (has_nan || (has_infinity && (has_tolerance || !has_finite))).then_some("NaN or infinite")
}

impl GpuAnswers {
    /// Whether it gives one output for all the seeded inputs, which no vote can show on a lone GPU.
    fn ignores_input(&self, (entry, batch, _): Question) -> bool {
        let votes =
            (0..SEEDED_INPUTS).map(|input| self.questions.get(&(entry, batch, input))?.vote());
        votes.reduce(|a, b| a.filter(|_| a == b)).flatten().is_some()
    }
}

impl Seen {
    fn classify(&mut self, output: Vec<f32>, hash: u64, tolerance: f64) -> Fingerprint {
        let agrees = |reference: &[f32]| {
            let largest = reference
                .iter()
                .chain(&output)
                .fold(0.0, |largest, value| value.abs().max(largest));
            let allowed = tolerance * f64::from(largest);
            reference.len() == output.len()
                && reference
                    .iter()
                    .zip(&output)
                    .all(|(&a, &b)| (f64::from(a) - f64::from(b)).abs() <= allowed)
        };
        if let Some((answer, _, matches)) =
            self.references.iter_mut().find(|(_, reference, _)| agrees(reference))
        {
            *matches += 1;
            return *answer;
        }
        if self.references.len() == MAX_REFERENCES {
            let rarest = (0..MAX_REFERENCES).min_by_key(|&index| self.references[index].2);
            self.references.remove(rarest.unwrap_or(0));
        }
        self.references.push((hash, output, 1));
        hash
    }
}
