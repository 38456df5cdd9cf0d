//! The examples, run as real processes.

mod engine;
mod rpc;
mod survive;
