//! `sweep cpu`: what the controller itself costs.

use std::{collections::BTreeSet, time::Duration};

use clap::Args;
use stress_launch::Failure;
use stress_report::chart::{Axis, Series, line_chart};

use super::{
    CommonFlags,
    cpu_point::{self, Cost},
    output::{Output, decimals},
    steps::Steps,
    workers::Pool,
};
use crate::{flags::values::Span, interrupt, terminal::say};

const USUAL_COUNTS: [u32; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
const SIMULATED_GPUS: u32 = 128;
const MAX_ACTIONS: i64 = 100_000_000;
const LONGEST_SPAN: Duration = Duration::from_secs(86_400);
const FILES: [&str; 3] = ["cpu.csv", "cpu-actions.svg", "cpu-workers.svg"];

#[derive(Args, Clone, Debug)]
pub struct Flags {
    /// The numbers of Infers to queue at --fixed-workers
    #[arg(
        long,
        value_name = "N,N,...",
        value_delimiter = ',',
        default_value = "10000,50000,100000,150000,200000",
        value_parser = clap::value_parser!(u32).range(1..=MAX_ACTIONS)
    )]
    actions: Vec<u32>,
    /// The workers while the number of Infers varies
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..=2000))]
    fixed_workers: u32,
    /// The Infers while the number of workers varies
    #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(1..=MAX_ACTIONS))]
    fixed_actions: u32,
    /// How long each repeat should take
    #[arg(long, value_name = "T", default_value = "60s")]
    span: Span,
    /// Repeats of each point
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeat: u32,
    #[command(flatten)]
    pub(super) common: CommonFlags,
}

struct Point {
    actions: u32,
    workers: u32,
    repeat: u32,
    cost: Cost,
}

impl Flags {
    pub fn check_span(&self) -> Result<(), Failure> {
        if self.span.0.is_zero() || self.span.0 > LONGEST_SPAN {
            return Err(Failure::bad_input("--span must be over 0 and at most a day"));
        }
        Ok(())
    }
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    flags.check_span()?;
    let (pool, counts) = Pool::new(&mut flags.common, &USUAL_COUNTS)?;
    flags.fixed_workers = pool.at_most(flags.fixed_workers);
    let by_actions = flags.actions.iter().map(|&actions| (actions, flags.fixed_workers));
    let by_workers = counts.iter().map(|&count| (flags.fixed_actions, count));
    let mut seen = BTreeSet::new();
    let plan: Vec<_> = by_actions.chain(by_workers).filter(|&point| seen.insert(point)).collect();

    let repeats = plan.len() * flags.repeat as usize;
    let mut output = Output::new(&flags.common, &FILES, repeats)?;
    let interrupt = interrupt::install()?;
    let expected =
        Span(Duration::from_secs((flags.span.0.as_secs_f64() * repeats as f64).ceil() as u64));
    let (count, Flags { repeat, span, .. }) = (plan.len(), &flags);
    say(format!("{count} points, {repeat} times each, of {span}: this will take about {expected}"));
    let columns =
        ["actions", "workers", "repeat", "user s", "system s", "us/action", "RSS MiB", "wall s"];
    output.print(columns.map(|name| format!("{name:>10}")).concat());

    let (fleet, mut points) = (&flags.common.fleet, Vec::new());
    for (actions, count) in plan {
        for repeat in 1..=flags.repeat {
            output.begin_point(format!("{actions} actions on {count} workers, repeat {repeat}"));
            let workers = pool.take(count, fleet.gpus.unwrap_or(SIMULATED_GPUS))?;
            // The execution time follows from the number of GPUs, which only the workers know.
            let (census, _) =
                Steps::new(0, false).run(workers.builder(fleet, "zero"), &interrupt)?;
            let exec = flags.span.0 / actions.div_ceil(census.gpus.len() as u32);
            let cost = cpu_point::measure(fleet, &workers.addresses, actions, exec, &interrupt)?;

            let Cost { user_s, system_s, rss_bytes, wall_s, .. } = cost;
            points.push(Point { actions, workers: count, repeat, cost });
            save(&output, &points, &flags)?;
            let each_us = (user_s + system_s) * 1e6 / f64::from(actions);
            let rss_mib = rss_bytes as f64 / f64::from(1 << 20);
            output.print(format!("{actions:10}{count:10}{repeat:10}{user_s:10.3}{system_s:10.3}{each_us:10.2}{rss_mib:10.1}{wall_s:10.2}"));
        }
    }
    Ok(())
}

fn save(output: &Output, points: &[Point], flags: &Flags) -> Result<(), Failure> {
    let rows = points.iter().map(|Point { actions, workers, repeat, cost }| {
        let [user, system, wall] = [cost.user_s, cost.system_s, cost.wall_s].map(decimals);
        let labels = [actions, workers, repeat].map(u32::to_string);
        labels.into_iter().chain([user, system, cost.rss_bytes.to_string(), wall]).collect()
    });
    output.save_csv(FILES[0], "actions,workers,repeat,user_s,system_s,rss_bytes,wall_s", rows)?;

    let by_actions = points.iter().filter(|point| point.workers == flags.fixed_workers);
    let title = format!("Controller CPU at {} workers", flags.fixed_workers);
    output.save(FILES[1], chart(&title, "actions", by_actions.map(|at| (at.actions, at.cost))))?;
    let by_workers = points.iter().filter(|point| point.actions == flags.fixed_actions);
    let title = format!("Controller CPU for {} actions", flags.fixed_actions);
    output.save(FILES[2], chart(&title, "workers", by_workers.map(|at| (at.workers, at.cost))))
}

/// Lines through the repeats' means, and a dot for each repeat's total.
fn chart(title: &str, x: &str, costs: impl Iterator<Item = (u32, Cost)>) -> String {
    let mut costs = Vec::from_iter(costs);
    costs.sort_by_key(|&(x, _)| x);
    let means = |name, seconds: fn(&Cost) -> f64| {
        let mean = |repeats: &[(u32, Cost)]| {
            let sum: f64 = repeats.iter().map(|(_, cost)| seconds(cost)).sum();
            (repeats[0].0.into(), sum / repeats.len() as f64)
        };
        Series::new(name, costs.chunk_by(|a, b| a.0 == b.0).map(mean))
    };
    let total = |cost: &Cost| cost.user_s + cost.system_s;
    let repeats = costs.iter().map(|(x, cost)| ((*x).into(), total(cost)));
    let series = [
        means("total", total),
        means("user", |cost| cost.user_s),
        means("system", |cost| cost.system_s),
        Series::new("each repeat's total", repeats).dots(),
    ];
    line_chart(title, &Axis::new(x), &Axis::new("CPU seconds"), &series)
}
