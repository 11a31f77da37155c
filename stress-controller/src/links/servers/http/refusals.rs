//! Tells shed load from an outage.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::client::HttpError;

/// With fewer in a row, a busy server may only have been unlucky.
const REFUSALS_OF_AN_OUTAGE: u32 = 20;

/// Since when, and how often, Infers have been told "unavailable" with none served.
#[derive(Default)]
pub(crate) struct Refusals(Mutex<Option<(Instant, u32)>>);

impl Refusals {
    pub fn served(&self) {
        *self.0.lock() = None;
    }

    /// A gateway whose server is gone says "unavailable" too, but then nothing is served at all.
    #[cold]
    pub fn is_shedding(&self, error: &HttpError, time_limit: Duration) -> bool {
        if !error.is_unavailable() {
            return error.is_shedding();
        }
        let mut refusals = self.0.lock();
        let (since, count) = refusals.get_or_insert_with(|| (Instant::now(), 0));
        *count = count.saturating_add(1);
        *count < REFUSALS_OF_AN_OUTAGE || since.elapsed() < time_limit
    }
}
