//! Real processes, started and ended.

mod tree;
