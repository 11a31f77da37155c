//! One GPU's pages, and which model holds which.

use std::{collections::BTreeMap, ops::Range};

use crate::few::Few;

#[derive(Debug)]
pub(crate) struct Allocation {
    pub pages: Vec<u32>,
    /// Differs for every load, so that a job can tell whether its weights changed under it.
    pub version: u64,
    pub loaded: bool,
}

/// The pages that have been free longest go first, so a run passes through the whole arena.
#[derive(Debug, Default)]
struct FreePages {
    /// Neighbours are mostly freed together, so these are few. None is empty.
    runs: Few<Range<u32>>,
    count: u32,
}

impl FreePages {
    fn add(&mut self, run: Range<u32>) {
        self.count += run.len() as u32;
        match self.runs.back_mut() {
            _ if run.is_empty() => {}
            Some(last) if last.end == run.start => last.end = run.end,
            _ => self.runs.push_back(run),
        }
    }

    fn add_all(&mut self, pages: &[u32]) {
        for run in pages.chunk_by(|&page, &next| page + 1 == next) {
            self.add(run[0]..run[0] + run.len() as u32);
        }
    }

    /// There must be so many.
    fn take(&mut self, count: u32) -> Vec<u32> {
        self.count -= count;
        let mut pages = Vec::with_capacity(count as usize);
        while let wanted @ 1.. = count - pages.len() as u32
            && let Some(run) = self.runs.front_mut()
        {
            let end = run.end.min(run.start.saturating_add(wanted));
            pages.extend(std::mem::replace(&mut run.start, end)..end);
            if end == run.end {
                self.runs.pop_front();
            }
        }
        pages
    }
}

#[derive(Debug)]
pub(crate) struct PageCache {
    total: u32,
    free: FreePages,
    models: BTreeMap<i32, Allocation>,
    versions: u64,
}

impl PageCache {
    pub fn new(total: u32) -> Self {
        let mut free = FreePages::default();
        free.add(0..total);
        Self { total, free, models: BTreeMap::new(), versions: 0 }
    }

    pub fn total_pages(&self) -> u32 {
        self.total
    }

    #[inline]
    pub fn free_pages(&self) -> u32 {
        self.free.count
    }

    /// Gives `model` pages to load into, unless fewer than `count` are free beyond `unusable`.
    /// A model that has pages keeps them.
    pub fn begin_load(&mut self, model: i32, count: u32, unusable: u32) -> Option<&Allocation> {
        let pages = match self.models.remove(&model) {
            Some(earlier) => earlier.pages,
            None if count > self.free_pages().saturating_sub(unusable) => return None,
            None => self.free.take(count),
        };
        self.versions += 1;
        let allocation = Allocation { pages, version: self.versions, loaded: false };
        Some(self.models.entry(model).or_insert(allocation))
    }

    /// Makes the model resident, unless its pages were taken away during the copy.
    #[inline]
    pub fn end_load(&mut self, model: i32, version: u64) -> bool {
        let allocation = self.models.get_mut(&model).filter(|held| held.version == version);
        allocation.map(|held| held.loaded = true).is_some()
    }

    #[inline]
    pub fn resident(&self, model: i32) -> Option<&Allocation> {
        self.models.get(&model).filter(|held| held.loaded)
    }

    pub fn resident_models(&self) -> impl Iterator<Item = i32> {
        self.models.iter().filter(|(_, held)| held.loaded).map(|(&model, _)| model)
    }

    /// Frees the model's pages and says which they were.
    pub fn release(&mut self, model: i32) -> Option<Vec<u32>> {
        let pages = self.models.remove(&model)?.pages;
        self.free.add_all(&pages);
        Some(pages)
    }

    pub fn clear(&mut self) {
        for held in std::mem::take(&mut self.models).into_values() {
            self.free.add_all(&held.pages);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_that_have_been_free_longest_go_first() {
        let mut cache = PageCache::new(5);
        assert_eq!(cache.begin_load(1, 2, 0).unwrap().pages, [0, 1]);
        cache.release(1);
        assert_eq!(cache.begin_load(2, 2, 0).unwrap().pages, [2, 3]);
        assert_eq!(cache.begin_load(3, 2, 0).unwrap().pages, [4, 0]);
        assert!(cache.begin_load(4, 2, 0).is_none());
        assert!(cache.begin_load(4, 1, 1).is_none());
        assert_eq!(cache.begin_load(4, 1, 0).unwrap().pages, [1]);
        cache.release(3);
        cache.clear();
        assert_eq!(cache.begin_load(5, 5, 0).unwrap().pages, [4, 0, 2, 3, 1]);
        assert_eq!(cache.free_pages(), 0);
    }
}
