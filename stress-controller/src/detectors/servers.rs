//! The checks for GPUs without lanes or profiles, whose Infers run side by side.
//!
//! Their times pass through a general-purpose host, whose scheduler adds milliseconds at random.
//! So they are judged by percentiles and not means, and with an allowance beyond the threshold.

mod drift;
mod growth;
mod interference;
mod memory;
mod replies;
mod speed;
mod stall;
#[cfg(test)]
mod tests;
mod times;
mod trace;
mod unrun;

pub(super) use self::memory::MemoryGrowth;
use super::checker::Checker;

pub(super) fn checkers() -> Vec<Box<dyn Checker>> {
    vec![
        Box::new(stall::ServerStall::default()),
        Box::new(drift::ServerDrift::default()),
        Box::new(interference::ServerInterference::default()),
        Box::new(speed::ServerSpeeds::default()),
        Box::new(replies::FixedPrompts::default()),
        Box::new(unrun::UnrunModel::default()),
    ]
}
