//! The run's statistics as a merge needs them.

use super::{EVICT, INFER, Recorder};
use crate::{
    report::for_merge::Histograms,
    stats::{TokenRecorder, requests::RequestCounter, tally::FullTally},
};

impl Recorder {
    pub fn export(&self, tokens: Option<&TokenRecorder>) -> Histograms {
        let fleet = |kind: usize| {
            let models = self.models.iter();
            models.fold(FullTally::default(), |total, model| total.merged(&model[kind])).export()
        };
        let model = |kinds: &[FullTally; 3]| [0, INFER].map(|kind| kinds[kind].export());
        let (tokens, model_tokens) = tokens.map(TokenRecorder::export).unzip();
        Histograms {
            fleet: [0, INFER, EVICT].map(fleet),
            models: self.models.iter().map(model).collect(),
            breakdown: self.parts.map(|parts| parts.map(|part| part.count)),
            requests: self.requests.as_ref().map(RequestCounter::export),
            tokens,
            model_tokens: model_tokens.unwrap_or_default(),
        }
    }
}
