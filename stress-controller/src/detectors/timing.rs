//! The checks of time, which watch the windows as they close.

mod capacity_shrink;
mod clock;
mod controller_bound;
mod device_time;
mod drift;
mod interference;
mod no_progress;
mod pace;
mod trend;

use gpu_health::Kind;

use super::checker::Checker;

/// Those for any kind of worker.
pub(super) fn of_any() -> Vec<Box<dyn Checker>> {
    vec![
        Box::new(no_progress::NoProgress),
        Box::new(pace::Pace::new(Kind::SlowGpu)),
        Box::new(capacity_shrink::CapacityShrink),
        Box::new(controller_bound::ControllerBound::default()),
    ]
}

/// Those for GPUs that have lanes and profiles.
pub(super) fn of_gpus() -> Vec<Box<dyn Checker>> {
    vec![
        Box::new(pace::Pace::new(Kind::NoProgress)),
        Box::new(clock::Clocks::default()),
        Box::new(device_time::DeviceTime::default()),
        Box::new(drift::Drift::default()),
        Box::new(interference::Interference::default()),
    ]
}
