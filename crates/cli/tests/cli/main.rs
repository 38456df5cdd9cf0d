//! `distctl`, run as a user runs it.

mod affinity;
mod bench;
mod doctor;
mod help;
mod run;
mod store;
mod topology;
