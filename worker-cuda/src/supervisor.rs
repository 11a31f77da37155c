//! The worker's first process. It has the port and reads NVML, but makes no CUDA context: each GPU
//! has a process of its own, so that a fatal error or a hang takes down only that card.

mod device;
mod dispatch;
mod link_turns;
mod passive;
mod process;
mod registration;
mod start;

pub use self::{device::CudaDevice, passive::PassiveDevice, start::start_all};
