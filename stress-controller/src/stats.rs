//! Statistics in constant memory, however long the run. It passes no judgement.

mod accumulator;
mod recorder;
mod requests;
mod sample;
mod sketch;
mod sums;
mod tally;
mod tokens;

pub(crate) use self::{
    accumulator::{Accumulated, Accumulator},
    recorder::Recorder,
    sample::{Measured, Sample},
    sketch::Sketch,
    sums::{DeviceSums, Stretch, Sums},
    tokens::TokenRecorder,
};
