//! The whole worker, as a process on the stand-in driver, driven over loopback.

mod arithmetic;
mod burn;
mod collectives;
mod confinement;
mod corruption;
mod defects;
mod failures;
mod harness;
mod health;
mod inference;
mod machine;
mod startup;
