//! A trace with a row for each request.

use std::collections::HashMap;

use super::{Trace, TraceError, columns::RequestColumns, quoted, rows::Rows, timestamps::Clock};

/// Each takes 16 bytes.
const MAX_REQUESTS: usize = 100_000_000;
const MAX_MODELS: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 4096;

pub fn read(rows: &mut Rows, columns: &RequestColumns) -> Result<Trace, TraceError> {
    let (mut clock, mut events) = (Clock::new(columns.per_second), Vec::new());
    let mut numbers = HashMap::<Vec<u8>, u32>::new();
    while rows.advance()? {
        let cell = rows.cell(columns.time);
        let seconds = clock
            .seconds(cell, || rows.line())
            .map_err(|problem| rows.problem(format!("the timestamp {} {problem}", quoted(cell))))?;
        let name = columns.model.map(|column| rows.cell(column)).filter(|name| !name.is_empty());
        if events.len() == MAX_REQUESTS
            || numbers.len() > MAX_MODELS
            || name.is_some_and(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(rows.problem("a trace can have 100 million requests, a million models, and 4,096 bytes in a model's name"));
        }
        let number = name.map(|name| {
            let next = numbers.len() as u32;
            numbers
                .get(name)
                .copied()
                .unwrap_or_else(|| *numbers.entry(name.into()).or_insert(next))
        });
        events.push((seconds, number));
    }
    clock.finish()?;

    // By name, so that the order of the rows makes no difference.
    let mut names: Vec<_> = numbers.into_iter().collect();
    names.sort_unstable();
    let mut renumbered = vec![0; names.len()];
    names.iter().zip(0..).for_each(|((_, old), new)| renumbered[*old as usize] = new);
    events.iter_mut().for_each(|event| event.1 = event.1.map(|old| renumbered[old as usize]));
    events.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));

    let start = events.first().map_or(0.0, |first| first.0);
    Ok(Trace {
        seconds: events.last().map_or(0.0, |last| last.0 - start),
        requests: events.len() as u64,
        model_names: names.iter().map(|(name, _)| String::from_utf8_lossy(name).into()).collect(),
        has_unnamed: events.iter().any(|event| event.1.is_none()),
        events: Box::new(events.into_iter().map(move |(seconds, model)| (seconds - start, model))),
    })
}
