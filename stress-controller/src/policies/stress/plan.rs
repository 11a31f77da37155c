//! Fits the settings to one GPU's cache and profiles, and says where they cannot hold.

use std::time::Duration;

use super::{Options, Stress};
use crate::{engine::Context, types::GpuId};

pub(super) const USUAL_MAX_RESIDENT: u32 = 20;

#[derive(Debug)]
pub(super) struct Plan {
    /// The cache size for which this was worked out.
    pub cache_pages: Option<u32>,
    pub max_resident: usize,
    pub max_loads: u32,
    pub max_infers: u32,
    pub spread: Spread,
}

/// How to share Infers among the resident models, given that a model with one cannot be evicted.
#[derive(Clone, Copy, Debug)]
pub(super) enum Spread {
    /// Each in turn, but for this many of the oldest, which would be due to go before it has ended.
    InTurn { leaving: usize },
    /// Infers wait so long that every model would be held up, so each gets this many in a row.
    InRuns { length: u32 },
}

impl Plan {
    /// Also gives what the user should be told.
    pub fn new(cx: &Context<'_, Stress>, gpu: GpuId, options: &Options) -> (Self, Vec<String>) {
        let (gpu, models, mut notes) = (cx.gpu(gpu), cx.models().len() as u32, Vec::new());
        let profiles = || cx.models().map(|model| gpu.profile(model));
        let pages = || profiles().filter_map(|profile| profile.pages());
        let load_times = || profiles().filter_map(|profile| profile.load_time());
        let slowest_infer = profiles().filter_map(|profile| profile.exec_time(options.batch)).max();

        // A healthy GPU must not be blamed for a queue that cannot drain in time.
        let mut window = |setting, wanted: u32, each: Option<Duration>| {
            let most = each
                .map_or(wanted, |each| (cx.timeout().div_duration_f64(each) / 2.0) as u32)
                .max(1);
            if most < wanted {
                notes.push(format!("{setting} is lowered from {wanted} to {most}, since more would take over half the timeout"));
            }
            most.min(wanted)
        };
        let max_loads = window("max-loads", options.max_loads.min(models), load_times().max());
        let max_infers =
            window("max-infers", options.max_infers, slowest_infer.filter(|_| options.infers));

        let is_small = |&cache: &u32| u64::from(cache) < pages().map(u64::from).sum();
        let fit =
            gpu.cache_pages().filter(is_small).map(|cache| cache / pages().max().unwrap_or(1));
        let max_resident = if options.churns {
            churning_limit(options, models, fit, &mut notes)
        } else {
            let wanted = options.max_resident.unwrap_or(models);
            notes.extend(fit.filter(|&fit| fit < wanted).map(|fit| {
                format!(
                    "the cache fits about {fit} of the {models} models, and the others are not used"
                )
            }));
            wanted
        };

        let loads_per_infer = slowest_infer
            .zip(load_times().min())
            .map_or(0.0, |(infer, load)| infer.div_duration_f64(load));
        let leaving = ((loads_per_infer * f64::from(max_infers)).ceil() as u32).max(1);
        let spread = if leaving <= max_resident / 2 {
            Spread::InTurn { leaving: leaving as usize }
        } else {
            Spread::InRuns { length: max_infers.div_ceil((max_resident / 2).max(1)) }
        };
        (
            Self {
                cache_pages: gpu.cache_pages(),
                max_resident: max_resident as usize,
                max_loads,
                max_infers,
                spread,
            },
            notes,
        )
    }
}

/// `fit` is how many of the models the cache holds, if not all.
fn churning_limit(
    options: &Options,
    models: u32,
    fit: Option<u32>,
    notes: &mut Vec<String>,
) -> u32 {
    let (wanted, loads) = (options.max_resident.unwrap_or(USUAL_MAX_RESIDENT), options.max_loads);
    let mut limit = wanted.min(models - 1);
    if options.max_resident > Some(limit) {
        notes.push(format!("max-resident is lowered from {wanted} to {limit}, one fewer than the models, so that one is left to load"));
    }
    if let Some(fit) = fit {
        // Room for the loads comes first, but not at the price of having nothing to run.
        let room = fit.saturating_sub(loads).max(u32::from(fit > 1));
        if room < limit {
            notes.push(format!("max-resident is lowered from {limit} to {room}: the cache fits {fit} of the models, loads included"));
            limit = room;
        }
    }
    let most_loads = (fit.unwrap_or(models) - limit).max(1);
    if most_loads < loads {
        notes.push(format!("max-loads is {loads}, but beside {limit} resident models only {most_loads} can be loading at a time"));
    }
    limit
}
