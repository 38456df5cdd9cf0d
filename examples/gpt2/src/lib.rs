//! GPT-2 on candle, divided over ranks by tensor and pipeline parallelism.
//!
//! Rank 0 runs a [`Generator`], which sends each step through the step queue. The other ranks
//! [`follow`]. Tensors pass between ranks through [`dist_candle`].

mod generator;
pub mod hub;
mod layers;
mod model;
mod sampling;
pub mod server;
mod weights;

pub use generator::{Completion, Generator, Options, follow};
pub use model::{Config, Stage};
