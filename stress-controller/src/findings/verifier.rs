//! The `corrupt-output` finding: the same model, batch size and input must give the same output.
//!
//! No output is trusted for coming first. Each GPU votes with the output that it gave most, and
//! whatever differs from the majority's is wrong.

use std::{collections::BTreeMap, time::Duration};

use twox_hash::XxHash3_64;

use super::{Finding, Kind, Names, Verify, judge::Watch};
use crate::{GpuId, Time, print::Count};

/// How many different inputs are sent.
pub(crate) const SEEDED_INPUTS: u8 = 8;
/// The different outputs that are kept for one question, by one GPU and (with a tolerance) by all.
const MAX_ANSWERS: usize = 8;
const MAX_REFERENCES: usize = 32;
/// A GPU may save up its share of the budget for this long.
const BURST: Duration = Duration::from_millis(100);

/// Which of the settings' models, the batch size, and which seeded input.
type Question = (u32, u32, u8);
/// Outputs that agree have the same one.
type Answer = u64;

#[derive(Default)]
struct Answers {
    counts: Vec<(Answer, u64)>,
    /// Outputs that were seen once and lost their place in `counts`.
    strays: u64,
}

impl Answers {
    fn total(&self) -> u64 {
        self.strays + self.counts.iter().map(|&(_, count)| count).sum::<u64>()
    }

    fn count(&self, answer: Answer) -> u64 {
        self.counts.iter().find(|&&(known, _)| known == answer).map_or(0, |&(_, count)| count)
    }

    /// The answer that it gave more often than not.
    fn vote(&self) -> Option<Answer> {
        self.counts.iter().find(|&&(_, count)| 2 * count > self.total()).map(|&(answer, _)| answer)
    }
}

#[derive(Default)]
struct GpuAnswers {
    asked: u64,
    /// When its share of the budget has paid for what it was sent.
    paid_until: Time,
    questions: BTreeMap<Question, Answers>,
    /// By model: outputs that are wrong whatever the others say, being all zeros or not finite.
    unsound: BTreeMap<(u32, &'static str), u64>,
}

#[derive(Default)]
struct Seen {
    total: u64,
    first: Answer,
    /// With a tolerance: the outputs that stand for each answer, and how often each was matched.
    references: Vec<(Answer, Vec<f32>, u64)>,
}

pub(crate) struct Verifier {
    settings: Verify,
    /// Servers run any model, and for some it is right to give zeros, or one answer to every input.
    is_for_servers: bool,
    gpus: Vec<GpuAnswers>,
    questions: BTreeMap<Question, Seen>,
}

impl Verifier {
    pub(super) fn new(settings: Verify, is_for_servers: bool) -> Self {
        Self { settings, is_for_servers, gpus: Vec::new(), questions: BTreeMap::new() }
    }

    pub(super) fn add_gpu(&mut self) {
        self.gpus.push(GpuAnswers::default());
    }

    /// Which seeded input to send next, if the GPU's share of the budget allows one.
    pub fn next_input(&mut self, gpu: GpuId, bytes: u64, now: Time) -> Option<u8> {
        let cost_s = bytes as f64 * self.gpus.len() as f64 / self.settings.bytes_per_second as f64;
        let answers = &mut self.gpus[gpu.index()];
        if answers.paid_until > now {
            return None;
        }
        answers.paid_until = answers.paid_until.max(now - BURST)
            + Duration::try_from_secs_f64(cost_s).unwrap_or(Duration::MAX);
        answers.asked += 1;
        // Each twice in a row, so that even a few checks show a GPU that disagrees with itself.
        Some(((answers.asked - 1) / 2 % u64::from(SEEDED_INPUTS)) as u8)
    }

    /// Returns whether the output is suspect.
    pub fn observe(&mut self, gpu: GpuId, question: Question, output: &[u8]) -> bool {
        if output.is_empty() {
            return false;
        }
        let answers = &mut self.gpus[gpu.index()];
        let floats = || output.as_chunks::<4>().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let is_unbounded = self.settings.tolerance.is_some() && !floats().all(f32::is_finite);
        if let Some(flaw) = output
            .iter()
            .all(|&byte| byte == 0)
            .then_some("all zeros")
            .or(is_unbounded.then_some("NaN or infinite"))
        {
            *answers.unsound.entry((question.0, flaw)).or_default() += 1;
            return true;
        }

        let seen = self.questions.entry(question).or_default();
        let answer = match self.settings.tolerance {
            Some(tolerance) if output.len().is_multiple_of(4) => {
                seen.classify(floats().collect(), XxHash3_64::oneshot(output), tolerance)
            }
            _ => XxHash3_64::oneshot(output),
        };
        Self::tally(seen, answers, question, answer)
    }

    /// Like `observe`, for the hash of what must match exactly and the floats that need not.
    #[cfg(feature = "http")]
    pub fn observe_tensors(
        &mut self,
        gpu: GpuId,
        question: Question,
        hash: u64,
        floats: Vec<f32>,
    ) -> bool {
        let answers = &mut self.gpus[gpu.index()];
        if !floats.iter().all(|float| float.is_finite()) {
            *answers.unsound.entry((question.0, "NaN or infinite")).or_default() += 1;
            return true;
        }
        let seen = self.questions.entry(question).or_default();
        let loose = seen.classify(floats, seen.total, self.settings.tolerance.unwrap_or(0.0));
        Self::tally(seen, answers, question, hash ^ loose)
    }

    fn tally(
        seen: &mut Seen,
        answers: &mut GpuAnswers,
        question: Question,
        answer: Answer,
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

    /// How many of a GPU's outputs were judged: compared with another, or unsound in themselves.
    pub fn checks_of(&self, gpu: GpuId) -> u64 {
        let answers = &self.gpus[gpu.index()];
        let compared =
            answers.questions.iter().filter(|(question, _)| self.questions[question].total > 1);
        compared.map(|(_, answers)| answers.total()).chain(answers.unsound.values().copied()).sum()
    }

    /// The answer of more than half of the GPUs that agree with themselves.
    fn majority(&self, question: Question) -> Option<Answer> {
        let mut votes: Vec<_> =
            self.gpus.iter().filter_map(|gpu| gpu.questions.get(&question)?.vote()).collect();
        votes.sort_unstable();
        let middle = *votes.get(votes.len() / 2)?;
        (2 * votes.iter().filter(|&&vote| vote == middle).count() > votes.len()).then_some(middle)
    }

    pub(super) fn findings(&self, watches: &[Watch], names: &Names<'_>) -> Vec<Finding> {
        let majorities: BTreeMap<_, _> =
            self.questions.keys().map(|&question| (question, self.majority(question))).collect();
        let mut findings = Vec::new();
        for ((answers, watch), gpu) in self.gpus.iter().zip(watches).zip((0..).map(GpuId)) {
            let mut wrong = answers.unsound.clone();
            let mut disputed = BTreeMap::<u32, u64>::new();
            for (question, given) in &answers.questions {
                match majorities[question] {
                    Some(_) if !self.is_for_servers && answers.ignores_input(*question) => {
                        *wrong.entry((question.0, "the same for different inputs")).or_default() +=
                            given.total()
                    }
                    Some(right) => {
                        *wrong
                            .entry((question.0, "unlike the majority's for the same input"))
                            .or_default() += given.total() - given.count(right)
                    }
                    None => *disputed.entry(question.0).or_default() += given.total(),
                }
            }
            if self.is_for_servers {
                findings.extend(answers.findings_by_model(&wrong, &disputed, watch, names));
                continue;
            }
            let checked = self.checks_of(gpu);
            let finding = |entry: u32, message| {
                let finding = names.finding(Kind::CorruptOutput, Some(watch.place), message);
                finding.model(&names.settings.models[entry as usize].path).count("checked", checked)
            };
            let count: u64 = wrong.values().sum();
            if let Some((&(entry, flaw), _)) =
                wrong.iter().max_by_key(|&(_, count)| count).filter(|_| count > 0)
            {
                let message = format!(
                    "{} of {} checked outputs were wrong: {flaw}",
                    Count(count),
                    Count(checked)
                );
                findings.push(
                    finding(entry, message).count("wrong", count).text("cause", "wrong-output"),
                );
            } else if let Some((&entry, &count)) = disputed.first_key_value() {
                let message = "outputs for the same input differ and there is no majority, so the GPU at fault cannot be told";
                let mut finding = finding(entry, message.into())
                    .count("disputed", count)
                    .text("cause", "no-majority");
                finding.remedy = "Run again with a third GPU to break the tie. For unlike cards, set a tolerance.".into();
                findings.push(finding);
            }
        }
        findings
    }
}

impl GpuAnswers {
    /// On a server the fault is more likely a model's than the card's, so each is named.
    fn findings_by_model(
        &self,
        wrong: &BTreeMap<(u32, &str), u64>,
        disputed: &BTreeMap<u32, u64>,
        watch: &Watch,
        names: &Names<'_>,
    ) -> Vec<Finding> {
        let mut faults: BTreeMap<_, _> = (disputed.iter())
            .map(|(&entry, &count)| {
                (
                    entry,
                    (
                        count,
                        "disputed",
                        "no-majority",
                        "different for the same input, with no majority",
                    ),
                )
            })
            .collect();
        for (&(entry, flaw), &count) in wrong.iter().filter(|&(_, &count)| count > 0) {
            faults.insert(entry, (count, "wrong", "wrong-output", flaw));
        }
        let finding = |(entry, (count, key, cause, flaw))| {
            let compared = self.questions.iter().filter(|(question, _)| question.0 == entry);
            let unsound = self.unsound.iter().filter(|(flaw, _)| flaw.0 == entry);
            let checked: u64 = (compared.map(|(_, answers)| answers.total()))
                .chain(unsound.map(|(_, &count)| count))
                .sum();
            let message =
                format!("{} of its {} checked outputs were {flaw}", Count(count), Count(checked));
            let mut finding = names.finding(Kind::CorruptOutput, Some(watch.place), message);
            finding.remedy = "Run that model alone with one Infer at a time. If dynamic batching changes its rounding, set a tolerance.".into();
            finding
                .model(&names.settings.models[entry as usize].path)
                .count("checked", checked)
                .count(key, count)
                .text("cause", cause)
        };
        faults.into_iter().map(finding).collect()
    }

    /// Whether it gives one output for all the seeded inputs, which no vote can show on a lone GPU.
    fn ignores_input(&self, (entry, batch, _): Question) -> bool {
        let votes =
            (0..SEEDED_INPUTS).map(|input| self.questions.get(&(entry, batch, input))?.vote());
        votes.reduce(|a, b| a.filter(|_| a == b)).flatten().is_some()
    }
}

impl Seen {
    fn classify(&mut self, output: Vec<f32>, hash: u64, tolerance: f64) -> Answer {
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
