//! The stock policies. They use nothing that a policy of your own cannot.

mod open_loop;
mod stress;

pub use self::{
    open_loop::{
        OpenLoop,
        builder::OpenLoopBuilder,
        traffic::{Arrival, Arrivals, Popularity},
    },
    stress::{Stress, StressBuilder},
};
