//! Asking the ranks of a running job what they are doing.
//!
//! Each rank has a [`Monitor`]: a thread and a listener that are apart from every backend, and read
//! only the flight recorder. A rank knows the addresses of those a power of two away, and gives them
//! with each answer. So whoever has a [`Contact`] reaches all ranks in log n steps, with no store,
//! and past any that are stopped.
//!
//! This crate serves `distctl`, the launcher and `init`. Its interface may change in any release.

mod ask;
mod contact;
mod inquiry;
#[cfg(target_os = "linux")]
mod local;
#[cfg(not(target_os = "linux"))]
#[path = "other.rs"]
mod local;
mod monitor;
mod server;
mod wire;

pub use ask::{PATIENCE, Sample};
pub use contact::Contact;
pub use local::{contacts_of, enter_network_of, shares_network};
pub use monitor::{Monitor, Surroundings, recent_verdict};
