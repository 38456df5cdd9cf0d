//! The examples, run as real processes.

mod engine;
mod hello;
mod rpc;
mod survive;
