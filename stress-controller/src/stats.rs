//! Statistics in constant memory, however long the run. It passes no judgement.

mod recorder;
mod requests;
mod sample;
mod sketch;
mod tally;
mod tokens;

pub(crate) use self::{
    recorder::Recorder,
    sample::{Measured, Sample},
    sketch::Sketch,
    tokens::TokenRecorder,
};
