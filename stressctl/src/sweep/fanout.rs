//! `sweep fanout`: the cost of reaching N workers from cold.

use clap::Args;

use super::{
    CommonFlags,
    results::Results,
    steps::{Steps, milliseconds},
    workers::Pool,
};
use crate::{
    chart::{Axis, Series, line_chart},
    exit::Failure,
    interrupt::Interrupt,
};

const USUAL_COUNTS: [u32; 11] = [1, 100, 200, 300, 400, 500, 600, 700, 800, 900, 1000];
const PHASES: [&str; 3] = ["connect", "dispatch", "collect"];
const FILES: [&str; 2] = ["fanout.csv", "fanout.svg"];

#[derive(Args, Clone, Debug)]
pub struct Flags {
    /// The model to make resident and run; may be repeated
    #[arg(long, value_name = "PATH", default_value = "zero")]
    model: Vec<String>,
    #[command(flatten)]
    pub(super) common: CommonFlags,
}

struct Point<'a> {
    workers: u32,
    model: &'a str,
    phases_ms: [f64; 3],
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    let (pool, counts) = Pool::new(&mut flags.common, &USUAL_COUNTS)?;
    let mut results = Results::new(&flags.common, &FILES, counts.len() * flags.model.len())?;
    let interrupt = Interrupt::install()?;
    results.print(format!(
        "{:>7}{}  model",
        "workers",
        PHASES.map(|name| format!(" {name:>9} ms")).concat()
    ));

    let mut points = Vec::new();
    for model in &flags.model {
        for &count in &counts {
            results.begin_point(format!("{count} workers, {}", model.escape_debug()));
            let workers = pool.take(count, 1)?;
            let builder = flags
                .common
                .fleet
                .builder()
                .workers(workers.addresses.clone())
                .gpus_per_worker(1)
                .model(model, 1);
            let (_, steps) = Steps::new(1, false).run(builder, &interrupt)?;
            let phases_ms =
                [steps.connect, steps.taken[0].dispatch, steps.taken[0].wait].map(milliseconds);
            points.push(Point { workers: count, model, phases_ms });
            save(&results, &points)?;
            results.print(format!(
                "{count:7}{}  {model}",
                phases_ms.map(|ms| format!(" {ms:12.3}")).concat()
            ));
        }
    }
    Ok(())
}

fn save(results: &Results, points: &[Point<'_>]) -> Result<(), Failure> {
    let rows = points.iter().map(|point| {
        let [connect, dispatch, collect] = point.phases_ms.map(|ms| format!("{ms:.6}"));
        [point.workers.to_string(), point.model.into(), connect, dispatch, collect]
    });
    results.save_csv(
        FILES[0],
        ["workers", "model", "connect_ms", "dispatch_ms", "collect_ms"],
        rows,
    )?;

    let mut series = Vec::new();
    for of_model in points.chunk_by(|a, b| a.model == b.model) {
        series.extend(PHASES.iter().enumerate().map(|(phase, name)| {
            Series::new(
                format!("{name}, {}", of_model[0].model),
                of_model.iter().map(|point| (point.workers.into(), point.phases_ms[phase])),
            )
        }));
    }
    results.save(
        FILES[1],
        &line_chart("Reaching workers from cold", &Axis::new("workers"), &Axis::new("ms"), &series),
    )
}
