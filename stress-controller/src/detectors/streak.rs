//! Tells trouble that is sustained from a bad window or two.

use gpu_health::evidence::{Episode, SUSTAINED_WINDOWS, WINDOW};

use crate::types::Time;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streak {
    /// The bad windows in a row so far: how many, and since when.
    windows: Option<(u32, Time)>,
    /// How bad the episode's worst was.
    worst: f64,
}

impl Streak {
    /// Adds a window, with how bad it was if it was. Returns whether this begins the episode.
    pub fn add<T: Copy>(
        &mut self,
        trouble: Option<(f64, T)>,
        now: Time,
        episode: &mut Option<Episode<T>>,
    ) -> bool {
        let Some((badness, trouble)) = trouble else {
            self.windows = None;
            return false;
        };
        let (windows, since) = self.windows.get_or_insert((0, now - WINDOW));
        *windows += 1;
        if *windows < SUSTAINED_WINDOWS {
            return false;
        }
        let is_first = episode.is_none();
        let episode =
            episode.get_or_insert(Episode { worst: trouble, from_ns: since.0, until_ns: 0 });
        episode.until_ns = now.0;
        if is_first || badness >= self.worst {
            (self.worst, episode.worst) = (badness, trouble);
        }
        is_first
    }
}
