//! A Clockwork worker for NVIDIA GPUs. It is a program, with no stable API: `docs/worker-cuda.md`
//! is its manual.

// The first process is the `supervisor`: it follows the protocol, and sends `messages` to a
// `child` for each GPU that `discovery` finds and `nvml` and `machine` read. A child runs `loads` on one `lane`,
// and on another each `workload`: a `resnet`, or a test from `burn`. An all-reduce runs in `ranks`.

mod burn;
mod card;
mod child;
pub mod cli;
mod discovery;
mod driver;
mod gpu;
mod kernels;
mod lane;
mod loads;
mod machine;
mod messages;
mod nvml;
mod pages;
mod ranks;
mod resnet;
mod supervisor;
mod workload;
