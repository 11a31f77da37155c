//! Tests of the library against simulated and scripted workers.

mod clockwork_quirks;
mod engine;
mod findings;
mod handle;
mod http;
mod open_loop;
mod seeded;
mod stress;
mod support;
mod verify;
