//! What the engine has to tell its observers.

use std::collections::BTreeMap;

use crate::{
    report::{
        ActionCounts, ActionRecord,
        observer::{Report, Wanted},
        requirement::is_figure_name,
    },
    types::{Outcome, printable},
};

const MAX_NOTES: usize = 100;
const MAX_FIGURES: usize = 1000;
const RECORDS_PER_REPORT: usize = 4096;

pub(crate) struct Reporter {
    pub(super) wanted: Wanted,
    pub(super) counts: ActionCounts,
    pub(super) notes: Vec<String>,
    pub(super) figures: BTreeMap<String, f64>,
    action_log: Vec<ActionRecord>,
    pub reports: Vec<Report>,
}

impl Reporter {
    pub(super) fn new(wanted: Wanted) -> Self {
        let (counts, notes, figures, action_log, reports) = Default::default();
        Self { wanted, counts, notes, figures, action_log, reports }
    }

    pub fn note(&mut self, text: &str) {
        let text = printable(text, 1000);
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&text) {
            self.reports.push(Report::Note(text.clone()));
            self.notes.push(text);
        }
    }

    pub fn set_figure(&mut self, name: &str, value: f64) {
        if !value.is_finite() {
            self.figures.remove(name);
        } else if let Some(known) = self.figures.get_mut(name) {
            *known = value;
        } else if is_figure_name(name) && self.figures.len() < MAX_FIGURES {
            self.figures.insert(name.into(), value);
        } else {
            self.note(&format!(
                "the figure {name:?} is left out: there may be {MAX_FIGURES}, each named by up to 100 letters, digits, _ and -"
            ));
        }
    }

    #[inline]
    pub(super) fn count(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Succeeded => &mut self.counts.succeeded,
            Outcome::Failed(_) | Outcome::Invalid => &mut self.counts.failed,
            Outcome::TimedOut => &mut self.counts.timed_out,
            Outcome::Lost => &mut self.counts.lost,
        } += 1;
    }

    pub(super) fn log(&mut self, record: ActionRecord) {
        self.action_log.push(record);
        if self.action_log.len() >= RECORDS_PER_REPORT {
            self.flush_action_log();
        }
    }

    pub(super) fn flush_action_log(&mut self) {
        if !self.action_log.is_empty() {
            self.reports.push(Report::Actions(std::mem::take(&mut self.action_log)));
        }
    }
}
