//! GPT-2 on candle, divided over ranks by tensor and pipeline parallelism.
//!
//! Rank 0 runs a [`Generator`], which batches the prompts of a [`Client`] and sends each step
//! through the step queue. The other ranks [`follow`]. Tensors pass between ranks through [`dist_candle`].

mod client;
mod generator;
pub mod hub;
mod layers;
mod model;
mod sampling;
mod sequence;
pub mod server;
mod update;
mod weights;

pub use client::{Client, Order};
pub use generator::{Generator, follow};
pub use model::{Config, Stage};
pub use sequence::{Completion, Event, Options, Sequence};
pub use update::Updates;

/// Prints a line to standard error in one write, so that the ranks do not tear each other's lines.
pub fn log(text: std::fmt::Arguments<'_>) {
    let line = format!("{text}\n");
    eprint!("{line}");
}
