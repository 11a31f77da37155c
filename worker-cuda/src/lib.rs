//! A Clockwork worker for NVIDIA GPUs. It is a program, with no stable API: `docs/worker-cuda.md`
//! is its manual.

// The first process is the `supervisor`: it follows the protocol, reads `health`, and sends
// `messages` to a `child` for each GPU. A child runs `loads` on one `lane`, and on another each
// `workload`: a `resnet`, or a test from `burn`.

mod burn;
mod card;
mod child;
#[doc(hidden)]
pub mod cli;
mod driver;
mod gpu;
mod health;
mod kernels;
mod lane;
mod loads;
mod messages;
mod pages;
mod resnet;
mod supervisor;
mod workload;
