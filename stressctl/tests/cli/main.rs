//! Tests of the `stressctl` binary, as its users run it.

mod run;
mod support;
mod sweep;
