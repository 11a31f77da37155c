//! A trace whose rows each have a time: that of a request, or of a count of them.

use std::{borrow::Cow, time::Duration};

use super::{
    Trace, TraceError,
    columns::RequestColumns,
    counts::parse_count,
    lengths::{Lengths, ROLES},
    models::{Model, Models},
    prompts::Prompts,
    quoted, replayed,
    rows::Rows,
    spread::Spread,
    timestamps::{self, Clock},
    totals::{self, Totals},
};

const MAX_ROWS: usize = 100_000_000;

struct Entry {
    seconds: f64,
    model: Option<Model>,
    count: u32,
}

const _: () = assert!(size_of::<Entry>() == 16);

pub fn read(
    rows: &mut Rows,
    columns: &RequestColumns,
    count_interval: Option<Duration>,
    seed: u64,
) -> Result<Trace, TraceError> {
    let (mut times, mut models) = (Times::new(columns), Models::default());
    let (mut entries, mut totals) = (Vec::new(), Totals::default());
    let (mut lengths, mut prompts) = (Vec::new(), Prompts::default());
    while rows.advance()? {
        if is_total(rows, columns) {
            totals.leave_out(rows.line());
            continue;
        }
        if entries.len() == MAX_ROWS {
            return Err(rows.problem("a trace can have 100 million rows"));
        }
        entries.push(Entry {
            seconds: times.arrival(rows)?,
            model: models.number(rows, &columns.model)?,
            count: columns.count.map_or(Ok(1), |column| count(rows, column))?,
        });
        if columns.lengths != [None; 2] || columns.text.is_some() {
            let own = lengths.push_mut(Lengths::read(rows, columns.lengths)?);
            columns.text.map_or(Ok(()), |column| prompts.read(rows, column, own))?;
        }
    }
    let used = columns.time.iter().chain(&columns.model).chain(&columns.count).copied();
    let used = used.chain(columns.lengths.into_iter().flatten()).chain(columns.text);
    let left_out = rows.left_out(used.chain(columns.duration.map(|it| it.column)));
    let mut understood = vec![times.finish(rows, left_out.as_deref())?];

    let (model_names, renumbered) = models.sorted();
    entries.iter_mut().for_each(|it| it.model = it.model.map(|old| renumbered[old.index()]));
    let (entries, lengths) = in_order(entries, lengths);
    let interval = count_interval.map_or_else(|| usual_interval(&entries), |it| it.as_secs_f64());

    if !columns.model.is_empty() {
        understood.push(format!("models from {}", rows.names(&columns.model)));
    } else if left_out.is_some() {
        understood.push("no column of models (--model-column)".into());
    }
    understood.push(columns.count.map_or("a request for each row".into(), |column| {
        let placed = match replayed(interval, 1.0) {
            Duration::ZERO => "all at once".into(),
            length => format!("spread over {}", humantime::format_duration(length)),
        };
        format!("counts from {}, each {placed} (--count-interval)", rows.names(&[column]))
    }));
    for (role, column) in ROLES.into_iter().zip(columns.lengths) {
        understood.extend(column.map(|it| format!("{role} tokens from {}", rows.names(&[it]))));
    }
    let (prompts, clause) = columns.text.map(|it| prompts.finish(&rows.names(&[it]))).unzip();
    understood.extend(clause);
    understood.extend(left_out.map(|names| format!("columns left out: {names}")));
    understood.extend(totals.clause());

    let start = entries.first().map_or(0.0, |first| first.seconds);
    let seconds = entries.last().map_or(0.0, |last| last.seconds - start + interval);
    let requests = entries.iter().map(|entry| u64::from(entry.count)).sum();
    let has_unnamed = entries.iter().any(|entry| entry.model.is_none());
    let counted = entries.into_iter().map(move |Entry { seconds, model, count }| {
        ((seconds - start, model.map(|model| model.index() as u32)), count)
    });
    Ok(Trace {
        seconds,
        requests,
        models: model_names.len(),
        model_names,
        has_unnamed,
        understood,
        lengths,
        prompts: prompts.unwrap_or_default(),
        events: match interval {
            0.0 => Box::new(
                counted.flat_map(|(event, count)| std::iter::repeat_n(event, count as usize)),
            ),
            _ => Box::new(Spread::new(counted, interval, seed)),
        },
    })
}

/// Lengths are kept apart, so that a trace without them takes no memory for them.
fn in_order(mut entries: Vec<Entry>, lengths: Vec<Lengths>) -> (Vec<Entry>, Vec<Lengths>) {
    let order = |a: &Entry, b: &Entry| {
        a.seconds.total_cmp(&b.seconds).then((a.model, a.count).cmp(&(b.model, b.count)))
    };
    if lengths.is_empty() {
        entries.sort_unstable_by(order);
        return (entries, lengths);
    }
    let mut both: Vec<_> = entries.into_iter().zip(lengths).collect();
    both.sort_unstable_by(|a, b| order(&a.0, &b.0).then(a.1.cmp(&b.1)));
    both.into_iter().unzip()
}

/// A total has its label in place of a time, or of a model that has counts, or in a first column.
fn is_total(rows: &Rows, columns: &RequestColumns) -> bool {
    let is_label = |column: usize| totals::is_label(rows.cell(column));
    let has_no_model = || columns.model.iter().all(|&it| it == 0 || rows.cell(it).is_empty());
    let has_label_for_time = match rows.cell(columns.time[0]) {
        [] => (0..rows.row.width).any(is_label),
        time => totals::is_label(time),
    };
    has_label_for_time
        || (columns.count.is_some() && columns.model.iter().copied().any(is_label))
        // In lower case it is more likely a name.
        || (matches!(rows.cell(0), [b'A'..=b'Z', ..]) && is_label(0) && has_no_model())
}

fn count(rows: &Rows, column: usize) -> Result<u32, TraceError> {
    parse_count(rows.cell(column)).ok_or_else(|| {
        rows.problem(format!(
            "the count {} is no whole number from 0 to {} in plain digits; if {} does not count requests, pass --count-column ''",
            quoted(rows.cell(column)),
            u32::MAX,
            rows.names(&[column])
        ))
    })
}

/// Counts are taken at a steady step, and rows of 0 are often left out, so it is the least gap.
fn usual_interval(sorted: &[Entry]) -> f64 {
    if sorted.iter().all(|entry| entry.count == 1) {
        return 0.0;
    }
    let gaps = sorted.windows(2).map(|pair| pair[1].seconds - pair[0].seconds);
    // An epoch time is exact to about a microsecond.
    gaps.filter(|&gap| gap > 0.0).reduce(f64::min).map_or(0.0, |gap| (gap * 1e6).round() / 1e6)
}

/// Works out when each row's requests arrived.
struct Times<'a> {
    columns: &'a RequestColumns,
    clock: Clock,
    durations: Clock,
    has_only_days: bool,
    first_line: Option<u64>,
}

impl<'a> Times<'a> {
    fn new(columns: &'a RequestColumns) -> Self {
        let durations = Clock::new(columns.duration.and_then(|it| it.per_second));
        let clock = Clock::new(columns.per_second);
        Self { columns, clock, durations, has_only_days: true, first_line: None }
    }

    fn arrival(&mut self, rows: &Rows) -> Result<f64, TraceError> {
        let cell = match *self.columns.time {
            [date, time] => {
                let [date, time] = [date, time].map(|it| String::from_utf8_lossy(rows.cell(it)));
                if !timestamps::is_time_of_day(&time) {
                    return Err(rows.problem(format!(
                        "{} is no time of day, such as 9:30:00",
                        quoted(&*time)
                    )));
                }
                Cow::Owned(format!("{} {time}", timestamps::day(&date)).into_bytes())
            }
            _ => Cow::Borrowed(rows.cell(self.columns.time[0])),
        };
        self.first_line.get_or_insert(rows.line());
        self.has_only_days = self.has_only_days
            && timestamps::is_day(&String::from_utf8_lossy(&cell), self.columns.is_called_date);
        let seconds = self.clock.seconds(&cell, || rows.line()).map_err(|problem| {
            rows.problem(format!("the timestamp {} {problem}", quoted(&cell)))
        })?;

        let Some(duration) = self.columns.duration else { return Ok(seconds) };
        if duration.per_second.is_none() && !self.clock.is_in_seconds() {
            return Err(rows.problem(format!(
                "{} has no unit; give it, as in --duration-column NAME:ms",
                rows.names(&[duration.column])
            )));
        }
        let cell = rows.cell(duration.column);
        let length = self.durations.length(cell, || rows.line()).ok_or_else(|| {
            rows.problem(format!(
                "the duration {} is no plain number from 0 to three years",
                quoted(cell)
            ))
        })?;
        Ok(seconds - length)
    }

    /// Says how the times were read, or fails if the file as a whole leaves that open.
    fn finish(self, rows: &Rows, left_out: Option<&str>) -> Result<String, TraceError> {
        let names = rows.names(&self.columns.time);
        if let (Some(line), Some(others)) = (self.first_line, left_out)
            && self.has_only_days
            && self.columns.is_time_guessed
        {
            let problem = format!(
                "{names} has days with no time, so each day's requests would come at once; pass \
                 --time-column for it, and again for any time of day. The other columns are {others}"
            );
            return Err(TraceError::at(line, problem));
        }
        let mut clause = format!("times from {names} ({})", self.clock.form());
        if let Some(duration) = self.columns.duration {
            clause +=
                &format!(" minus {} ({})", rows.names(&[duration.column]), self.durations.form());
        }
        self.clock.finish().and(self.durations.finish()).map(|()| clause)
    }
}
