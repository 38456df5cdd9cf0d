//! `distctl`, run as a user runs it.

mod affinity;
mod doctor;
mod topology;
