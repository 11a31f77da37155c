//! What was seen of each GPU, and the rules that judge it. This crate does no I/O and reads no clock.
//!
//! A worker reports [`Facts`] and runs the burn-in [`Test`]s. A controller gathers what it sees into
//! one [`Evidence`] for each card, and stores that with the run. [`judge()`] holds a [`Fleet`] of
//! such evidence to a [`Standard`]. It keeps nothing between calls, so the cards of several runs are
//! judged by joining their evidence and calling it again.
//!
//! It is internal to stressctl, and `stress-controller` re-exports the types that its users need.

mod burn;
mod catalogue;
pub mod collective;
pub mod evidence;
pub mod facts;
mod finding;
mod floors;
mod judge;
mod kind;
pub mod lanes;
mod next_action;
pub mod peers;
mod rules;
mod standard;
pub mod text;
pub mod wear;

pub use self::{
    burn::{LOST_COPY, Level, Pair, Rate, Test, WRONG_ON_EVERY_SM, WRONG_RESULT},
    evidence::{Evidence, Fleet, Host},
    facts::Facts,
    finding::{Check, Conclusion, Coverage, Figure, Finding, Severity},
    floors::Floors,
    judge::{CardResult, GpuStatus, Judgement, Verdict, judge},
    kind::Kind,
    next_action::NextAction,
    rules::{Case, Needs, Scope, Stage, obstacles, rates, time_to_settle},
    standard::{Standard, WorkerKind},
};

/// A name or a file of floors cannot be understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);
