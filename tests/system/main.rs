//! Tests of the library against simulated and scripted workers.

mod open_loop;
