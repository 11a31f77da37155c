//! The stock policies. They use nothing that a policy of your own cannot.

mod open_loop;
mod stress;

pub use open_loop::{Arrival, Arrivals, OpenLoop, OpenLoopBuilder, Popularity};
pub use stress::{Stress, StressBuilder};
