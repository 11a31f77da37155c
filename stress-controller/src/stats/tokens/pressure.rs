//! Sums up the readings of one server's metrics page over a period.

use crate::{report::Pressure, types::QueueReading};

#[derive(Default)]
pub(super) struct PressureRecord {
    pub pressure: Option<Pressure>,
    queue_readings: u32,
}

impl PressureRecord {
    /// `before` is where the count of preemptions stood.
    pub fn add(&mut self, reading: QueueReading, before: Option<f64>) {
        // A counter that fell has started again.
        let more = |now| before.map_or(0.0, |before| if now < before { now } else { now - before });
        let mut pressure = self.pressure.take().unwrap_or_default().join(Pressure {
            queue_max: reading.waiting,
            queue_mean: None,
            kv_cache_max: reading.kv_cache,
            preemptions: reading.preemptions.map(|now| more(now) as u64),
        });
        if let Some(waiting) = reading.waiting {
            self.queue_readings += 1;
            let mean = pressure.queue_mean.get_or_insert(0.0);
            *mean += (waiting - *mean) / f64::from(self.queue_readings);
        }
        self.pressure = Some(pressure);
    }
}
