//! Statistics in constant memory, however long the run.

mod recorder;
mod requests;
mod sample;
mod sketch;
mod tally;

pub(crate) use recorder::Recorder;
pub(crate) use sample::{Measured, Sample};
