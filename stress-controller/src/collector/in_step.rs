//! Reads several engines' entries in step: none past a mark until all have reached it.

use std::collections::VecDeque;

use super::{Collector, Entry, Mark};
use crate::types::Time;

#[derive(Default)]
struct Queue {
    entries: VecDeque<(Time, Entry)>,
    is_closed: bool,
}

pub(crate) struct InStep {
    pub collector: Collector,
    queues: Vec<Queue>,
}

impl InStep {
    pub fn new(collector: Collector, engines: usize) -> Self {
        Self { collector, queues: (0..engines).map(|_| Queue::default()).collect() }
    }

    pub fn engines(&self) -> usize {
        self.queues.len()
    }

    /// The engines without whose next entries it cannot go on. There are none once all have ended.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        let is_awaited = |queue: &Queue| queue.entries.is_empty() && !queue.is_closed;
        (0..self.queues.len()).filter(move |&engine| is_awaited(&self.queues[engine]))
    }

    /// Takes an engine's next entries, or `None` when it has ended. Returns whether a window closed.
    pub fn read(&mut self, engine: usize, entries: Option<Vec<(Time, Entry)>>) -> bool {
        self.queues[engine].is_closed = entries.is_none();
        self.queues[engine].entries.extend(entries.into_iter().flatten());
        let mut has_closed_window = false;
        loop {
            for (engine, Queue { entries, .. }) in self.queues.iter_mut().enumerate() {
                while let Some((at, entry)) = entries.pop_front_if(|it| mark_of(it).is_none()) {
                    self.collector.read(engine, at, entry);
                }
            }
            let Some((at, mark)) = self.take_mark() else { return has_closed_window };
            has_closed_window |= mark == Mark::Window;
            self.collector.read(0, at, Entry::Mark(mark));
        }
    }

    /// The earliest, but that the run ends only with the last engine.
    fn take_mark(&mut self) -> Option<(Time, Mark)> {
        if self.awaited().next().is_some() {
            return None;
        }
        let is_end = |&(_, mark): &(Time, Mark)| matches!(mark, Mark::End { .. });
        let marks = self.queues.iter().filter_map(|queue| mark_of(queue.entries.front()?));
        let next = marks.clone().filter(|mark| !is_end(mark)).min();
        let next = next.or_else(|| marks.max_by_key(|&(at, mark)| (mark, at)))?;
        for Queue { entries, .. } in &mut self.queues {
            entries.pop_front_if(|it| is_end(&next) || mark_of(it) == Some(next));
        }
        Some(next)
    }
}

fn mark_of((at, entry): &(Time, Entry)) -> Option<(Time, Mark)> {
    match entry {
        Entry::Mark(mark) => Some((*at, *mark)),
        _ => None,
    }
}
