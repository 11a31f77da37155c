//! The stock policies. They use nothing that a policy of your own cannot.

mod health_check;
mod open_loop;
mod slos;
mod stress;

pub use gpu_health::Level;

pub use self::{
    health_check::HealthCheck,
    open_loop::{
        OpenLoop,
        builder::OpenLoopBuilder,
        traffic::{Arrival, Arrivals, Popularity},
    },
    stress::{Stress, StressBuilder},
};
pub use crate::types::TracePrompt;
