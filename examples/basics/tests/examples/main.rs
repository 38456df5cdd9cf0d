//! The examples, run as real processes.

mod data_parallel;
mod engine;
mod hello;
mod rpc;
mod survive;
