//! A simulated Clockwork worker: it speaks the whole protocol and takes as long as a model's
//! profile says, with no GPU. [`Fault`]s make it misbehave on purpose.
//!
//! ```
//! use worker_sim::{Fault, Simulator};
//!
//! let simulator = Simulator::builder().gpus(2).fault(Fault::slow(0.3).gpu(1)).build()?;
//! let server = simulator.listen("127.0.0.1:0")?;
//! println!("listening on {}", server.address());
//! // The worker stops when `server` is dropped.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod burn;
#[cfg(feature = "cli")]
pub mod cli;
mod collective;
mod device;
mod digests;
mod expanding;
mod facts;
mod fault;
mod measurements;
mod misbehaviour;
mod models;
mod outputs;
mod planted;
mod ports;
mod server;
mod simulator;
mod virtual_worker;

pub use clockwork_proto::{ActionKind, Status};
pub use fault::{Fault, ParseFaultError};
pub use server::Server;
pub use simulator::{BuildError, Builder, Simulator};
#[doc(hidden)]
pub use virtual_worker::VirtualWorker;
