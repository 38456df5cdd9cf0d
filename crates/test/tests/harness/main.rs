//! Tests of the harness and of the conformance suite.

mod conformance;
mod mailbox;
mod threads;
