use std::time::Duration;

use super::{
    OpenLoop,
    shared::SharedSchedule,
    traffic::{Arrivals, Popularity, Source, Traffic},
};
use crate::{policies::slos::Slos, types::ConfigError};

const MAX_WINDOW: u32 = 1 << 16;
const MAX_BACKLOG: u32 = 10_000_000;

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub slos: Slos,
    pub max_resident: u32,
    pub max_loads: u32,
    pub max_infers: u32,
    pub is_max_infers_given: bool,
    pub max_backlog: u32,
    pub batch: u32,
    pub preloads: bool,
    pub evicts: bool,
}

/// Builds an [`OpenLoop`], from [`OpenLoop::at_rate`] or [`OpenLoop::replaying`].
#[derive(Debug)]
#[must_use]
pub struct OpenLoopBuilder {
    source: Source,
    arrivals: Arrivals,
    popularity: Popularity,
    model_names: Vec<String>,
    options: Options,
}

impl OpenLoopBuilder {
    pub(super) fn new(source: Source) -> Self {
        Self {
            source,
            arrivals: Arrivals::default(),
            popularity: Popularity::default(),
            model_names: Vec::new(),
            options: Options {
                slos: Slos::default(),
                max_resident: u32::MAX,
                max_loads: 2,
                max_infers: 2,
                is_max_infers_given: false,
                max_backlog: 100_000,
                batch: 1,
                preloads: false,
                evicts: true,
            },
        }
    }

    /// How requests at a rate are spaced.
    pub fn arrivals(mut self, arrivals: Arrivals) -> Self {
        self.arrivals = arrivals;
        self
    }

    /// How a request that names no model picks one.
    pub fn popularity(mut self, popularity: Popularity) -> Self {
        self.popularity = popularity;
        self
    }

    /// Names the numbers that [`Arrival::model`](super::Arrival::model) is given. One that is a
    /// model's path stands for that model's first copy.
    pub fn model_names(mut self, names: Vec<String>) -> Self {
        self.model_names = names;
        self
    }

    /// A request is met if it is served this soon after it was due, and shed once it cannot be.
    /// With or without it, one that has waited for the controller's timeout is shed.
    pub fn slo(mut self, latency: Duration) -> Self {
        self.options.slos.whole = Some(latency);
        self
    }

    /// A request is met only if its first token comes this soon after it was due. An answer that is
    /// not streamed counts as its own first token.
    pub fn slo_ttft(mut self, time: Duration) -> Self {
        self.options.slos.ttft = Some(time);
        self
    }

    /// A request is met only if its later tokens take at most this long each, on average. One whose
    /// tokens the server does not count, or that come all together, is missed.
    pub fn slo_tpot(mut self, time: Duration) -> Self {
        self.options.slos.tpot = Some(time);
        self
    }

    /// The most models that a GPU holds, those it is loading included. By default, all that fit.
    pub fn max_resident(mut self, count: u32) -> Self {
        self.options.max_resident = count;
        self
    }

    /// Outstanding loads on each GPU, from 1 to 65,536; 2 by default.
    pub fn max_loads(mut self, count: u32) -> Self {
        self.options.max_loads = count;
        self
    }

    /// Outstanding Infers on each GPU, from 1 to 65,536. By default 2, and 16,384 on LLM servers.
    pub fn max_infers(mut self, count: u32) -> Self {
        (self.options.max_infers, self.options.is_max_infers_given) = (count, true);
        self
    }

    /// How many requests may wait for a GPU before more are dropped: 100,000 by default, and 10
    /// million at most.
    pub fn max_backlog(mut self, count: u32) -> Self {
        self.options.max_backlog = count;
        self
    }

    /// The most requests in one Infer. Give it to
    /// [`Builder::largest_batch`](crate::Builder::largest_batch) too.
    pub fn batch(mut self, size: u32) -> Self {
        self.options.batch = size;
        self
    }

    /// With `true`, every GPU loads what fits before the warm-up and the schedule begin.
    pub fn preload(mut self, preloads: bool) -> Self {
        self.options.preloads = preloads;
        self
    }

    /// With `false`, nothing is evicted, so requests for a model that finds no room are missed.
    pub fn churn(mut self, churns: bool) -> Self {
        self.options.evicts = churns;
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<OpenLoop, ConfigError> {
        let options = self.options;
        for (setting, count, most) in [
            ("max-loads", options.max_loads, MAX_WINDOW),
            ("max-infers", options.max_infers, MAX_WINDOW),
            ("batch", options.batch, MAX_WINDOW),
            ("max-backlog", options.max_backlog, MAX_BACKLOG),
        ] {
            if !(1..=most).contains(&count) {
                let problem = format!("{setting} must be from 1 to {most}, not {count}");
                return Err(ConfigError::new(setting, problem));
            }
        }
        if options.max_resident == 0 {
            let problem = "a GPU must hold at least one model to serve requests";
            return Err(ConfigError::new("max-resident", problem));
        }
        options.slos.check()?;
        let traffic = Traffic::new(self.source, self.arrivals, self.popularity, self.model_names)?;
        Ok(OpenLoop::new(SharedSchedule::new(traffic), options))
    }
}
