//! Tests of the `stressctl` binary, as its users run it.

mod open_loop;
mod run;
mod support;
mod sweep;
