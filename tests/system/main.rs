//! Tests of the library against simulated and scripted workers.

mod clockwork_quirks;
mod engine;
mod findings;
mod handle;
mod health;
mod http;
mod library;
mod network;
mod open_loop;
mod seeded;
mod servers;
mod stress;
mod support;
mod threads;
mod tokens;
mod verdicts;
mod verify;
