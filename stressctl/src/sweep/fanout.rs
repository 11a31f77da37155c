//! `sweep fanout`: the cost of reaching N workers from cold.

use clap::Args;
use stress_launch::Failure;
use stress_report::chart::{Axis, Series, line_chart};

use super::{
    CommonFlags,
    output::{Output, decimals},
    steps::{Steps, milliseconds},
    workers::Pool,
};
use crate::interrupt;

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
    let mut output = Output::new(&flags.common, &FILES, counts.len() * flags.model.len())?;
    let interrupt = interrupt::install()?;
    let columns = PHASES.map(|name| format!(" {name:>9} ms")).concat();
    output.print(format!("workers{columns}  model"));

    let mut points = Vec::new();
    for model in &flags.model {
        for &count in &counts {
            output.begin_point(format!("{count} workers, {}", model.escape_debug()));
            let workers = pool.take(count, 1)?;
            let builder = workers.builder(&flags.common.fleet, model).gpus_per_worker(1);
            let (_, steps) = Steps::new(1, false).run(builder, &interrupt)?;
            let phases_ms =
                [steps.connect, steps.taken[0].dispatch, steps.taken[0].wait].map(milliseconds);
            points.push(Point { workers: count, model, phases_ms });
            save(&output, &points)?;
            let figures = phases_ms.map(|ms| format!(" {ms:12.3}")).concat();
            output.print(format!("{count:7}{figures}  {model}"));
        }
    }
    Ok(())
}

fn save(output: &Output, points: &[Point<'_>]) -> Result<(), Failure> {
    let rows = points.iter().map(|point| {
        let labels = [point.workers.to_string(), point.model.into()];
        labels.into_iter().chain(point.phases_ms.map(decimals)).collect()
    });
    output.save_csv(FILES[0], "workers,model,connect_ms,dispatch_ms,collect_ms", rows)?;

    let mut series = Vec::new();
    for of_model in points.chunk_by(|a, b| a.model == b.model) {
        for (phase, name) in PHASES.iter().enumerate() {
            let times = of_model.iter().map(|point| (point.workers.into(), point.phases_ms[phase]));
            series.push(Series::new(format!("{name}, {}", of_model[0].model), times));
        }
    }
    let (x, y) = (Axis::new("workers"), Axis::new("ms"));
    output.save(FILES[1], line_chart("Reaching workers from cold", &x, &y, &series))
}
