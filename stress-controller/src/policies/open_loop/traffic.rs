//! When each request is due, and for which model.

use std::{collections::HashMap, fmt, str::FromStr, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::{Gamma, Zipf};

use super::Cx;
use crate::types::{ConfigError, Content, ModelId};

const RATES: std::ops::RangeInclusive<f64> = 1e-3..=1e7;
const VARIATIONS: std::ops::RangeInclusive<f64> = 0.01..=100.0;
const EXPONENTS: std::ops::RangeInclusive<f64> = 0.0..=100.0;

/// How requests are spaced. It parses from and prints as `poisson`, `constant` or `gamma:CV`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Arrivals {
    /// Independently of each other.
    #[default]
    Poisson,
    /// Evenly.
    Constant,
    /// By gamma-distributed gaps with this coefficient of variation, from 0.01 to 100. Poisson's
    /// is 1, and more is burstier.
    Gamma(f64),
}

/// How often each model copy is asked for. It parses from and prints as `uniform` or `zipf:S`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Popularity {
    /// All alike.
    #[default]
    Uniform,
    /// The copy of rank k in proportion to 1 / k to this power, from 0 to 100.
    Zipf(f64),
}

/// The number in `NAME:NUMBER`.
fn parameter(text: &str, name: &str) -> Option<f64> {
    text.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok()
}

impl FromStr for Arrivals {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "poisson" => Self::Poisson,
            "constant" => Self::Constant,
            text => Self::Gamma(parameter(text, "gamma").unwrap_or(f64::NAN)),
        }
        .checked()
    }
}

impl Arrivals {
    fn checked(self) -> Result<Self, ConfigError> {
        match self {
            Self::Gamma(variation) if !VARIATIONS.contains(&variation) => Err(ConfigError::new(
                "arrivals",
                "expected poisson, constant, or gamma:CV with CV from 0.01 to 100",
            )),
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Poisson => f.write_str("poisson"),
            Self::Constant => f.write_str("constant"),
            Self::Gamma(variation) => write!(f, "gamma:{variation}"),
        }
    }
}

impl FromStr for Popularity {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "uniform" => Self::Uniform,
            text => Self::Zipf(parameter(text, "zipf").unwrap_or(f64::NAN)),
        }
        .checked()
    }
}

impl Popularity {
    fn checked(self) -> Result<Self, ConfigError> {
        match self {
            Self::Zipf(exponent) if !EXPONENTS.contains(&exponent) => Err(ConfigError::new(
                "popularity",
                "expected uniform, or zipf:S with S from 0 to 100",
            )),
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Popularity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform => f.write_str("uniform"),
            Self::Zipf(exponent) => write!(f, "zipf:{exponent}"),
        }
    }
}

/// One request of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Arrival {
    offset: Duration,
    model: Option<u32>,
    content: Content,
}

impl Arrival {
    /// A request that is due this long after the schedule starts.
    pub fn after(offset: Duration) -> Self {
        Self { offset, model: None, content: Content::default() }
    }

    /// The trace's own number for its model. Numbers are dealt out over the model copies in turn.
    pub fn model(self, number: u32) -> Self {
        Self { model: Some(number), ..self }
    }

    /// About how long its prompt is, on an LLM server.
    pub fn prompt_tokens(mut self, count: u32) -> Self {
        self.content.lengths.prompt = Some(count);
        self
    }

    /// How long an answer it asks for, on an LLM server.
    pub fn output_tokens(mut self, count: u32) -> Self {
        self.content.lengths.output = Some(count);
        self
    }

    /// Which of the prompts that the servers' `trace_prompts` was given it has, from 0. Past the
    /// last they come round again, with new words in their blocks.
    pub fn prompt(mut self, number: u32) -> Self {
        self.content.prompt = Some(number);
        self
    }
}

pub(super) enum Source {
    Rate { per_second: f64, next_ns: f64 },
    Replay(Box<dyn Iterator<Item = Arrival> + Send>),
}

impl Source {
    pub fn rate(per_second: f64) -> Self {
        Self::Rate { per_second, next_ns: 0.0 }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate { per_second, .. } => write!(f, "{per_second} a second"),
            Self::Replay(_) => f.write_str("a trace"),
        }
    }
}

/// A request, and how long after the start of the schedule it is due.
pub(super) type Due = (Duration, ModelId, Content);

#[derive(Debug)]
pub(super) struct Traffic {
    source: Source,
    /// With a mean of 1; `None` for constant gaps.
    gaps: Option<Gamma<f64>>,
    popularity: Popularity,
    ranks: Option<Zipf<f64>>,
    names: Vec<String>,
    /// The model for each of `names`.
    named: Vec<ModelId>,
    models: Vec<ModelId>,
    /// Its own, so that the same seed gives the same traffic whatever the fleet does.
    random: Xoshiro256PlusPlus,
}

impl Traffic {
    pub fn new(
        source: Source,
        arrivals: Arrivals,
        popularity: Popularity,
        names: Vec<String>,
    ) -> Result<Self, ConfigError> {
        if let Source::Rate { per_second, .. } = source
            && !RATES.contains(&per_second)
        {
            let problem =
                format!("the rate must be from 0.001 to 10,000,000 a second, not {per_second}");
            return Err(ConfigError::new("rate", problem));
        }
        let variance = match arrivals.checked()? {
            Arrivals::Poisson => Some(1.0),
            Arrivals::Constant => None,
            Arrivals::Gamma(variation) => Some(variation * variation),
        };
        Ok(Self {
            source,
            gaps: variance.and_then(|variance| Gamma::new(1.0 / variance, variance).ok()),
            popularity: popularity.checked()?,
            ranks: None,
            names,
            named: Vec::new(),
            models: Vec::new(),
            random: Xoshiro256PlusPlus::seed_from_u64(0),
        })
    }

    /// Learns the run's seed and models, the first time.
    pub fn begin(&mut self, cx: Cx) {
        if !self.models.is_empty() {
            return;
        }
        self.random = Xoshiro256PlusPlus::seed_from_u64(cx.common_seed());
        self.models = cx.models().collect();
        if let Popularity::Zipf(exponent) = self.popularity {
            self.ranks = Zipf::new(self.models.len() as f64, exponent).ok();
        }
        self.name_models(cx);
    }

    /// Names that are no model's path share the copies that the others leave.
    fn name_models(&mut self, cx: Cx) {
        let first_copies: HashMap<_, _> =
            self.models.iter().rev().map(|&model| (cx.model_path(model), model)).collect();
        let known: Vec<_> =
            self.names.iter().map(|name| first_copies.get(name.as_str()).copied()).collect();
        let mut spare = vec![true; self.models.len()];
        known.iter().flatten().for_each(|model| spare[model.index()] = false);
        let has_spare = spare.contains(&true);
        let mut turns =
            self.models.iter().filter(|model| !has_spare || spare[model.index()]).cycle();
        self.named =
            known.iter().filter_map(|model| model.or_else(|| turns.next().copied())).collect();
        if self.names.len() > self.models.len() {
            cx.note(format!(
                "the trace has {} models, which share the {} copies",
                self.names.len(),
                self.models.len()
            ));
        }
    }

    #[inline]
    fn pick(&mut self, number: Option<u32>) -> ModelId {
        let count = self.models.len();
        let index = match (number, self.ranks) {
            (Some(number), _) => match self.named.get(number as usize) {
                Some(&model) => return model,
                None => number as usize % count,
            },
            (None, Some(ranks)) => (self.random.sample(ranks) as usize).clamp(1, count) - 1,
            (None, None) => self.random.random_range(0..count),
        };
        self.models[index]
    }
}

impl Iterator for Traffic {
    type Item = Due;

    fn next(&mut self) -> Option<Due> {
        let arrival = match &mut self.source {
            Source::Replay(arrivals) => arrivals.next()?,
            Source::Rate { per_second, next_ns } => {
                let offset = Duration::from_nanos(next_ns.round() as u64);
                *next_ns +=
                    self.gaps.map_or(1.0, |gaps| self.random.sample(gaps)) * 1e9 / *per_second;
                Arrival::after(offset)
            }
        };
        Some((arrival.offset, self.pick(arrival.model), arrival.content))
    }
}
