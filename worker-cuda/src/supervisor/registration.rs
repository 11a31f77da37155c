//! Makes one result of what each GPU says to a registration.

use std::time::Instant;

use clockwork_proto::Status;
use gpu_health::Test;
use worker_core::{Failure, ModelProfile};

use crate::messages::{ModelKey, Profile};

/// What the supervisor keeps of a model.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub key: ModelKey,
    pub test: Option<Test>,
}

/// All GPUs profile at once, as they will run, since cards may share a PCIe switch.
pub struct Registration {
    pub model: Model,
    pub began: Instant,
    /// Each GPU's, once it has come.
    pub answers: Vec<Option<Result<Profile, Failure>>>,
}

impl Registration {
    /// The protocol has one profile for a worker, so each time is the median of the GPUs'. A slow
    /// card then stands out against it.
    pub fn conclude(&self) -> Result<ModelProfile, Failure> {
        let answers = || self.answers.iter().flatten();
        let profiles: Vec<_> = answers().flatten().collect();
        let Some(first) = profiles.first() else {
            if self.model.test.is_some() {
                return Ok(Profile::of_test().into());
            }
            // A bad path says more than a lost card does.
            let failures = answers().filter_map(|answer| answer.as_ref().err());
            let failure = failures.min_by_key(|failure| failure.status == Status::RUNTIME_ERROR);
            return Err(failure.expect("there is a GPU, and it has answered").clone());
        };
        // The lower one of an even number: of two cards, the faster.
        let median = |time_ns: &dyn Fn(&Profile) -> u64| {
            let mut times_ns: Vec<_> = profiles.iter().map(|profile| time_ns(profile)).collect();
            *times_ns.select_nth_unstable((profiles.len() - 1) / 2).1
        };
        let sizes = first.exec_ns.iter().enumerate();
        Ok(ModelProfile {
            load_ns: median(&|profile| profile.load_ns),
            exec_ns: sizes
                .map(|(index, &(size, _))| (size, median(&|profile| profile.exec_ns[index].1)))
                .collect(),
            ..Profile::clone(first).into()
        })
    }
}

impl From<Profile> for ModelProfile {
    fn from(profile: Profile) -> Self {
        let Profile { input_bytes, output_bytes, weights_bytes, load_ns, exec_ns } = profile;
        Self { input_bytes, output_bytes, weights_bytes, load_ns, exec_ns }
    }
}
