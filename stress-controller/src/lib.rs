//! Build controllers that stress GPU inference workers, and get statistics and a verdict for free.
//!
//! A [`Controller`] connects to workers, registers models and keeps the books. What to send is
//! decided either by a [`Policy`], such as the stock [`policies::Stress`], or by async code that
//! holds a [`Handle`]. Either way the run ends in a [`report::Summary`] with its [`findings`].
//!
//! ```
//! use std::time::Duration;
//! use stress_controller::{Controller, policies::Stress};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let worker = worker_sim::Simulator::builder().build()?.listen("127.0.0.1:0")?;
//! # let address = worker.address().to_string();
//! let controller = Controller::builder()
//!     .worker(address.parse()?)
//!     .model("resnet50_v2", 40)
//!     .duration(Duration::from_millis(200))
//!     .build()?;
//! let (summary, _policy) = controller.run(Stress::default()).await?;
//! println!("{summary}");
//! # Ok(())
//! # }
//! ```
//!
//! With the `sim` feature, `Builder::simulation` runs the same policy in virtual time. With the
//! `http` feature, workers may be Triton and other inference servers.

// Without the links to servers, nothing makes much of what they report.
#![cfg_attr(not(feature = "grpc"), allow(dead_code, unused_imports))]

// The rooms, from the bottom up. Each uses only those before it, and `tests/rooms.rs` holds it to that.
mod types;

pub mod report;

mod settings;

mod stats;

mod detectors;

mod collector;

mod engine;

mod links;
pub mod merge;
pub mod policies;
pub mod print;

mod runtime;

pub use clockwork_proto::{ActionKind, Status};
pub use engine::{Context, Gpu, Policy, TimerId};
pub use report::observer::Observer;
pub use runtime::{
    Builder, Controller, GpuEvent, GpuEvents, Handle, Mailbox, Run, Stopper, Submitted, Threads,
};
pub use types::{
    Action, Completion, ConfigError, Endpoint, GpuId, MAX_OUTSTANDING, MAX_TOKENS, ModelId,
    Outcome, Profile, Refused, Request, Residency, StartError, Time,
};
#[cfg(feature = "sim")]
pub use {links::sim::SimulatedServer, runtime::simulation::Simulation};

/// What went wrong, where, and what to try next. Every policy's run gets these.
pub mod findings {
    pub use gpu_health::{
        Check, Conclusion, Coverage, Figure as Evidence, Finding, Kind, NextAction, ParseError,
        Severity,
    };

    pub use crate::{
        detectors::Detector,
        report::requirement::Requirement,
        settings::{Thresholds, Verify},
    };
}

/// Stresses Triton, MLServer, KServe and other servers of the Open Inference Protocol, and LLM
/// servers that speak OpenAI's API.
///
/// A worker whose [`Endpoint`] is a URL is such a server, and counts as one GPU. It has one copy
/// of each model. With no model given, the run takes those that every server lists. The runtime
/// needs its timers enabled.
///
/// ```no_run
/// use stress_controller::{Controller, http::Servers, policies::Stress};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let controller = Controller::builder()
///     .worker("http://localhost:8000".parse()?)
///     .model("resnet50", 1)
///     .servers(Servers::default().load_and_unload(true).pid(4242))
///     .build()?;
/// let (summary, _) = controller.run(Stress::builder().cycles(12).build()?).await?;
/// # Ok(())
/// # }
/// ```
#[cfg(feature = "http")]
pub mod http {
    pub use crate::links::servers::{
        http::{Api, Servers},
        openai::{Llm, RequestKind},
    };
}
