//! GPT-2 on candle, divided over ranks by tensor and pipeline parallelism.
//!
//! Rank 0 runs a [`Generator`], which sends each step through the step queue. The other ranks
//! [`follow`]. [`glue`] is the part to copy into another candle program.

mod generator;
pub mod glue;
pub mod hub;
mod layers;
mod model;
mod sampling;
pub mod server;
mod weights;

pub use generator::{Completion, Generator, Options, follow};
pub use model::{Config, Stage};
