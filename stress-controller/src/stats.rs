//! Statistics in constant memory, however long the run.

#[cfg(feature = "http")]
mod counted;
mod recorder;
mod requests;
mod sample;
mod sketch;
mod tally;

#[cfg(feature = "http")]
pub(crate) use counted::Counted;
pub(crate) use recorder::Recorder;
pub(crate) use sample::{Measured, Sample};
#[cfg(feature = "http")]
pub(crate) use sketch::Sketch;
