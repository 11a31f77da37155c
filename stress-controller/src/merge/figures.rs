//! Adds up the figures of runs that stood side by side.

use std::collections::BTreeMap;

use super::EndedRun;
use crate::report::{
    ActionCounts, Breakdown, Breakdowns, Distribution, Interval, ModelSummary, Pressure, Requests,
    Stats, Summary, Tokens, Turn, Usage, Verdict,
    for_merge::{ActionTimes, Times, TokenTimes},
};

pub(super) struct Sums {
    /// How many each run had.
    pub gpus: Vec<u64>,
    /// Only runs that were under way together have a rate together.
    pub adds_rates: bool,
}

/// One run's figures, with their histograms unless they are an interval's.
type Backed<'a, F, H> = (&'a F, Option<&'a H>);

fn total<T>(parts: &[T], count: impl Fn(&T) -> u64) -> u64 {
    parts.iter().map(count).fold(0, u64::saturating_add)
}

/// Of means, each with the number of its samples.
fn mean(means: impl Iterator<Item = (Option<f64>, u64)>) -> Option<f64> {
    let known = means.filter_map(|(mean, count)| Some((mean? * count as f64, count as f64)));
    let (sum, count) = known.fold((0.0, 0.0), |all, one| (all.0 + one.0, all.1 + one.1));
    (count > 0.0).then(|| sum / count)
}

/// `count` stands in for the number of samples where there is no histogram.
fn distribution<'a>(
    parts: impl Iterator<Item = (&'a Option<Distribution>, Option<&'a Times>, u64)>,
) -> Option<Distribution> {
    let parts = parts.filter_map(|(own, times, count)| Some((own.as_ref()?, times, count)));
    let parts = Vec::from_iter(parts);
    let min = parts.iter().map(|(own, ..)| own.min).min()?;
    let max = parts.iter().map(|(own, ..)| own.max).max()?;
    let (mut histogram, mut is_whole) = (BTreeMap::<u64, u128>::new(), true);
    for (own, times, _) in &parts {
        let buckets = times.map_or(&[][..], |times| &times.histogram);
        is_whole &= own.p50.is_some() && !buckets.is_empty();
        for &(value, count) in buckets {
            *histogram.entry(value).or_default() += u128::from(count);
        }
    }
    let samples = histogram.values().sum::<u128>() as f64;
    let [p50, p90, p95, p99, p999] = [0.5, 0.9, 0.95, 0.99, 0.999].map(|share: f64| {
        let mut left = (share * samples).ceil() as u128;
        let (&value, _) = histogram.iter().filter(|_| is_whole).find(|&(_, &count)| {
            left = left.saturating_sub(count);
            left == 0
        })?;
        Some(value.max(min).min(max))
    });
    let weighted = parts.iter().map(|&(own, times, count)| {
        // An answer can have gaps and yet end in another interval.
        (Some(own.mean), times.map_or(count, |times| times.count).max(1))
    });
    Some(Distribution { min, mean: mean(weighted)?, p50, p90, p95, p99, p999, max })
}

/// They keep no histograms, so they have no percentiles.
fn turns<'a>(all: impl Iterator<Item = &'a Turn>) -> Vec<Turn> {
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|it| it.turn);
    let join = |parts: &[&Turn]| {
        let counted = |count: fn(&Turn) -> Option<u64>| {
            parts.iter().try_fold(0, |all: u64, own| Some(all.saturating_add(count(own)?)))
        };
        Turn {
            turn: parts[0].turn,
            answers: total(parts, |own| own.answers),
            input: counted(|own| own.input),
            cached: counted(|own| own.cached),
            ttft_ns: distribution(parts.iter().map(|own| (&own.ttft_ns, None, own.answers))),
        }
    };
    all.chunk_by(|a, b| a.turn == b.turn).map(join).collect()
}

impl Sums {
    fn rate<T>(&self, parts: &[T], rate: impl Fn(&T) -> Option<f64>) -> Option<f64> {
        parts.iter().filter_map(rate).reduce(|all, one| all + one).filter(|_| self.adds_rates)
    }

    /// Each part comes with its run's place.
    fn stats<'a>(
        &self,
        parts: impl Iterator<Item = (usize, Backed<'a, Stats, ActionTimes>)>,
    ) -> Stats {
        let (places, parts): (Vec<_>, Vec<_>) = parts.unzip();
        let weighted = |figure: fn(&Stats) -> Option<f64>, count: fn(&ActionTimes) -> u64| {
            mean(parts.iter().map(|&(own, times)| (figure(own), times.map_or(own.count, count))))
        };
        let is_known =
            |figure: fn(&Stats) -> Option<f64>| parts.iter().any(|(own, _)| figure(own).is_some());
        let busy = parts.iter().zip(places);
        let busy = busy.map(|((own, _), place)| (own.efficiency.or(Some(0.0)), self.gpus[place]));
        Stats {
            count: total(&parts, |(own, _)| own.count),
            errors: total(&parts, |(own, _)| own.errors),
            per_second: self.rate(&parts, |(own, _)| own.per_second),
            efficiency: mean(busy).filter(|_| is_known(|own| own.efficiency)),
            profiled_ns: weighted(|own| own.profiled_ns, |times| times.profiled),
            exec_ns: distribution(
                parts.iter().map(|(own, all)| (&own.exec_ns, all.map(|it| &it.exec), own.count)),
            ),
            e2e_ns: distribution(
                parts.iter().map(|(own, all)| (&own.e2e_ns, all.map(|it| &it.e2e), own.count)),
            ),
            cache_hit_rate: weighted(
                |own| own.cache_hit_rate.or(Some(0.0)),
                |times| times.exec.count.saturating_add(times.cache_hits),
            )
            .filter(|_| is_known(|own| own.cache_hit_rate)),
        }
    }

    fn requests<'a>(
        &self,
        parts: impl Iterator<Item = (&'a Option<Requests>, Option<&'a [Times; 2]>)>,
    ) -> Option<Requests> {
        let parts = Vec::from_iter(parts.filter_map(|(own, times)| Some((own.as_ref()?, times))));
        let backlogs = parts.iter().filter_map(|(own, _)| own.backlog);
        (!parts.is_empty()).then(|| Requests {
            offered: total(&parts, |(own, _)| own.offered),
            met: total(&parts, |(own, _)| own.met),
            missed: total(&parts, |(own, _)| own.missed),
            dropped: total(&parts, |(own, _)| own.dropped),
            served: total(&parts, |(own, _)| own.served),
            cold_starts: total(&parts, |(own, _)| own.cold_starts),
            offered_per_second: self.rate(&parts, |(own, _)| own.offered_per_second),
            achieved_per_second: self.rate(&parts, |(own, _)| own.achieved_per_second),
            goodput_per_second: self.rate(&parts, |(own, _)| own.goodput_per_second),
            backlog: backlogs.reduce(u64::saturating_add),
            latency_ns: distribution(
                parts.iter().map(|(own, all)| (&own.latency_ns, all.map(|it| &it[0]), own.served)),
            ),
            lag_ns: distribution(
                parts.iter().map(|(own, all)| (&own.lag_ns, all.map(|it| &it[1]), own.offered)),
            ),
        })
    }

    fn tokens<'a>(
        &self,
        parts: impl Iterator<Item = (&'a Option<Tokens>, Option<&'a TokenTimes>)>,
    ) -> Option<Tokens> {
        let parts = Vec::from_iter(parts.filter_map(|(own, times)| Some((own.as_ref()?, times))));
        let counted = |count: fn(&Tokens) -> Option<u64>| {
            parts.iter().try_fold(0, |all: u64, (own, _)| Some(all.saturating_add(count(own)?)))
        };
        let times =
            |index: usize, of: fn(&Tokens) -> &Option<Distribution>, count: fn(&Tokens) -> u64| {
                distribution(
                    parts.iter().map(|&(own, all)| (of(own), all.map(|it| &it[index]), count(own))),
                )
            };
        let rate = |of: fn(&Tokens) -> Option<f64>| {
            let is_known = parts.iter().all(|(own, _)| of(own).is_some());
            self.rate(&parts, |(own, _)| of(own)).filter(|_| is_known)
        };
        (!parts.is_empty()).then(|| Tokens {
            answers: total(&parts, |(own, _)| own.answers),
            abandoned: total(&parts, |(own, _)| own.abandoned),
            input: counted(|own| own.input),
            output: counted(|own| own.output),
            short: counted(|own| own.short),
            unmeasured: counted(|own| own.unmeasured),
            input_per_second: rate(|own| own.input_per_second),
            output_per_second: rate(|own| own.output_per_second),
            ttft_ns: times(0, |own| &own.ttft_ns, |own| own.answers),
            itl_ns: times(1, |own| &own.itl_ns, |own| own.output.unwrap_or(own.answers)),
            tpot_ns: times(2, |own| &own.tpot_ns, |own| own.answers),
            turns: turns(parts.iter().flat_map(|(own, _)| &own.turns)),
        })
    }

    /// With no GPUs and no judgement. There is at least one part, and all have the same models.
    pub fn summary(&self, parts: &[EndedRun]) -> Summary {
        let runs = || parts.iter().map(|part| (&part.summary, &part.evidence.histograms));
        let fleet = |kind: usize, of: fn(&Summary) -> &Stats| {
            self.stats(runs().map(|(own, all)| (of(own), Some(&all.fleet[kind]))).enumerate())
        };
        let model = |(entry, first): (usize, &ModelSummary)| {
            let stats = |kind: usize, of: fn(&ModelSummary) -> &Stats| {
                let parts = runs().map(|(own, all)| (&own.models[entry], &all.models[entry]));
                self.stats(parts.map(|(own, all)| (of(own), Some(&all[kind]))).enumerate())
            };
            ModelSummary {
                name: first.name.clone(),
                load: stats(0, |own| &own.load),
                infer: stats(1, |own| &own.infer),
                tokens: self
                    .tokens(runs().map(|(own, all)| {
                        (&own.models[entry].tokens, all.model_tokens.get(entry))
                    })),
            }
        };
        let parts_of = |kind: usize, of: fn(&Breakdowns) -> &Option<Breakdown>| {
            breakdown(runs().map(|(own, all)| (of(&own.breakdown), all.breakdown[kind])).collect())
        };
        Summary {
            verdict: Verdict::Incomplete,
            started_at: runs().filter_map(|(own, _)| own.started_at.clone()).min(),
            version: parts[0].summary.version.clone(),
            measured_ns: runs().map(|(own, _)| own.measured_ns).max().unwrap_or(0),
            steps: parts[0].summary.steps.clone(),
            actions: actions(parts),
            load: fleet(0, |own| &own.load),
            infer: fleet(1, |own| &own.infer),
            evict: fleet(2, |own| &own.evict),
            breakdown: Breakdowns {
                load: parts_of(0, |own| &own.load),
                infer: parts_of(1, |own| &own.infer),
            },
            requests: self
                .requests(runs().map(|(own, all)| (&own.requests, all.requests.as_ref()))),
            tokens: self.tokens(runs().map(|(own, all)| (&own.tokens, all.tokens.as_ref()))),
            memory: Vec::new(),
            findings: Vec::new(),
            checks: BTreeMap::new(),
            coverage: BTreeMap::new(),
            figures: BTreeMap::new(),
            notes: Vec::new(),
            controller: runs().filter_map(|(own, _)| own.controller.clone()).reduce(usage),
            models: parts[0].summary.models.iter().enumerate().map(model).collect(),
            gpus: Vec::new(),
            for_merge: Default::default(),
        }
    }

    pub fn interval(&self, mut parts: Vec<(usize, Interval)>) -> Interval {
        let stats = |of: fn(&Interval) -> &Stats| {
            self.stats(parts.iter().map(|(place, own)| (*place, (of(own), None))))
        };
        let mut merged = Interval {
            end_ns: parts.iter().map(|(_, own)| own.end_ns).max().unwrap_or(0),
            length_ns: parts.iter().map(|(_, own)| own.length_ns).max().unwrap_or(0),
            load: stats(|own| &own.load),
            infer: stats(|own| &own.infer),
            evict: stats(|own| &own.evict),
            requests: self.requests(parts.iter().map(|(_, own)| (&own.requests, None))),
            tokens: self.tokens(parts.iter().map(|(_, own)| (&own.tokens, None))),
            pressure: parts
                .iter()
                .filter_map(|(_, own)| own.pressure.clone())
                .reduce(Pressure::join),
            ..Default::default()
        };
        for (_, own) in &mut parts {
            merged.findings.append(&mut own.findings);
            merged.gpus.append(&mut own.gpus);
        }
        merged
    }
}

fn breakdown(parts: Vec<(&Option<Breakdown>, [u64; 5])>) -> Option<Breakdown> {
    let part = |index: usize, of: fn(&Breakdown) -> Option<f64>| {
        mean(parts.iter().map(|(own, counts)| (own.as_ref().and_then(of), counts[index])))
    };
    Some(Breakdown {
        network_ns: part(0, |own| own.network_ns),
        queue_ns: part(1, |own| own.queue_ns),
        input_copy_ns: part(2, |own| own.input_copy_ns),
        exec_ns: part(3, |own| Some(own.exec_ns))?,
        output_copy_ns: part(4, |own| own.output_copy_ns),
    })
}

fn actions(parts: &[EndedRun]) -> ActionCounts {
    let all = |count: fn(&ActionCounts) -> u64| total(parts, |part| count(&part.summary.actions));
    ActionCounts {
        sent: all(|own| own.sent),
        succeeded: all(|own| own.succeeded),
        failed: all(|own| own.failed),
        timed_out: all(|own| own.timed_out),
        lost: all(|own| own.lost),
        late: all(|own| own.late),
        shed: all(|own| own.shed),
    }
}

/// The CPU of both, and the memory of the larger.
fn usage(first: Usage, second: Usage) -> Usage {
    Usage {
        cpu_user_ns: first.cpu_user_ns.saturating_add(second.cpu_user_ns),
        cpu_system_ns: first.cpu_system_ns.saturating_add(second.cpu_system_ns),
        max_rss_bytes: first.max_rss_bytes.max(second.max_rss_bytes),
    }
}
