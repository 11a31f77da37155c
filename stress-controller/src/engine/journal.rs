//! What the engine has to tell the collector, and the way there.

use super::{Engine, Setup, pending::Pending};
use crate::{
    collector::{Collector, Entry, GpuEntry, Mark, Notes, Totals},
    detectors::{ControllerTime, Incident, Place},
    report::{ActionRecord, Summary, observer::Wanted, requirement::is_figure_name},
    stats::Accumulator,
    types::{GpuId, Outcome, StartError, Time, printable},
};

const MAX_FIGURES: usize = 1000;
const RECORDS_PER_REPORT: usize = 4096;
/// Entries that can wait go to another thread in batches of this many.
const ENTRIES_PER_BATCH: usize = 1024;

pub(crate) enum Reader {
    /// The run's only engine has the collector to itself.
    Here(Box<Collector>),
    /// The driver takes entries away. `is_urgent` once one is there that someone waits for.
    Elsewhere { entries: Vec<(Time, Entry)>, is_urgent: bool },
}

impl Reader {
    pub fn elsewhere() -> Self {
        Self::Elsewhere { entries: Vec::new(), is_urgent: false }
    }
}

pub(crate) struct Journal {
    pub reader: Reader,
    pub(super) totals: Totals,
    /// Successes are summed up here, and written at each window and interval.
    pub(super) accumulator: Accumulator,
    pub time_spent: ControllerTime,
    pub(super) wanted: Wanted,
    pub(super) reports_completions: bool,
    notes: Notes,
    action_log: Vec<ActionRecord>,
}

impl Journal {
    pub(super) fn new(reader: Reader, setup: &Setup) -> Self {
        let (totals, time_spent, notes, action_log) = Default::default();
        let Setup { wanted, reports_completions, .. } = *setup;
        let accumulator = Accumulator::new(setup.settings.models.len());
        Self {
            reader,
            totals,
            accumulator,
            time_spent,
            wanted,
            reports_completions,
            notes,
            action_log,
        }
    }

    #[inline]
    pub(super) fn count(&mut self, outcome: Outcome) {
        let counts = &mut self.totals.counts;
        *match outcome {
            Outcome::Succeeded => &mut counts.succeeded,
            Outcome::Failed(_) | Outcome::Invalid => &mut counts.failed,
            Outcome::TimedOut => &mut counts.timed_out,
            Outcome::Lost => &mut counts.lost,
        } += 1;
    }

    /// The entries for a collector elsewhere, if it is time that they went.
    pub fn take_batch(&mut self, takes_any: bool) -> Option<Vec<(Time, Entry)>> {
        let Reader::Elsewhere { entries, is_urgent } = &mut self.reader else { return None };
        let least = if std::mem::take(is_urgent) || takes_any { 1 } else { ENTRIES_PER_BATCH };
        (entries.len() >= least).then(|| std::mem::take(entries))
    }

    /// Entries that are about no moment, such as notes, are written at [`Time::ZERO`].
    fn write(&mut self, at: Time, entry: Entry) {
        match &mut self.reader {
            Reader::Here(collector) => collector.read(0, at, entry),
            Reader::Elsewhere { entries, is_urgent } => {
                *is_urgent |= matches!(
                    entry,
                    Entry::Mark(_)
                        | Entry::Note(_)
                        | Entry::Actions(_)
                        | Entry::Gpu(_, GpuEntry::Output { .. })
                );
                entries.push((at, entry));
            }
        }
    }

    pub fn note(&mut self, text: &str) {
        if let Some(text) = self.notes.add(printable(text, 1000)) {
            self.write(Time::ZERO, Entry::Note(text));
        }
    }

    /// A note for those who are watching, which the summary leaves out.
    pub fn progress(&mut self, text: &'static str) {
        self.write(Time::ZERO, Entry::Progress(text));
    }

    pub fn set_figure(&mut self, name: &str, value: f64) {
        let figures = &mut self.totals.figures;
        if !value.is_finite() {
            figures.remove(name);
        } else if let Some(known) = figures.get_mut(name) {
            *known = value;
        } else if is_figure_name(name) && figures.len() < MAX_FIGURES {
            figures.insert(name.into(), value);
        } else {
            self.note(&format!(
                "the figure {name:?} is left out: there may be {MAX_FIGURES}, each named by up to 100 letters, digits, _ and -"
            ));
        }
    }

    pub(super) fn log(&mut self, record: ActionRecord) {
        self.action_log.push(record);
        if self.action_log.len() >= RECORDS_PER_REPORT {
            self.flush_action_log();
        }
    }

    pub(super) fn flush_action_log(&mut self) {
        if !self.action_log.is_empty() {
            let log = std::mem::take(&mut self.action_log);
            self.write(Time::ZERO, Entry::Actions(log));
        }
    }
}

impl Engine {
    pub(super) fn write(&mut self, entry: Entry) {
        self.journal.write(self.now, entry);
    }

    pub(super) fn write_of(&mut self, gpu: GpuId, entry: GpuEntry) {
        self.write(Entry::Gpu(gpu, entry));
    }

    /// `at` is the time in the schedule, which is the same for every engine.
    pub(super) fn mark(&mut self, mark: Mark, at: Time) {
        self.journal.write(at, Entry::Mark(mark));
    }

    /// Writes all that was summed up, and for a summary also what only that needs.
    pub fn hand_over(&mut self, is_for_summary: bool) {
        let taken = self.journal.accumulator.take(is_for_summary);
        self.write(Entry::Sums(Box::new(taken)));
        if is_for_summary {
            self.write(Entry::Totals(Box::new(self.journal.totals.clone())));
            for gpu in (0..self.gpus.len() as u32).map(GpuId) {
                let full_at = self.gpus[gpu.index()].cache_full_at.take();
                full_at.into_iter().for_each(|at| self.write_of(gpu, GpuEntry::CacheWasFull(at)));
            }
        }
    }

    /// The run so far. Only for an engine that has the collector.
    pub fn summary(&mut self) -> Summary {
        self.hand_over(true);
        let Reader::Here(collector) = &mut self.journal.reader else {
            unreachable!("the collector of several engines is asked itself")
        };
        collector.summary(self.schedule.is_over())
    }

    /// The same, or why the run did not start.
    pub fn outcome(&mut self) -> Result<Summary, StartError> {
        self.membership.coordinator.take_start_error().map_or_else(|| Ok(self.summary()), Err)
    }

    pub(super) fn place(&self, action: &Pending) -> Place {
        let gpu = action.work().map(|work| self.gpus[work.gpu.index()].number);
        Place { gpu, ..self.workers.place_of(action.worker) }
    }

    /// `sample` says what happened.
    pub(super) fn incident(&mut self, place: Place, incident: Incident, sample: impl Into<String>) {
        self.write(Entry::Incident(place, incident, sample.into()));
    }
}
