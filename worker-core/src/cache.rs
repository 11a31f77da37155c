//! One GPU's pages, and which model holds which.

use std::collections::{BTreeMap, VecDeque};

#[derive(Debug)]
pub(crate) struct Allocation {
    pub pages: Vec<u32>,
    /// Differs for every load, so that a job can tell whether its weights changed under it.
    pub version: u64,
    pub loaded: bool,
}

#[derive(Debug)]
pub(crate) struct PageCache {
    total: u32,
    /// Pages from this one up have never been used. They go first, then `freed` in order, so a run
    /// passes through the whole arena.
    untouched: u32,
    freed: VecDeque<u32>,
    models: BTreeMap<i32, Allocation>,
    versions: u64,
}

impl PageCache {
    pub fn new(total: u32) -> Self {
        Self { total, untouched: 0, freed: VecDeque::new(), models: BTreeMap::new(), versions: 0 }
    }

    pub fn total_pages(&self) -> u32 {
        self.total
    }

    pub fn free_pages(&self) -> u32 {
        self.total - self.untouched + self.freed.len() as u32
    }

    /// Gives `model` pages to load into, unless fewer than `count` are free beyond `unusable`.
    /// A model that has pages keeps them.
    pub fn begin_load(&mut self, model: i32, count: u32, unusable: u32) -> Option<&Allocation> {
        let pages = match self.models.remove(&model) {
            Some(earlier) => earlier.pages,
            None if count > self.free_pages().saturating_sub(unusable) => return None,
            None => {
                let first = self.untouched;
                self.untouched += count.min(self.total - first);
                let reused = (count - (self.untouched - first)) as usize;
                (first..self.untouched).chain(self.freed.drain(..reused)).collect()
            }
        };
        self.versions += 1;
        let allocation = Allocation { pages, version: self.versions, loaded: false };
        Some(self.models.entry(model).or_insert(allocation))
    }

    /// Makes the model resident, unless its pages were taken away during the copy.
    pub fn end_load(&mut self, model: i32, version: u64) -> bool {
        let allocation = self.models.get_mut(&model).filter(|held| held.version == version);
        allocation.map(|held| held.loaded = true).is_some()
    }

    pub fn resident(&self, model: i32) -> Option<&Allocation> {
        self.models.get(&model).filter(|held| held.loaded)
    }

    pub fn resident_models(&self) -> impl Iterator<Item = i32> {
        self.models.iter().filter(|(_, held)| held.loaded).map(|(&model, _)| model)
    }

    /// Frees the model's pages and says which they were.
    pub fn release(&mut self, model: i32) -> Option<Vec<u32>> {
        let pages = self.models.remove(&model)?.pages;
        self.freed.extend(&pages);
        Some(pages)
    }

    pub fn clear(&mut self) {
        for held in std::mem::take(&mut self.models).into_values() {
            self.freed.extend(held.pages);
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
    }
}
