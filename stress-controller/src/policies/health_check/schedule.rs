//! What a health check does when.

use std::time::Duration;

use crate::{
    report,
    settings::{Level, Test},
    types::nanos,
};

/// Each step gets this much, or its share of half the run, before the rest goes by weight.
const LEAST_STEP: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Facts,
    Alone(Test),
    AllTests,
    PowerSteps,
    Churn,
}

impl Step {
    pub fn name(self) -> &'static str {
        match self {
            Self::Facts => "reading the facts",
            Self::Alone(test) => test.model(),
            Self::AllTests => "all tests at once",
            Self::PowerSteps => "steps in power",
            Self::Churn => "model churn",
        }
    }

    /// Its share of the time that is left over. `bf16` draws the most power, and so does the heating.
    fn weight(self, level: Level) -> u32 {
        let [quick, standard, long] = match self {
            Self::Facts => [1, 1, 1],
            Self::Alone(Test::Bf16) => [7, 240, 900],
            Self::Alone(Test::Memory) => [6, 120, 600],
            Self::Alone(Test::Pcie | Test::Nvlink) => [7, 25, 120],
            Self::Alone(_) => [0, 20, 120],
            Self::AllTests => [0, 0, 600],
            Self::PowerSteps => [0, 0, 360],
            Self::Churn => [17, 60, 300],
        };
        match level {
            Level::Passive | Level::Quick => quick,
            Level::Standard => standard,
            Level::Long => long,
        }
    }
}

/// Each step with the time at which it ends.
#[derive(Clone, Debug)]
pub(super) struct Schedule(Vec<(Step, Duration)>);

impl Schedule {
    pub fn new(level: Level, length: Duration) -> Self {
        let tests = Test::ALL.iter().copied().filter(|test| !test.is_collective()).map(Step::Alone);
        let steps: Vec<_> = match level {
            Level::Passive => vec![Step::Facts],
            Level::Quick | Level::Standard => tests.chain([Step::Churn]).collect(),
            Level::Long => tests.chain([Step::AllTests, Step::PowerSteps, Step::Churn]).collect(),
        };
        let least = LEAST_STEP.min(length / (2 * steps.len() as u32));
        let weights: u32 = steps.iter().map(|step| step.weight(level)).sum();
        let (rest, mut end) = (length - least * steps.len() as u32, Duration::ZERO);
        let ends = steps.into_iter().map(|step| {
            end += least + rest / weights * step.weight(level);
            (step, end)
        });
        Self(ends.collect())
    }

    /// Only these tests, each for as long as it has here, or all together for `length`.
    pub fn only(&self, tests: &[Test], length: Option<Duration>) -> Self {
        let kept = Vec::from_iter(self.tests().filter(|(test, _)| tests.contains(test)));
        let usual: Duration = kept.iter().map(|&(_, time)| time).sum();
        let (scale, mut end) =
            (length.map_or(1.0, |it| it.div_duration_f64(usual)), Duration::ZERO);
        let ends = kept.into_iter().map(|(test, time)| {
            end += time.mul_f64(scale);
            (Step::Alone(test), end)
        });
        Self(ends.collect())
    }

    pub fn steps(&self) -> Vec<report::Step> {
        let begins = [Duration::ZERO].into_iter().chain(self.0.iter().map(|&(_, end)| end));
        let step = |(&(step, _), begin): (&(Step, _), _)| report::Step {
            name: step.name().trim_start_matches("burn/").into(),
            from_ns: nanos(begin),
        };
        self.0.iter().zip(begins).filter(|((step, _), _)| *step != Step::Facts).map(step).collect()
    }

    /// How long each test runs on its own.
    pub fn tests(&self) -> impl Iterator<Item = (Test, Duration)> {
        let begins = [Duration::ZERO].into_iter().chain(self.0.iter().map(|&(_, end)| end));
        self.0.iter().zip(begins).filter_map(|(&(step, end), begin)| match step {
            Step::Alone(test) => Some((test, end - begin)),
            _ => None,
        })
    }

    /// The step at that time, how far it has come, and its length. The last goes on for ever.
    pub fn at(&self, elapsed: Duration) -> (Step, Duration, Duration) {
        let index = self.0.partition_point(|&(_, end)| end <= elapsed).min(self.0.len() - 1);
        let begin = index.checked_sub(1).map_or(Duration::ZERO, |before| self.0[before].1);
        let (step, end) = self.0[index];
        (step, elapsed - begin, end - begin)
    }
}
