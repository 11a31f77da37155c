//! Each GPU's answers as a merge needs them, so that a majority is the whole fleet's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::{Answers, EMPTY, Fingerprint, GpuAnswers, Question, Verifier};

/// Over all references, which then take about 25 MB of text.
const MAX_FLOATS: usize = 1 << 21;
/// Far more than any run gives, and few enough to add up.
const MAX_COUNT: u64 = 1 << 40;
const FLAWS: [&str; 3] = ["all zeros", "NaN or infinite", EMPTY];

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::detectors) struct Votes {
    gpus: Vec<GpuVotes>,
    /// With a tolerance, a fingerprint means nothing outside its run without the output that it
    /// stands for. `None` if those are too large, or some vote has none.
    references: Option<Vec<Reference>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct GpuVotes {
    answers: Vec<Given>,
    /// By model and flaw.
    unsound: Vec<(u32, String, u64)>,
}

/// The question, each answer with its count, and the strays.
type Given = (Question, Vec<(Fingerprint, u64)>, u64);

#[derive(Clone, Serialize, Deserialize)]
struct Reference {
    question: Question,
    fingerprint: Fingerprint,
    /// The hash of what must match exactly.
    exact: u64,
    floats: Vec<f32>,
    matches: u64,
}

impl Votes {
    pub fn gpus(&self) -> usize {
        self.gpus.len()
    }

    /// `keeps` is asked of each GPU in turn.
    pub fn retain(&mut self, mut keeps: impl FnMut() -> bool) {
        self.gpus.retain(|_| keeps());
    }

    /// Those of GPUs that were asked nothing.
    pub fn none(gpus: usize) -> Self {
        Self {
            gpus: vec![GpuVotes { answers: Vec::new(), unsound: Vec::new() }; gpus],
            references: Some(Vec::new()),
        }
    }

    pub fn fits(&self, models: usize) -> bool {
        let is_sound = |entry: u32, count: u64| (entry as usize) < models && count <= MAX_COUNT;
        let has_sound_counts = |((entry, ..), counts, strays): &Given| {
            is_sound(*entry, *strays) && counts.iter().all(|&(_, count)| count <= MAX_COUNT)
        };
        self.gpus.iter().all(|own| {
            own.answers.iter().all(has_sound_counts)
                && own.unsound.iter().all(|&(entry, _, count)| is_sound(entry, count))
        })
    }
}

impl Verifier {
    /// `has_digests` is for inference servers.
    pub(in crate::detectors) fn save(&self, has_digests: bool) -> Votes {
        let own = |own: &GpuAnswers| {
            let answers = own.questions.iter().map(|(&to, it)| (to, it.counts.clone(), it.strays));
            let unsound = own.unsound.iter().map(|(&(of, flaw), &count)| (of, flaw.into(), count));
            GpuVotes { answers: answers.collect(), unsound: unsound.collect() }
        };
        Votes {
            gpus: self.gpus.iter().map(own).collect(),
            references: self.references(has_digests),
        }
    }

    fn references(&self, has_digests: bool) -> Option<Vec<Reference>> {
        let (mut all, mut room) = (Vec::new(), MAX_FLOATS);
        for (&question, seen) in &self.questions {
            if seen.references.iter().all(|(_, floats, _)| floats.is_empty()) {
                continue;
            }
            // A digest's fingerprint is its hash and its reference's number, and the first's is 0.
            let exact = if has_digests { seen.first } else { 0 };
            let from = all.len();
            for &(number, ref floats, matches) in &seen.references {
                room = room.checked_sub(floats.len())?;
                let (fingerprint, floats) = (exact ^ number, floats.clone());
                all.push(Reference { question, fingerprint, exact, floats, matches });
            }
            let mut votes = self.gpus.iter().filter_map(|gpu| gpu.questions.get(&question)?.vote());
            if !votes.all(|vote| all[from..].iter().any(|known| known.fingerprint == vote)) {
                return None;
            }
        }
        Some(all)
    }

    /// Takes in the runs whose GPUs are this one's, in order. Returns whether their answers can be
    /// compared. If not, each run keeps its own majorities.
    pub(in crate::detectors) fn restore(&mut self, runs: Vec<Votes>) -> bool {
        let are_comparable = runs.iter().all(|votes| votes.references.is_some());
        let (mut first_gpu, mut own_batches) = (0, BTreeMap::new());
        for (run, Votes { gpus: all, references }) in runs.into_iter().enumerate() {
            let references = references.filter(|_| are_comparable).unwrap_or_default();
            let renamed = self.adopt(run, references);
            for (gpu, own) in self.gpus[first_gpu..].iter_mut().zip(&all) {
                for &(mut question, ref counts, strays) in &own.answers {
                    let mut merged = BTreeMap::<_, u64>::new();
                    for &(answer, count) in counts {
                        let answer = *renamed.get(&(question, answer)).unwrap_or(&answer);
                        *merged.entry(answer).or_default() += count;
                    }
                    if !are_comparable {
                        // As if each run had asked with batch sizes of its own.
                        let next = own_batches.len() as u32;
                        question.1 = *own_batches.entry((run, question.1)).or_insert(next);
                    }
                    let answers = Answers { counts: merged.into_iter().collect(), strays };
                    self.questions.entry(question).or_default().total += answers.total();
                    gpu.questions.insert(question, answers);
                }
                for (entry, flaw, count) in &own.unsound {
                    let flaw = FLAWS.into_iter().find(|known| known == flaw).unwrap_or("unsound");
                    *gpu.unsound.entry((*entry, flaw)).or_default() += count;
                }
            }
            first_gpu += all.len();
        }
        are_comparable
    }

    /// What each of one run's fingerprints is called among all the runs.
    fn adopt(
        &mut self,
        run: usize,
        references: Vec<Reference>,
    ) -> BTreeMap<(Question, Fingerprint), Fingerprint> {
        let tolerance = self.tolerance.unwrap_or(0.0);
        let adopt = |Reference { question, fingerprint, exact, floats, matches }| {
            let seen = self.questions.entry(question).or_default();
            let unused = XxHash3_64::oneshot_with_seed(run as u64, &fingerprint.to_le_bytes());
            let name = seen.classify(floats, unused, tolerance);
            // So that a sick GPU's many outputs do not push out the common one.
            for (.., all) in seen.references.iter_mut().filter(|known| known.0 == name) {
                *all = all.saturating_add(matches);
            }
            ((question, fingerprint), exact ^ name)
        };
        references.into_iter().map(adopt).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Digest, GpuId};

    fn verifier(gpus: usize, tolerance: Option<f64>) -> Verifier {
        let mut verifier = Verifier::new(tolerance);
        (0..gpus).for_each(|_| verifier.add_gpu());
        verifier
    }

    /// In each run, each GPU gives its one value `length` times over. Returns who was wrong.
    fn blamed(
        runs: &[&[f32]],
        tolerance: Option<f64>,
        has_digests: bool,
        length: usize,
    ) -> (Vec<usize>, bool) {
        let save = |values: &&[f32]| {
            let mut run = verifier(values.len(), tolerance);
            let gpus = Vec::from_iter((0..values.len() as u32).map(GpuId));
            for (&gpu, &value) in gpus.iter().zip(*values) {
                if has_digests {
                    let digest =
                        Digest { input: 0, hash: 0xabcd << 32, floats: vec![value], flaw: None };
                    run.observe_digest(gpu, 0, 1, digest);
                } else {
                    run.observe(gpu, (0, 1, 0), &value.to_le_bytes().repeat(length));
                }
            }
            let json = serde_json::to_string(&run.save(has_digests)).unwrap();
            serde_json::from_str(&json).unwrap()
        };
        let mut fleet = verifier(runs.concat().len(), tolerance);
        let are_comparable = fleet.restore(runs.iter().map(save).collect());
        let wrong = fleet.wrong_outputs(false).into_iter().enumerate();
        (wrong.filter(|(_, by)| !by.is_empty()).map(|(gpu, _)| gpu).collect(), are_comparable)
    }

    #[test]
    fn a_run_whose_gpus_agree_on_a_wrong_answer_is_outvoted() {
        let exact: [&[f32]; 3] = [&[2.0, 2.0], &[1.0, 1.0], &[1.0]];
        assert_eq!(blamed(&exact, None, false, 4), (vec![0, 1], true));
        let close: [&[f32]; 3] = [&[2.0, 2.0], &[3.0, 1.0, 1.001, 1.0], &[0.999, 1.002]];
        for has_digests in [false, true] {
            assert_eq!(blamed(&close, Some(0.01), has_digests, 4), (vec![0, 1, 2], true));
        }
    }

    #[test]
    fn outputs_too_large_to_keep_are_compared_within_each_run() {
        let runs: [&[f32]; 2] = [&[1.001], &[1.0, 1.0, 3.0]];
        assert_eq!(blamed(&runs, Some(0.01), false, MAX_FLOATS / 2 + 1), (vec![3], false));
    }
}
