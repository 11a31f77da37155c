//! The lines of `intervals.jsonl` and of `--format jsonl`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};
use stress_controller::report::{Fleet, Interval};

use super::FORMAT;

/// So that a day's run of a large fleet stays small.
const MAX_GPUS: usize = 64;

pub fn write_header(output: impl Write, settings: &Value, fleet: &Fleet) -> io::Result<()> {
    write_line(output, &json!({ "format": FORMAT, "settings": settings, "fleet": fleet }))
}

pub fn write_interval(output: impl Write, interval: &Interval) -> io::Result<()> {
    write_line(output, &interval.with_worst_gpus(MAX_GPUS))
}

/// In one write, so that a run that is killed leaves whole lines.
fn write_line(mut output: impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    output.write_all(&line)?;
    output.flush()
}
