//! `distctl`, run as a user runs it.

mod affinity;
mod topology;
