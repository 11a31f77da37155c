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

mod action;
mod builder;
mod completion;
mod context;
mod controller;
mod debug;
mod driver;
mod endpoint;
mod engine;
mod error;
pub mod findings;
mod fleet;
mod handle;
#[cfg(feature = "http")]
pub mod http;
mod link;
mod observer;
pub mod policies;
mod policy;
pub mod print;
pub mod report;
mod request;
mod session;
#[cfg(feature = "sim")]
mod simulation;
mod stats;
mod time;

pub use action::{Action, MAX_OUTSTANDING, Refused};
pub use builder::Builder;
pub use clockwork_proto::{ActionKind, Status};
pub use completion::{Completion, Outcome};
pub use context::Context;
pub use controller::{Controller, Mailbox, Run, Stopper};
pub use endpoint::Endpoint;
pub use error::{ConfigError, StartError};
pub use fleet::{Gpu, GpuId, ModelId, Profile, Residency};
pub use handle::{Handle, Submitted};
pub use observer::Observer;
pub use policy::Policy;
pub use request::Request;
#[cfg(feature = "sim")]
pub use simulation::Simulation;
pub use time::Time;
