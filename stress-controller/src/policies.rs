//! The stock policies. They use nothing that a policy of your own cannot.

mod stress;

pub use stress::{Stress, StressBuilder};
