//! `sweep broadcast`: the round trip of a synchronous step.

use clap::Args;
use stress_launch::Failure;
use stress_report::chart::{Axis, Series, line_chart};

use super::{
    CommonFlags,
    output::{Output, decimals},
    steps::{Step, Steps, milliseconds},
    workers::Pool,
};
use crate::interrupt;

const USUAL_COUNTS: [u32; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
const WARMUP_STEPS: usize = 10;
const PHASES: [&str; 4] = ["generate", "dispatch", "wait", "total"];
const TOTAL: usize = 3;
const FILES: [&str; 6] = [
    "broadcast.csv",
    "broadcast-throughput.csv",
    "broadcast-p50.svg",
    "broadcast-p99.svg",
    "broadcast-total.svg",
    "broadcast-throughput.svg",
];

#[derive(Args, Clone, Debug)]
pub struct Flags {
    /// Its input and output are the payload
    #[arg(long, value_name = "PATH", default_value = "payload_64k")]
    model: String,
    /// Measured steps at each count, after 10 to warm up
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    steps: u32,
    /// The items that one worker's step stands for, in the throughput
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    items: u32,
    #[command(flatten)]
    pub(super) common: CommonFlags,
}

/// One phase over the measured steps, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spread {
    mean: f64,
    deviation: f64,
    p50: f64,
    p95: f64,
    p99: f64,
    max: f64,
}

impl Spread {
    /// Percentiles are nearest-rank, so each is a time that was measured.
    fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let count = times.len() as f64;
        let mean = times.iter().sum::<f64>() / count;
        let deviation =
            (times.iter().map(|time| (time - mean).powi(2)).sum::<f64>() / count).sqrt();
        let [p50, p95, p99, max] =
            [50, 95, 99, 100].map(|percent| times[(percent * times.len()).div_ceil(100) - 1]);
        Self { mean, deviation, p50, p95, p99, max }
    }

    fn figures(self) -> [f64; 6] {
        [self.mean, self.deviation, self.p50, self.p95, self.p99, self.max]
    }
}

struct Point {
    workers: u32,
    phases: [Spread; 4],
    items_per_second: f64,
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    let (pool, counts) = Pool::new(&mut flags.common, &USUAL_COUNTS)?;
    let mut output = Output::new(&flags.common, &FILES, counts.len())?;
    let interrupt = interrupt::install()?;
    let columns = ["mean", "std", "p50", "p95", "p99", "max"].map(|name| format!(" {name:>6} ms"));
    let columns = columns.concat();
    output.print(format!("{:>7} {:8}{columns} {:>12}", "workers", "phase", "items/s"));

    let mut points = Vec::new();
    for count in counts {
        output.begin_point(format!("{count} workers"));
        let workers = pool.take(count, 1)?;
        let builder = workers.builder(&flags.common.fleet, &flags.model).gpus_per_worker(1);
        // So that a model whose input fits no frame is refused at the start.
        let builder = builder.send_inputs(true);
        let (_, steps) =
            Steps::new(WARMUP_STEPS + flags.steps as usize, true).run(builder, &interrupt)?;

        let times = |step: &Step| {
            [step.generate, step.dispatch, step.wait, step.dispatch + step.wait].map(milliseconds)
        };
        let phases = [0, 1, 2, TOTAL].map(|phase| {
            Spread::of(steps.taken[WARMUP_STEPS..].iter().map(|step| times(step)[phase]).collect())
        });
        let items_per_second = f64::from(count) * f64::from(flags.items) * 1e3 / phases[TOTAL].mean;
        points.push(Point { workers: count, phases, items_per_second });
        save(&output, &points)?;
        for (index, (name, spread)) in PHASES.iter().zip(phases).enumerate() {
            let figures = spread.figures().map(|ms| format!(" {ms:9.3}")).concat();
            let throughput =
                if index == TOTAL { format!(" {items_per_second:12.0}") } else { String::new() };
            output.print(format!("{count:7} {name:8}{figures}{throughput}"));
        }
    }
    Ok(())
}

fn save(output: &Output, points: &[Point]) -> Result<(), Failure> {
    let [phases_csv, throughput_csv, p50_svg, p99_svg, total_svg, throughput_svg] = FILES;
    let rows = points.iter().flat_map(|point| {
        PHASES.iter().zip(point.phases).map(|(name, spread)| {
            let labels = [point.workers.to_string(), name.to_string()];
            labels.into_iter().chain(spread.figures().map(decimals)).collect()
        })
    });
    output.save_csv(
        phases_csv,
        "workers,phase,mean_ms,std_ms,p50_ms,p95_ms,p99_ms,max_ms",
        rows,
    )?;
    let row = |at: &Point| vec![at.workers.to_string(), format!("{:.1}", at.items_per_second)];
    output.save_csv(throughput_csv, "workers,items_per_second", points.iter().map(row))?;

    let series = |name: &str, value: &dyn Fn(&Point) -> f64| {
        Series::new(name, points.iter().map(|point| (point.workers.into(), value(point))))
    };
    let chart = |file, title, y, series: &[Series]| {
        output
            .save(file, line_chart(title, &Axis::new("workers").log(), &Axis::new(y).log(), series))
    };
    let by_phase = |pick: fn(Spread) -> f64| {
        [0, 1, 2, TOTAL].map(|phase| series(PHASES[phase], &|point| pick(point.phases[phase])))
    };
    chart(p50_svg, "Broadcast step: p50 by phase", "ms", &by_phase(|spread| spread.p50))?;
    chart(p99_svg, "Broadcast step: p99 by phase", "ms", &by_phase(|spread| spread.p99))?;
    let totals = [
        series("p50", &|point| point.phases[TOTAL].p50),
        series("p95", &|point| point.phases[TOTAL].p95),
        series("p99", &|point| point.phases[TOTAL].p99),
    ];
    chart(total_svg, "Broadcast step: total", "ms", &totals)?;
    let per_worker = points[0].items_per_second / f64::from(points[0].workers);
    let throughputs = [
        series("measured", &|point| point.items_per_second),
        series("linear scaling", &|point| per_worker * f64::from(point.workers)).dashed(),
    ];
    chart(throughput_svg, "Broadcast throughput", "items a second", &throughputs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_rank() {
        let spread = Spread::of((1..=200).rev().map(f64::from).collect());
        assert_eq!(
            (spread.mean, spread.p50, spread.p95, spread.p99, spread.max),
            (100.5, 100.0, 190.0, 198.0, 200.0)
        );
        assert_eq!(Spread::of(vec![1.0, 5.0]).deviation, 2.0);
    }
}
