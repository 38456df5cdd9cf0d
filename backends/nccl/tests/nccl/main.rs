//! The backend, run against the stand-in for the CUDA driver and NCCL.
#![cfg(target_os = "linux")]

mod calls;
mod conformance;
mod failures;
mod graphs;
mod regrouping;
mod rig;
mod set_up;
mod streams;
mod suite;
