//! Tests of the `stressctl` binary, as its users run it.

mod check;
mod config;
mod experiment_file;
mod fleet;
mod handover;
mod history;
mod llm_servers;
mod local_trial;
mod merge;
mod network;
mod open_loop;
mod output;
mod real_servers;
mod real_slurm;
mod real_ssh;
mod retest;
mod run;
mod servers;
mod stored;
mod support;
mod sweep;
mod trial_support;
mod watching;
