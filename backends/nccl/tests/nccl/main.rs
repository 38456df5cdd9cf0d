//! The backend, run against the stand-in for the CUDA driver and NCCL.
#![cfg(target_os = "linux")]

mod calls;
mod conformance;
mod failures;
mod first_messages;
mod graphs;
mod mismatches;
mod regrouping;
mod rig;
mod scenarios;
mod set_up;
mod started;
mod streams;
mod suite;
