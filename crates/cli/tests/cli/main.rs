//! `distctl`, run as a user runs it.

mod affinity;
mod bench;
mod doctor;
mod run;
mod store;
mod topology;
