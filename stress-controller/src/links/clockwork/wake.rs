//! Tells one task which of its many links woke it, so that a turn touches only those.

use std::{
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;

#[derive(Default)]
struct Woken {
    links: Vec<u32>,
    is_listed: Vec<bool>,
    task: Option<Waker>,
}

pub(super) struct WakeSet {
    woken: Arc<Mutex<Woken>>,
    pub wakers: Vec<Waker>,
}

struct LinkWaker {
    link: u32,
    woken: Arc<Mutex<Woken>>,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut woken = self.woken.lock();
        if !std::mem::replace(&mut woken.is_listed[self.link as usize], true) {
            woken.links.push(self.link);
        }
        let task = woken.task.take();
        drop(woken);
        task.into_iter().for_each(Waker::wake);
    }
}

impl WakeSet {
    pub fn new(links: usize) -> Self {
        let woken =
            Arc::new(Mutex::new(Woken { is_listed: vec![false; links], ..Default::default() }));
        let wakers = (0..links as u32)
            .map(|link| Arc::new(LinkWaker { link, woken: woken.clone() }).into())
            .collect();
        Self { woken, wakers }
    }

    /// Swaps the links that woke into the empty `links`, and has `task` woken for the next.
    pub fn take(&self, links: &mut Vec<u32>, task: &Waker) {
        let mut woken = self.woken.lock();
        std::mem::swap(&mut woken.links, links);
        for &link in links.iter() {
            woken.is_listed[link as usize] = false;
        }
        woken.task = Some(task.clone());
    }
}
