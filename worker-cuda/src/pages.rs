//! What each page of the arena holds, and who may touch it: the weights lane, or a test.

use parking_lot::{Condvar, Mutex};

use crate::workload::Weights;

#[derive(Clone, Copy, Debug)]
pub enum Contents {
    Unknown,
    /// NaNs, put there by `--checksums`.
    Poison,
    /// Each word's own address, left by the memory test.
    Addresses,
    /// This page of these weights.
    Weights(&'static Weights, usize),
}

#[derive(Clone, Copy)]
struct Page {
    contents: Contents,
    /// Loads and evicts of it that have been submitted and have not finished.
    moves: u32,
    is_reserved: bool,
}

struct State {
    pages: Vec<Page>,
    /// The weights lane goes before the next test, which could otherwise starve it.
    move_is_waiting: bool,
}

pub struct Pages {
    state: Mutex<State>,
    changed: Condvar,
}

/// Keeps tests off some pages until it is dropped.
pub struct Moving(&'static Pages, Vec<u32>);

/// Keeps loads and evicts off some pages until it is dropped.
pub struct Reserved<'a>(&'a Pages);

impl Pages {
    pub fn new(count: u32) -> Self {
        let page = Page { contents: Contents::Unknown, moves: 0, is_reserved: false };
        let state = State { pages: vec![page; count as usize], move_is_waiting: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits until no test has any of these.
    pub fn begin_move(&'static self, pages: &[u32]) -> Moving {
        let mut state = self.state.lock();
        state.move_is_waiting = true;
        self.changed.wait_while(&mut state, |state| {
            pages.iter().any(|&page| state.pages[page as usize].is_reserved)
        });
        state.move_is_waiting = false;
        pages.iter().for_each(|&page| state.pages[page as usize].moves += 1);
        self.changed.notify_all();
        Moving(self, pages.into())
    }

    /// Waits until none of the chosen pages is being loaded or evicted. One test runs at a time.
    pub fn reserve(&self, is_chosen: impl Fn(u32) -> bool) -> Reserved<'_> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.move_is_waiting);
        state.pages.iter_mut().zip(0..).for_each(|(page, id)| page.is_reserved = is_chosen(id));
        self.changed.wait_while(&mut state, |state| {
            state.pages.iter().any(|page| page.is_reserved && page.moves > 0)
        });
        Reserved(self)
    }

    pub fn contents(&self, page: u32) -> Contents {
        self.state.lock().pages[page as usize].contents
    }

    /// Returns what it held before.
    pub fn replace(&self, page: u32, contents: Contents) -> Contents {
        std::mem::replace(&mut self.state.lock().pages[page as usize].contents, contents)
    }
}

impl Drop for Moving {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        self.1.iter().for_each(|&page| state.pages[page as usize].moves -= 1);
        self.0.changed.notify_all();
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        self.0.state.lock().pages.iter_mut().for_each(|page| page.is_reserved = false);
        self.0.changed.notify_all();
    }
}
